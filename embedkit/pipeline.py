"""Prepares the next records on a background thread while the caller works on this one.

batch = Call(Batch.from_lists, record["sparse"])
for source, pooled in Pipeline(records, Call(engine.lookup, batch)):
    ...
"""

from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor
from operator import getitem
from typing import Any

from ._checks import require
from ._checks.errors import blaming
from .protocols import label

__all__ = ["Call", "Constant", "Pipeline", "Step", "record"]


def _identity(value: object) -> Hashable:
    """Equal for values that a step cannot tell apart. Bound methods are equal without being identical."""
    if type(value) in (str, int):
        return type(value), value
    if hasattr(value, "__self__") and hasattr(value, "__name__"):
        return id(value.__self__), id(getattr(value, "__func__", None)), value.__name__
    return id(value)


class Step:
    """A way to derive a value from a record. Start from `record`, `Call` or `Constant`."""

    def __init__(self, key: Hashable, text: str, compute: Callable[..., Any], *inputs: "Step") -> None:
        self._key: Hashable = (key, *(step._key for step in inputs))  # equal steps run once for each record
        self._text, self._compute, self._inputs = text, compute, inputs

    def attribute(self, name: str) -> "Step":
        """The value's attribute `name`."""
        return Step("attribute", f"{self}.{name}", getattr, self, Constant(name))

    def __getitem__(self, key: Any) -> "Step":
        """The value's item `key`."""
        return Step("item", f"{self}[{key!r}]", getitem, self, _step(key))

    __iter__ = None  # or Python would iterate through __getitem__ for ever

    def apply(self, function: Callable[[Any], Any]) -> "Step":
        """`function(value)`."""
        return Call(function, self)

    def _evaluate(self, known: dict[Hashable, Any], number: int) -> Any:
        if self._key not in known:
            arguments = [step._evaluate(known, number) for step in self._inputs]
            with blaming(f"record {number}, at {self}"):
                known[self._key] = self._compute(*arguments)
        return known[self._key]

    def __repr__(self) -> str:
        return self._text


class Constant(Step):
    """The same value for every record, passed as it is."""

    def __init__(self, value: Any) -> None:
        super().__init__(("constant", _identity(value)), f"{value!r:.40}", lambda: value)


class Call(Step):
    """`function(*args, **kwargs)`. An argument is a step, a list, tuple or dict with steps in it, or a constant."""

    def __init__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        if not callable(function):
            raise TypeError(f"Call takes a function first, not {function!r}")
        inputs = [*map(_step, args), *map(_step, kwargs.values())]
        prefixes = [""] * len(args) + [f"{name}=" for name in kwargs]
        shown = ", ".join(f"{prefix}{step}" for prefix, step in zip(prefixes, inputs, strict=True))
        text = f"{label(function)}({shown})"

        def compute(*values: Any) -> Any:
            return function(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))

        super().__init__(("call", _identity(function), *kwargs), text, compute, *inputs)


def _step(value: Any) -> Step:
    if isinstance(value, Step):
        return value
    if isinstance(value, list | tuple | dict):
        items = [_step(item) for item in (value.values() if isinstance(value, dict) else value)]
        if not all(isinstance(item, Constant) for item in items):
            if isinstance(value, dict):
                keys = tuple(value)
                return Step((dict, keys), repr(value), lambda *values: dict(zip(keys, values, strict=True)), *items)
            build = getattr(value, "_make", type(value))
            return Step(type(value), repr(value), lambda *values: build(values), *items)
    return Constant(value)


record = Step("record", "record", lambda: None)  # its value is known before any step runs


class Pipeline:
    """Iterates over `(record, outputs)` in order, with at most `depth` records prepared ahead.

    `outputs` is a step, or a list, tuple or dict of steps. An error is raised when the caller reaches
    its record. The thread ends with the loop, also when that is left early.
    """

    def __init__(self, records: Iterable[Any], outputs: Any, *, depth: int = 2) -> None:
        self._records, self._outputs = records, _step(outputs)
        self._depth = require.whole_number(depth, "depth", 1)

    def _prepare(self) -> Generator[tuple[Any, Any], None, None]:
        for number, value in enumerate(self._records):
            yield value, self._outputs._evaluate({record._key: value}, number)

    def __iter__(self) -> Generator[tuple[Any, Any], None, None]:
        prepared = self._prepare()
        thread = ThreadPoolExecutor(1, "embedkit-pipeline")
        try:
            ahead = deque(thread.submit(next, prepared, None) for _ in range(self._depth))
            while (result := ahead.popleft().result()) is not None:
                ahead.append(thread.submit(next, prepared, None))
                yield result
        finally:
            thread.shutdown(cancel_futures=True)

"""Prepares the next records on a background thread while the caller works on this one.

batch = Call(Batch.from_lists, record["sparse"])
for source, pooled in Pipeline(records, Call(engine.lookup, batch)):
    ...
"""

import weakref
from collections.abc import Callable, Generator, Hashable, Iterable
from dataclasses import dataclass
from itertools import repeat
from operator import getitem
from typing import Any, NamedTuple

from ._checks import require
from ._checks.brevity import shown
from ._checks.errors import blaming
from ._system.read_ahead import ReadAhead
from .plugins.protocols import label

__all__ = ["Call", "Constant", "Pipeline", "Step", "record"]

LONGEST_LABEL = 200  # a label holds those of the step's inputs, so without a limit it doubles with each reuse


def _identity(value: object) -> Hashable:
    """Equal for values that a step cannot tell apart. Bound methods are equal without being identical."""
    if type(value) in (str, int):
        return type(value), value
    if hasattr(value, "__self__") and hasattr(value, "__name__"):
        return id(value.__self__), id(getattr(value, "__func__", None)), value.__name__
    return id(value)


@dataclass(frozen=True, eq=False)
class _Node:
    """What a step computes. Nodes with equal keys and equal inputs are equal, and run once for each record."""

    key: Hashable
    text: str
    compute: Callable[..., Any]
    inputs: tuple["_Node", ...]


def _node_of(step: "Step") -> _Node:
    return step._node  # noqa: SLF001


class Step:
    """A way to derive a value from a record. Start from `record`, `Call` or `Constant`."""

    def __init__(self, key: Hashable, text: str, compute: Callable[..., Any], *inputs: "Step") -> None:
        if len(text) > LONGEST_LABEL:
            text = f"{text[: LONGEST_LABEL // 2]} ... {text[-LONGEST_LABEL // 2 :]}"
        self._node = _Node(key, text, compute, tuple(map(_node_of, inputs)))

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

    def __repr__(self) -> str:
        return self._node.text


class Constant(Step):
    """The same value for every record, passed as it is."""

    def __init__(self, value: Any) -> None:
        super().__init__(("constant", _identity(value)), f"{value!r:.40}", lambda: value)


class Call(Step):
    """`function(*args, **kwargs)`. An argument is a step, a list, tuple or dict with steps in it, or a constant."""

    def __init__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        if not callable(function):
            raise TypeError(f"Call takes a function first, not {shown(function)}")
        inputs = [*map(_step, args), *map(_step, kwargs.values())]
        prefixes = [""] * len(args) + [f"{name}=" for name in kwargs]
        listed = ", ".join(f"{prefix}{step}" for prefix, step in zip(prefixes, inputs, strict=True))
        text = f"{label(function)}({listed})"

        def compute(*values: Any) -> Any:
            return function(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))

        super().__init__(("call", _identity(function), *kwargs), text, compute, *inputs)


def _step(value: Any) -> Step:
    return _step_within(value, {}) or Constant(value)


def _step_within(value: Any, seen: dict[int, Step | None]) -> Step | None:
    """The step that `value` is or holds, if any. `seen` has the containers met so far, which may be met again."""
    if isinstance(value, Step):
        return value
    if not isinstance(value, list | tuple | dict):
        return None
    if id(value) not in seen:
        seen[id(value)] = None
        items = list(value.values() if isinstance(value, dict) else value)
        found = list(map(_step_within, items, repeat(seen)))
        if any(step is not None and not isinstance(step, Constant) for step in found):
            steps = [step or Constant(item) for step, item in zip(found, items, strict=True)]
            seen[id(value)] = _container_step(value, steps)
    return seen[id(value)]


def _container_step(container: list[Any] | tuple[Any, ...] | dict[Any, Any], items: list[Step]) -> Step:
    if isinstance(container, dict):
        keys = tuple(container)
        listed = ", ".join(f"{key!r}: {item}" for key, item in zip(keys, items, strict=True))
        identity = dict, keys, tuple(map(type, keys))  # 1, 1.0 and True are equal keys
        return Step(identity, f"{{{listed}}}", lambda *values: dict(zip(keys, values, strict=True)), *items)
    build = getattr(container, "_make", type(container))
    text = repr(items if isinstance(container, list) else tuple(items))
    return Step(type(container), text, lambda *values: build(values), *items)


record = Step("record", "record", lambda: None)  # its value is known before any step runs


class _Instruction(NamedTuple):
    step: _Node
    inputs: tuple[int, ...]  # places in the list of values, which has the record and then each instruction's result


def _instructions(outputs: Step) -> list[_Instruction]:
    """The distinct steps behind `outputs`, each after its inputs. It keeps a stack, since a chain may be long."""
    instructions: list[_Instruction] = []
    place_of_step = {_node_of(record): 0}
    place_of_equal: dict[Hashable, int] = {}
    stack = [(_node_of(outputs), False)]
    while stack:
        step, inputs_placed = stack.pop()
        if step in place_of_step:
            continue
        if not inputs_placed:
            stack.append((step, True))
            stack.extend((source, False) for source in reversed(step.inputs))
            continue
        inputs = tuple(place_of_step[source] for source in step.inputs)
        if (step.key, inputs) not in place_of_equal:
            instructions.append(_Instruction(step, inputs))
            place_of_equal[step.key, inputs] = len(instructions)
        place_of_step[step] = place_of_equal[step.key, inputs]
    return instructions


class Pipeline:
    """Iterates over `(record, outputs)` in order, while a background thread prepares the next ones.

    An error is raised when the caller reaches its record. The loop can be left at any time, even
    while `records` blocks.

    Args:
        records: Any iterable.
        outputs: A step, or a list, tuple or dict of steps.
        depth: The most records that are prepared ahead.

    Example:
        >>> from embedkit.pipeline import Call, Pipeline, record
        >>> list(Pipeline(["a", "bc"], Call(len, record)))
        [('a', 1), ('bc', 2)]
    """

    def __init__(self, records: Iterable[Any], outputs: Any, *, depth: int = 2) -> None:
        self._records, self._instructions = records, _instructions(_step(outputs))
        self._depth = require.whole_number(depth, "depth", 1)

    def _evaluate(self, value: Any, number: int) -> Any:
        values = [value]
        for step, inputs in self._instructions:
            with blaming(f"record {number}, at {step.text}"):
                values.append(step.compute(*[values[place] for place in inputs]))
        return values[-1]

    def __iter__(self) -> Generator[tuple[Any, Any], None, None]:
        ahead = ReadAhead(self._records, self._evaluate)
        stop = weakref.finalize(self, ahead.stop)  # runs once: below, or at exit if the loop is still open then
        try:
            for _ in range(self._depth):
                ahead.ask()
            while (result := ahead.take()) is not None:
                ahead.ask()
                yield result
        finally:
            stop()

"""What the built-in processors share."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from .._checks.coerce import Array
from ..batch import Batch
from ..plugins.protocols import KernelPart, Mergeable, Processor, ProcessorState


class BuiltIn(Mergeable):
    combines_keys = False
    _takes: str | None = None  # the kind of value that it turns into rows; None if it passes any kind on

    def __init__(self, state: ProcessorState, part: KernelPart) -> None:
        self._state, self._part = state, part
        self._kernel = part.kernel([part.options])

    def __kernel_part__(self) -> KernelPart | None:
        # A subclass with its own __call__ does something that the kernel does not.
        return self._part if type(self).__call__ is BuiltIn.__call__ else None

    def _largest_id(self, given: int | None) -> int | None:
        """The largest id that it can return, when given ids from 0 to `given`. None stands for any ids."""
        return given

    def __call__(self, batch: Batch) -> Batch:
        """The processed batch."""
        result = self._kernel(batch)
        if result is not batch and batch._preparation is not None:  # or a lookup would take its rows for raw ids
            result._preparation = batch._preparation.after_change()
        return result

    def state(self) -> ProcessorState:
        """The name, options and arrays that a model file stores."""
        if self.__kernel_part__() is None:
            raise ValueError(f"{type(self).__name__} has its own __call__, so it needs its own state()")
        return self._state

    def __repr__(self) -> str:
        arrays = [f"{name}=<{len(array)} values>" for name, array in self._state.arrays.items()]
        options = [f"{name}={value!r}" for name, value in self._state.options.items()]
        return f"{type(self).__name__}({', '.join(arrays + options)})"

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self), **self._state.options, **self._state.arrays), ()


def largest_id_after(chain: Iterable[Processor]) -> int | None:
    """The largest id that `chain` can return, or None if that depends on the batch or on someone else's code."""
    largest = None
    for processor in chain:
        if isinstance(processor, BuiltIn) and processor.__kernel_part__() is not None:
            largest = processor._largest_id(largest)
        else:
            largest = None
    return largest


def kind_taken_by(chain: Iterable[Processor]) -> str | None:
    """What a key must hold to pass `chain` and name rows: "id", "text" or "number". None if several would do."""
    for processor in chain:
        if getattr(processor, "takes_numbers", False):
            return "number"
        if not isinstance(processor, BuiltIn) or processor.__kernel_part__() is None or processor.combines_keys:
            return None
        if processor._takes is not None:
            return processor._takes
    return "id"


def frozen_vector(values: Array, what: str) -> Array:
    if values.ndim != 1:
        raise ValueError(f"{what} must be 1-D, not of shape {values.shape}")
    values = values.copy()
    values.flags.writeable = False
    return values

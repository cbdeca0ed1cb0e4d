"""What the built-in processors share: each is a compiled kernel with options."""

from collections.abc import Sequence
from copy import deepcopy
from functools import partial
from typing import Any, ClassVar, Self

from .._checks.coerce import Array
from ..batch import Batch
from ..plugins.protocols import Processor, ProcessorState
from .kernels import ProcessorKernel


class BuiltIn:
    combines_keys = False
    pure = True
    _kernel_type: ClassVar[type[ProcessorKernel]]

    def __init__(self, state: ProcessorState, kernel_options: object) -> None:
        self._state, self._kernel_options = state, kernel_options
        self._kernel = self._kernel_type([kernel_options])

    def __call__(self, batch: Batch) -> Batch:
        """The processed batch."""
        return self._kernel(batch)

    @classmethod
    def merged(cls, processors: Sequence[Self]) -> Processor:
        """One processor that gives key `k` of a batch the work of `processors[k]`."""
        if not processors or not all(isinstance(processor, cls) for processor in processors):
            raise TypeError(f"merged takes a list of instances of {cls.__name__}")
        return cls._kernel_type([processor._kernel_options for processor in processors])  # noqa: SLF001

    def _has_own_call(self) -> bool:
        """Whether this is a subclass that does something other than the kernel."""
        return type(self).__call__ is not BuiltIn.__call__

    def state(self) -> ProcessorState:
        """The name, options and arrays that a model file stores."""
        if self._has_own_call():
            raise ValueError(f"{type(self).__name__} has its own __call__, so it needs its own state()")
        return self._state

    def __repr__(self) -> str:
        arrays = [f"{name}=<{len(array)} values>" for name, array in self._state.arrays.items()]
        options = [f"{name}={value!r}" for name, value in self._state.options.items()]
        return f"{type(self).__name__}({', '.join(arrays + options)})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """The copy skips `__init__`, because a subclass may give that other parameters. Kernels never change."""
        twin: Self = memo.setdefault(id(self), object.__new__(type(self)))
        fixed = ("_state", "_kernel_options", "_kernel")
        vars(twin).update({name: its if name in fixed else deepcopy(its, memo) for name, its in vars(self).items()})
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self), **self._state.options, **self._state.arrays), ()


def frozen_vector(values: Array, what: str) -> Array:
    if values.ndim != 1:
        raise ValueError(f"{what} must be 1-D, not of shape {values.shape}")
    values = values.copy()
    values.flags.writeable = False
    return values

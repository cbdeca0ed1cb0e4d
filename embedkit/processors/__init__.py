"""The built-in feature processors."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np

from .._checks import coerce, require
from .._checks.coerce import Array
from .._native.runtime.arrays import as_integers, as_weights
from ..batch import Batch, id_map
from ..protocols import Processor, ProcessorState, hookimpl
from . import rewrite

__all__ = ["Modulo", "PositionWeighted", "Remap", "Truncate", "Unweighted"]


def _merge(kernel: Callable[[list[Any]], Processor], peers: Sequence["_BuiltIn"]) -> Processor:
    return kernel([peer._kernel_options for peer in peers])


class _BuiltIn:
    # One kernel for these processors, of which the k-th applies to key k.
    _merge: ClassVar[Callable[[Sequence["_BuiltIn"]], Processor]]

    def __init__(self, state: ProcessorState, kernel_options: object) -> None:
        self._state = state
        self._kernel_options = kernel_options
        self._kernel = type(self)._merge([self])

    def __call__(self, batch: Batch) -> Batch:
        """The processed batch."""
        return self._kernel(batch)

    def state(self) -> ProcessorState:
        """The name, options and arrays that a model file stores."""
        if type(self).__call__ is not _BuiltIn.__call__:
            raise ValueError(f"{type(self).__name__} has its own __call__, so it needs its own state()")
        return self._state

    def __repr__(self) -> str:
        arrays = [f"{name}=<{len(array)} values>" for name, array in self._state.arrays.items()]
        options = [f"{name}={value!r}" for name, value in self._state.options.items()]
        return f"{type(self).__name__}({', '.join(arrays + options)})"

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self), **self._state.options, **self._state.arrays), ()


def _frozen_vector(values: Array, what: str) -> Array:
    if values.ndim != 1:
        raise ValueError(f"{what} must be 1-D, not of shape {values.shape}")
    values = values.copy()
    values.flags.writeable = False
    return values


class Truncate(_BuiltIn):
    """Keeps at most `length` ids of each bag: the "first" ones, or the "last"."""

    _merge = partial(_merge, rewrite.TruncateKernel)

    def __init__(self, length: int, *, keep: str = "first") -> None:
        length = require.whole_number(length, "length")
        require.choice(keep, ("first", "last"), "keep")
        super().__init__(ProcessorState("truncate", {"length": length, "keep": keep}), (length, keep == "last"))


class PositionWeighted(_BuiltIn):
    """Weights each id by `weights[its position in the bag]`. A longer bag is an error.

    Existing weights are multiplied, or with `replace` discarded, as TorchRec does.
    """

    _merge = partial(_merge, rewrite.PositionKernel)

    def __init__(self, weights: Any, *, replace: bool = False) -> None:
        weights = _frozen_vector(as_weights(weights, "weights"), "weights")
        state = ProcessorState("position_weighted", {"replace": bool(replace)}, {"weights": weights})
        super().__init__(state, (weights, bool(replace)))


class Unweighted(_BuiltIn):
    """Discards the weights that a batch brings, as TorchRec's unweighted collections do."""

    _merge = partial(_merge, rewrite.UnweightKernel)

    def __init__(self) -> None:
        super().__init__(ProcessorState("unweighted"), None)


class Modulo(_BuiltIn):
    """Maps any 64-bit id to the row `id % buckets`, as Python computes it."""

    _merge = partial(_merge, rewrite.ModuloKernel)

    def __init__(self, buckets: int) -> None:
        buckets = require.whole_number(buckets, "buckets", 1)
        super().__init__(ProcessorState("modulo", {"buckets": buckets}), buckets)


class Remap(_BuiltIn):
    """Maps the raw id `ids[i]` to `rows[i]`, or to `i`, through a hash table.

    Any other id is dropped; or `unknown` is "raise", or the row to use. Ids are compared by their 64
    bits, so a hash matches whether it was stored as int64 or as uint64.
    """

    _merge = partial(_merge, rewrite.RemapKernel)

    def __init__(self, ids: Any, rows: Any = None, *, unknown: str | int = "drop") -> None:
        arrays = {"ids": _frozen_vector(as_integers(ids, "ids"), "ids")}
        if rows is not None:
            arrays["rows"] = _frozen_vector(as_integers(rows, "rows"), "rows")
        ids = arrays["ids"]
        rows = np.arange(len(ids)) if rows is None else arrays["rows"].astype(np.int64)
        if len(rows) != len(ids):
            raise ValueError(f"there are {len(ids)} ids, but {len(rows)} rows")
        if (i := coerce.first_true(rows < 0)) is not None:
            raise ValueError(f"rows[{i}] is {arrays['rows'][i]}, which is no row; leave a pruned id out of both arrays")
        table, repeat = id_map.build(ids.astype(np.int64), rows)
        if repeat is not None:
            raise ValueError(f"ids[{repeat}] repeats {ids[repeat]}")
        if isinstance(unknown, str):
            require.choice(unknown, ("drop", "raise"), "unknown, unless it is a row,")
        else:
            unknown = require.whole_number(unknown, "unknown")
        super().__init__(ProcessorState("remap", {"unknown": unknown}, arrays), (table, unknown))


@hookimpl
def embedkit_processors() -> dict[str, Callable[..., Processor]]:
    return {
        "truncate": Truncate,
        "position_weighted": PositionWeighted,
        "modulo": Modulo,
        "remap": Remap,
        "unweighted": Unweighted,
    }

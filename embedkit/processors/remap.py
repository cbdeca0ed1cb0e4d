"""Mapping raw ids to rows."""

import numpy as np
from numpy.typing import ArrayLike

from .._checks import coerce, require
from .._native.runtime.arrays import as_integers
from ..batch import id_map
from ..protocols import KernelPart, ProcessorState
from .builtin import BuiltIn, frozen_vector
from .kernels import RemapKernel


class Remap(BuiltIn):
    """Maps the raw id `ids[i]` to `rows[i]`, or to `i`, through a hash table.

    Any other id is dropped; or `unknown` is "raise", or the row to use. Ids are compared by their 64
    bits, so a hash matches whether it was stored as int64 or as uint64.
    """

    def __init__(self, ids: ArrayLike, rows: ArrayLike | None = None, *, unknown: str | int = "drop") -> None:
        arrays = {"ids": frozen_vector(as_integers(ids, "ids"), "ids")}
        if rows is not None:
            arrays["rows"] = frozen_vector(as_integers(rows, "rows"), "rows")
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
        self._last_row = max(int(rows.max(initial=-1)), -1 if isinstance(unknown, str) else unknown)
        super().__init__(
            ProcessorState("remap", {"unknown": unknown}, arrays), KernelPart(RemapKernel, (table, unknown))
        )

    def _largest_id(self, given: int | None) -> int:
        return self._last_row

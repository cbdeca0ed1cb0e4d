"""The `table` and `out` arguments, which several kernels take."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._checks import faults
from .._checks.brevity import shown
from .._checks.coerce import Array
from .._checks.errors import RowError
from .._native.drivers import lookup
from .._native.drivers.descriptors import PooledFeature
from .._native.runtime.arrays import RowBlock, check_apart, check_out
from ..tables import formats
from ..tables.table import Table, storage_of, stored_rows


def checked_output(out: Any, shape: tuple[int, ...], dtype: np.dtype[Any] | None, *inputs: object) -> Array:
    result = check_out(out, shape, dtype)
    check_apart(result, inputs)
    return result


class TableArgument:
    """A kernel's `table` argument. Its `block` is None if kernels cannot read it where it lies."""

    __slots__ = ("block", "data", "dim", "layout", "name")

    def __init__(self, table: Table | ArrayLike) -> None:
        self.block: RowBlock | None
        self.name: str | None
        if isinstance(table, Table):
            self.block, self.data = storage_of(table).block, table.data
            self.dim, self.name = table.dim, table.name
            return
        self.data, self.layout = stored_rows(table, None, "table")
        self.dim, self.name = self.data.shape[1], None
        self.block = self.layout.block(self.data, self.dim) if formats.is_native(self.data, self.layout) else None

    @property
    def label(self) -> str:
        """What an error calls the table. Quoting its name is slow enough to show in a small lookup, so it waits."""
        return "the table" if self.name is None else f"table {shown(self.name)}"

    def readable(self, rows: slice | Array) -> RowBlock:
        """A copy of some rows of an array that has no `block`, such as a float64 one."""
        try:
            return self.layout.block(formats.native_copy(self.data[rows], self.layout), self.dim)
        except RowError as error:
            row = rows.start + error.row if isinstance(rows, slice) else rows[error.row]
            raise ValueError(f"row {row} {error.cause}") from None

    def pool(
        self,
        ids: Array,
        offsets: Array | None,
        weights: Array | None,
        pooling: str,
        padding_id: int | None,
        out: Array,
        threads: int | None,
    ) -> bool:
        if self.block is not None:
            return lookup.pool(PooledFeature(self.block, pooling, padding_id), ids, offsets, weights, out, threads)
        # Convert only the rows in use, so that the cost follows the ids and not the table.
        if faults.outside(ids, len(self.data), padding_id).any():
            return False
        real = np.ones(ids.shape, bool) if padding_id is None else ids.astype(np.int64) != padding_id
        used, places = np.unique(ids[real], return_inverse=True)
        local_ids = np.full(ids.shape, -1)
        local_ids[real] = places
        return lookup.pool(PooledFeature(self.readable(used), pooling, -1), local_ids, offsets, weights, out, threads)

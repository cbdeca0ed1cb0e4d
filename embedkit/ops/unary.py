"""Lookups of scalar weights, for many tasks and tables at once."""

from typing import NamedTuple, NoReturn, Self

import numpy as np
from numpy.typing import ArrayLike

from .._checks import faults
from .._checks.coerce import Array
from .._native.drivers import lookup, unary
from .._native.runtime.arrays import check_offsets, has_infinite_half
from ..tables import formats
from ..tables.formats import Layout
from .arguments import checked_output


class UnaryCall(NamedTuple):
    """The checked arguments that a unary lookup and its backward pass share."""

    values: Array  # (tasks, rows)
    layout: Layout
    shape: tuple[int, ...]  # of the weights as they were given
    table_offsets: Array
    ids: Array
    offsets: Array
    samples: int
    inputs: tuple[object, ...]  # which `out` must not overlap

    @classmethod
    def checked(cls, weights: ArrayLike, table_offsets: ArrayLike, ids: ArrayLike, offsets: ArrayLike | None) -> Self:
        given, layout = formats.float_values(weights, "weights")
        if given.ndim < 2 or given.shape[2:] not in ((), (1,)):
            raise ValueError(f"weights must have shape (tasks, rows) or (tasks, rows, 1), not {given.shape}")
        inputs = given, table_offsets, ids, offsets
        values = given[..., 0] if given.ndim == 3 else given
        table_offsets = check_offsets(table_offsets, values.shape[1], "table_offsets", "rows")
        ids, offsets, _, bags = lookup.check_bags(ids, offsets, None)
        if offsets is None:
            ids, offsets = ids.reshape(-1), np.arange(bags + 1) * ids.shape[1]
        tables = len(table_offsets) - 1
        if tables == 0 or bags % tables:
            faults.reject_bag_count(bags, tables, "tables")
        arrays = table_offsets, ids, offsets
        return cls(values, layout, given.shape, *arrays, bags // tables, (*inputs, *arrays))

    def reject_ids(self) -> NoReturn:
        for table, rows in enumerate(np.diff(self.table_offsets)):
            starts = self.offsets[table * self.samples : (table + 1) * self.samples + 1]
            faults.check_ids(self.ids[starts[0] : starts[-1]], starts - starts[0], rows, None, "", f"table {table}")
        faults.reject_changed()


def unary_embedding_bag(
    weights: ArrayLike,
    table_offsets: ArrayLike,
    ids: ArrayLike,
    offsets: ArrayLike | None,
    *,
    out: Array | None = None,
    threads: int | None = None,
) -> Array:
    """Sum scalar weights, for many tasks and tables at once.

    Args:
        weights: Floats of shape (tasks, rows) or (tasks, rows, 1).
        table_offsets: Table `t` owns rows `table_offsets[t]` to `table_offsets[t + 1]`.
        ids: Each counts from 0 in its own table.
        offsets: As in `embedding_bag`. Bag `t * samples + s` belongs to table `t` and sample `s`.
        out: An array of the result's shape and dtype, to fill.
        threads: The most threads to use; by default, the CPUs that the process is allowed.

    Returns:
        An array of shape (tasks, samples, tables) with the dtype of `weights` (float32 for float64).

    Raises:
        IndexError: An id is outside its table.

    Example:
        >>> ek.unary_embedding_bag([[1.0, 2.0, 4.0]], [0, 2, 3], [0, 1, 0], [0, 2, 3]).tolist()
        [[[3.0, 4.0]]]
    """
    call = UnaryCall.checked(weights, table_offsets, ids, offsets)
    values, layout = call.values, call.layout
    out = checked_output(out, (len(values), call.samples, len(call.table_offsets) - 1), layout.dtype, *call.inputs)
    if values.dtype != layout.dtype:
        values = formats.native_copy(values, layout)
    if not unary.pool(values, call.table_offsets, call.ids, call.offsets, out, threads):
        call.reject_ids()
    if has_infinite_half(out):
        faults.check_half_result(out, unary_embedding_bag(values.astype(np.float32), table_offsets, ids, offsets))
    return out

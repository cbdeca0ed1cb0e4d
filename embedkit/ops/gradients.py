"""The backward passes as functions on arrays, and what the trainer shares with them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._checks import coerce, faults, require
from .._checks.coerce import Array
from .._native.drivers import lookup
from .._native.drivers.backward import Backward
from .._native.drivers.descriptors import WRITE_OUT, FeatureUse, PooledFeature
from .._native.runtime.arrays import RowBlock
from ..batch import Batch
from ..tables import formats
from ..tables.formats import FLOAT32
from ..tables.table import Table, storage_of, stored_rows
from .arguments import checked_output
from .unary import UnaryCall


def as_gradient(value: Any, shape: tuple[int, ...], what: str = "grad") -> Array:
    """Float32 values of this shape, not copied if a kernel can read them. The kernel checks that they are finite."""
    grad = coerce.array(value, what)
    if grad.shape != shape:
        raise ValueError(f"{what} must have shape {shape}, not {grad.shape}")
    if grad.ndim == 2 and grad.flags.aligned and formats.is_native(grad, FLOAT32):
        return grad
    return coerce.floats(grad, what)


def require_finite(grad: Array, what: str = "grad") -> None:
    faults.check_finite(grad, what, "a gradient")


def _valueless_table(rows: int, dim: int) -> RowBlock:
    """A table of zeros that stores only one row, for a gradient that does not depend on the table's values."""
    return FLOAT32.block(np.broadcast_to(np.zeros(dim, np.float32), (rows, dim)), dim)


def _row_gradients(uses: Sequence[FeatureUse], dim: int, threads: int | None) -> list[tuple[Array, Array]] | None:
    """For each use separately, the distinct rows and their gradients. None for bad input."""
    backward = Backward(threads)
    counts = backward.collect([([use], True, None) for use in uses], False)
    if counts is None:
        return None
    results = [(np.empty(count, np.int64), np.empty((count, dim), np.float32)) for count in counts]
    backward.apply([(WRITE_OUT, (grads,), 0, rows) for rows, grads in results])
    return results


def embedding_bag_backward(
    table: Table | ArrayLike,
    ids: ArrayLike,
    offsets: ArrayLike | None,
    grad: ArrayLike,
    *,
    pooling: str = "sum",
    weights: ArrayLike | None = None,
    padding_id: int | None = None,
    threads: int | None = None,
) -> tuple[Array, Array, Array | None]:
    """The gradients of an `embedding_bag` call, for only the rows that it used.

    Args:
        table: As in the call, in any format. So are `ids`, `offsets`, `pooling`, `weights` and `padding_id`.
        grad: The loss's gradient with respect to the call's result, of shape (bags, width).
        threads: The most threads to use.

    Returns:
        The distinct rows in ascending order, their float32 gradients, and the weights' gradients or
        None. For "max", each column's gradient goes to the first id that gave the maximum.

    Raises:
        IndexError: An id is outside the table.
        ValueError: `grad` has the wrong shape, or is not finite.

    Example:
        >>> rows, grads, _ = ek.embedding_bag_backward(np.ones((9, 1)), [7, 2, 7], [0, 2, 3], [[1.0], [10.0]])
        >>> rows.tolist(), grads.tolist()
        ([2, 7], [[1.0], [11.0]])
    """
    require.choice(pooling, require.POOLINGS, "pooling")
    padding_id = require.padding(padding_id)
    if not isinstance(table, Table) and (pooling == "max" or weights is not None):
        table = Table("table", table)
    if isinstance(table, Table):
        block, count, dim = storage_of(table).block, table.rows, table.dim
    else:
        count, dim = stored_rows(table, None, "table")[0].shape
        block = _valueless_table(count, dim)
    ids, offsets, weights, bags = lookup.check_bags(ids, offsets, weights)
    batch, grad = Batch(["ids"], ids, offsets, weights), as_gradient(grad, (bags, dim))
    weight_grads = None if weights is None else np.empty(weights.size, np.float32)
    use = PooledFeature(block, pooling, padding_id), batch, 0, grad, weight_grads
    if (results := _row_gradients([use], dim, threads)) is None:
        require_finite(grad)
        faults.check_ids(batch.ids, batch.offsets, count, padding_id, "", "the table")
        faults.reject_changed()
    return *results[0], None if weight_grads is None else weight_grads.reshape(ids.shape)


def unary_embedding_bag_backward(
    weights: ArrayLike,
    table_offsets: ArrayLike,
    ids: ArrayLike,
    offsets: ArrayLike | None,
    grad: ArrayLike,
    *,
    out: Array | None = None,
    threads: int | None = None,
) -> Array:
    """The gradient of a `unary_embedding_bag` call with respect to its `weights`.

    Args:
        weights: As in the call; only its shape and dtype count. So are `table_offsets`, `ids` and `offsets`.
        grad: The loss's gradient with respect to the call's result, of shape (tasks, samples, tables).
        out: An array like the result, to fill.
        threads: The most threads to use.

    Returns:
        An array with the shape and dtype of `weights` (float32 for float64). Each value is summed
        in float32 or better, and rounded once.

    Raises:
        IndexError: An id is outside its table.
        ValueError: `grad` has the wrong shape, or is not finite.

    Example:
        >>> ek.unary_embedding_bag_backward(np.zeros((1, 3)), [0, 3], [2, 2], [0, 2], [[[5.0]]]).tolist()
        [[0.0, 0.0, 10.0]]
    """
    call = UnaryCall.checked(weights, table_offsets, ids, offsets)
    tasks, tables = len(call.values), len(call.table_offsets) - 1
    given, grad = grad, as_gradient(grad, (tasks, call.samples, tables))
    result = checked_output(out, call.shape, call.layout.dtype, *call.inputs, given)
    # To the kernels, each table has a column for each task.
    by_table, batch = np.ascontiguousarray(grad.T), Batch([f"{t}" for t in range(tables)], call.ids, call.offsets)
    uses = [
        (PooledFeature(_valueless_table(int(rows), tasks), "sum"), batch, table, by_table[table], None)
        for table, rows in enumerate(np.diff(call.table_offsets) if tasks else [])
    ]
    if (results := _row_gradients(uses, tasks, threads)) is None:
        require_finite(grad)
        call.reject_ids()
    matrix = result[..., 0] if result.ndim == 3 else result
    matrix[...] = 0
    with np.errstate(over="ignore"):
        for first, (rows, grads) in zip(call.table_offsets.tolist(), results, strict=False):
            matrix[:, first + rows] = grads.T
    return result

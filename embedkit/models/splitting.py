"""`split`."""

from collections.abc import Mapping
from itertools import compress
from typing import Any

import numpy as np

from .._checks import coerce, require
from .._checks.brevity import shown
from .._checks.coerce import Array
from ..batch.arrow import is_a, pyarrow
from .columns import columns_of, indexable
from .ids import distinct_ids, ids_in
from .logs import is_sparse, numbers_in


def _rows_of(frame: Any, wanted: Array) -> Any:
    """These rows of a frame or a column, or entries of a sparse matrix, in the same kind of container."""
    if is_sparse(frame):
        pairs = frame.tocoo()
        entries = pairs.data[wanted], (pairs.row[wanted], pairs.col[wanted])
        return type(pairs)(entries, frame.shape).asformat(frame.format)
    if isinstance(frame, Mapping):
        return {name: _rows_of(column, wanted) for name, column in frame.items()}
    if is_a(frame, "pyarrow", "Table", "RecordBatch", "Array", "ChunkedArray"):
        return frame.filter(pyarrow().array(wanted))
    if is_a(frame, "polars", "DataFrame", "Series"):
        return frame.filter(wanted)
    return frame[wanted] if hasattr(frame, "shape") else list(compress(frame, wanted))


def split(
    log: Any, *, user: str = "user", item: str = "item", fraction: float = 0.2, time: str | None = None, seed: int = 0
) -> tuple[Any, Any]:
    """A log as two of the same kind: one to train on and one to test on. All the rows of a pair go to one of them.

    Args:
        log: A data frame, a dict of columns or a SciPy sparse matrix.
        user: The name of the users' column. So is `item` of the items'.
        fraction: Of the distinct pairs, for the test.
        time: The name of a column of times or numbers. The test then has the pairs that first occur latest.
        seed: Of the random choice, without `time`. The order of the rows does not change it.

    Raises:
        ValueError: A row has no user, item or time.

    Example:
        >>> ek.models.split({"user": [1, 1, 2], "item": [5, 5, 5], "day": [1, 3, 2]}, fraction=0.5, time="day")[1]
        {'user': [2], 'item': [5], 'day': [2]}
    """
    if not 0 < (fraction := require.number(fraction, "fraction")) < 1:
        raise ValueError(f"fraction must be between 0 and 1, not {fraction}")
    if is_sparse(log):
        if time is not None:
            raise ValueError("a sparse matrix has no column of times")
        users, items = (entries := log.tocoo()).row, entries.col
    else:
        log = indexable(log, "log")[0]
        columns = columns_of(log, "log", [user, item] if time is None else [user, item, time])
        users, items = (distinct_ids(ids_in(columns[name], f"column {shown(name)}"))[1] for name in (user, item))
    pairs, pair_of_row = np.unique(users.astype(np.int64) << 32 | items, return_inverse=True)
    if time is None:
        order = np.random.default_rng(require.whole_number(seed, "seed")).permutation(len(pairs))
    else:
        times, first_times = numbers_in(columns[time], f"column {shown(time)}"), np.full(len(pairs), np.inf)
        if (row := coerce.first_true(np.isnan(times))) is not None:
            raise ValueError(f"column {shown(time)}, row {row}: the time is missing")
        np.minimum.at(first_times, pair_of_row, times)
        order = np.argsort(first_times, kind="stable")
    is_tested = np.zeros(len(pairs), bool)
    is_tested[order[len(pairs) - round(fraction * len(pairs)) :]] = True
    return _rows_of(log, ~is_tested[pair_of_row]), _rows_of(log, is_tested[pair_of_row])

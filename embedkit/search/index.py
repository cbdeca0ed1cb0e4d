"""`Index`: a table's rows, prepared so that one query need not read most of them."""

from typing import Any

from numpy.typing import ArrayLike

from .._checks.coerce import Array
from .._native.runtime.arrays import aligned_empty
from .._native.runtime.threads import check_threads
from ..ops.arguments import TableArgument
from ..tables import formats
from ..tables.table import Table, handovers_of
from .filters import Exclusions
from .request import codes_of, find_best, searchable


class Index:
    """An exact search of one table, made quicker for a few queries at a time. Threads may share it.

    It holds its own copy of the rows, and so answers for them as they were when it was built. Beside each row it keeps
    four bits for each column, from which it proves that most rows cannot be among the best. If the table is behind a
    vocabulary, it raises `ValueError` once an id has lost its row.

    Args:
        table: A `Table` in any format, or a float array, with at most 2**32 rows.
        threads: The most threads to use in building it.

    Example:
        >>> index = ek.Index(np.array([[1.0, 0.0], [0.0, 2.0], [3.0, 3.0]]))
        >>> rows, scores = index.top_k([1.0, 1.0], 2)
        >>> rows.tolist(), scores.tolist()
        ([2, 1], [6.0, 2.0])
    """

    __slots__ = ("_codes", "_copy", "_handovers", "_handovers_before", "_source")

    def __init__(self, table: Table | ArrayLike, *, threads: int | None = None) -> None:
        check_threads(threads)
        self._handovers = handovers_of(table) if isinstance(table, Table) else [0]
        self._handovers_before, source = self._handovers[0], searchable(table)
        layout = formats.layout_of(table.format) if isinstance(table, Table) else source.layout
        name, rows = table.name if isinstance(table, Table) else "index", aligned_empty(source.data.shape, layout.dtype)
        for part in formats.row_ranges(len(rows), layout.row_bytes(source.dim)):  # in pieces, so that Ctrl-C is seen
            rows[part] = source.readable(part).array if source.block is None else source.data[part]
        self._copy = Table(name, rows, layout.name)
        self._source, self._codes = TableArgument(self._copy), codes_of(self._copy, threads)
        self._source.name = source.name

    @property
    def nbytes(self) -> int:
        """Bytes that the index holds, its copy of the rows included."""
        return self._copy.nbytes + (0 if self._codes is None else self._codes.nbytes)

    def _require_same_ids(self) -> None:
        if self._handovers[0] != self._handovers_before:
            raise ValueError(
                f"an id has lost its row of {self._source.label} since this index was built, so a result could "
                "name another id; build the index again, or use Engine.index, which follows the model"
            )

    def top_k(
        self,
        queries: ArrayLike,
        k: int,
        *,
        metric: str = "dot",
        exclude: Exclusions | None = None,
        allow: ArrayLike | None = None,
        threads: int | None = None,
    ) -> tuple[Array, Array]:
        """The very rows and scores that `embedkit.top_k` gives for the table, from the same arguments."""
        self._require_same_ids()
        return find_best(self._source, self._codes, queries, k, metric, exclude, allow, threads)

    def __repr__(self) -> str:
        rows = self._copy
        return f"Index(rows={rows.rows}, dim={rows.dim}, format={rows.format!r}, nbytes={self.nbytes})"

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickle holds only the table, so that later releases are free to code it in other ways.
        self._require_same_ids()
        return type(self), (self._copy,)

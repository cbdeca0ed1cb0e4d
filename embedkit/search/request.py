"""One search, from checking its arguments to shaping its results."""

from collections.abc import Iterator

from numpy.typing import ArrayLike

from .._checks import coerce, require
from .._checks.coerce import Array
from .._native.drivers.indexing import MOST_CODED_DIM, RowCodes
from .._native.drivers.searching import MOST_ROWS, BestRows
from .._native.runtime.arrays import RowBlock
from ..ops.arguments import TableArgument
from ..tables import formats
from ..tables.table import Table, storage_of
from .filters import Exclusions, Filters, read_filters
from .probe import active_probe
from .queries import METRICS, query_matrix

# Places beyond the table's rows hold only padding. A search may have either this many for each query, or this many
# in all, so that a huge k meant as "every row" cannot fill the memory.
SPARE_PLACES_EACH, SPARE_PLACES_IN_ALL = 1024, 2**24


def searchable(table: Table | ArrayLike) -> TableArgument:
    source = TableArgument(table)
    if len(source.data) > MOST_ROWS:
        raise ValueError(f"top_k searches at most {MOST_ROWS} rows, but {source.label} has {len(source.data)}")
    return source


def codes_of(table: Table, threads: int | None) -> RowCodes | None:
    """None for a table that is too wide to code."""
    return RowCodes.of(storage_of(table).block, threads) if table.dim <= MOST_CODED_DIM else None


def stretches(source: TableArgument) -> Iterator[tuple[int, RowBlock]]:
    """The table in pieces that the kernels can read, each with the number of its first row."""
    if source.block is not None:
        yield 0, source.block
    else:
        for rows in formats.row_ranges(len(source.data), source.layout.row_bytes(source.dim)):
            yield rows.start, source.readable(rows)


def check_places(k: int, count: int, source: TableArgument) -> None:
    rows = len(source.data)
    most = rows + max(SPARE_PLACES_EACH, SPARE_PLACES_IN_ALL // max(count, 1))
    if k > most:
        raise ValueError(
            f"k is {k}, but {source.label} has only {rows} rows, and the other places would hold padding; "
            f"for {count} {'query' if count == 1 else 'queries'}, k can be at most {most}"
        )


def best_rows(
    source: TableArgument,
    codes: RowCodes | None,
    matrix: Array,
    k: int,
    metric: str,
    filters: Filters,
    threads: int | None,
) -> tuple[Array, Array]:
    """The rows and scores for a `query_matrix`, in `k` columns. All the arguments have been checked."""
    rows = len(source.data)
    kept = min(k, rows if filters.listed is None else len(filters.listed))
    arguments = matrix, kept, METRICS.index(metric), rows, *filters, threads, codes
    probe = active_probe.get()
    best = BestRows(*arguments) if probe is None else BestRows(*arguments, *probe.settings())
    for first_row, block in stretches(source):
        best.search(block, first_row)
    if probe is not None:
        probe.scored += best.scored
    return best.results(k)


def find_best(
    source: TableArgument,
    codes: RowCodes | None,
    queries: ArrayLike,
    k: int,
    metric: str,
    exclude: Exclusions | None,
    allow: ArrayLike | None,
    threads: int | None,
) -> tuple[Array, Array]:
    """`top_k`, for a table that may have `codes`."""
    k = require.whole_number(k, "k", 1)
    require.choice(metric, METRICS, "metric")
    given = coerce.array(queries, "queries")
    matrix, single = query_matrix(given, source, metric), given.ndim == 1
    check_places(k, len(matrix), source)
    filters = read_filters(exclude, allow, len(matrix), single, source)
    rows, scores = best_rows(source, codes, matrix, k, metric, filters, threads)
    return (rows[0], scores[0]) if single else (rows, scores)

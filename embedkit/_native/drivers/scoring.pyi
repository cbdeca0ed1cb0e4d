from ..._checks.coerce import Array
from ..runtime.arrays import RowBlock

def score(table: RowBlock, queries: Array, ids: Array, offsets: Array, out: Array, threads: int | None) -> bool: ...

from ..._checks.coerce import Array
from ..runtime.arrays import RowBlock
from .indexing import RowCodes

MOST_ROWS: int

class BestRows:
    def __init__(
        self,
        queries: Array,
        k: int,
        metric: int,
        table_rows: int,
        excluded: tuple[Array, Array] | None,
        allowed: Array | None,
        listed: Array | None,
        threads: int | None,
        codes: RowCodes | None,
        path: int | None = None,
        byte_dot: bool = True,
        bound_factor: float = 1,
    ) -> None: ...
    @property
    def scored(self) -> int: ...
    def search(self, stretch: RowBlock, first_row: int) -> None: ...
    def results(self, places: int) -> tuple[Array, Array]: ...

from .._checks.coerce import Array
from ..batch.jagged import Jagged

def route(
    batch: Jagged, key: int, starts: Array, rows: int, padding_id: int | None
) -> tuple[list[tuple[Array, Array, Array | None, Array | None]], Array | None, int]: ...
def merge(results: list[tuple[Array, Array]], count_array: Array, pooling: str, out: Array) -> None: ...

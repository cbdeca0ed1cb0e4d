from ..._checks.coerce import Array

MOST_ITEMS: int

def loss_and_gradients(
    queries: Array,
    items: Array,
    ids: Array | None,
    log_q: Array | None,
    same_query: Array | None,
    weights: Array | None,
    temperature: float,
    threads: int | None,
) -> tuple[float, Array, Array] | None: ...

"""Weights that decay with age, for bags ordered from oldest to newest."""

import numpy as np

import embedkit as ek

__all__ = ["Recency"]


class Recency:
    """Leaves the last id of a bag as it is, and halves the weight every `half_life` ids before it."""

    def __init__(self, half_life: float) -> None:
        if not 0 < half_life < float("inf"):
            raise ValueError(f"half_life must be a positive number, not {half_life!r}")
        self.half_life = float(half_life)

    def __call__(self, batch: ek.Batch) -> ek.Batch:
        age = np.repeat(batch.lengths, batch.lengths) - 1 - batch.positions
        decay = np.exp2(-age / self.half_life)
        return batch.replace(weights=decay if batch.weights is None else decay * batch.weights)

    def state(self) -> ek.ProcessorState:
        return ek.ProcessorState("recency", {"half_life": self.half_life})


@ek.hookimpl
def embedkit_processors() -> dict[str, type[Recency]]:
    return {"recency": Recency}

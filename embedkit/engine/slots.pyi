from collections.abc import Sequence

from ..batch import Batch
from .feature import Feature

class Spreader:
    def __init__(self, features: Sequence[Feature], keys: tuple[str, ...]) -> None: ...
    def __call__(self, batch: Batch) -> Batch: ...

"""Which columns of a lookup's output belong to which feature. No other module works that out."""

from collections.abc import Iterable, Mapping
from itertools import accumulate, pairwise
from typing import Any, Self

from .._checks.coerce import Array
from ..batch.arrow import pyarrow
from .feature import Feature


class OutputLayout:
    """The features' blocks of columns, side by side in the order of `widths`."""

    def __init__(self, widths: Mapping[str, int]) -> None:
        edges = [0, *accumulate(widths.values())]
        self.columns = {name: slice(*span) for name, span in zip(widths, pairwise(edges), strict=True)}
        self.width = edges[-1]

    @classmethod
    def of(cls, features: Iterable[Feature]) -> Self:
        return cls({feature.name: feature.table.dim * (feature.length or 1) for feature in features})

    def to_arrow(self, pooled: Array) -> Any:
        if pooled.shape[1:] != (self.width,):
            raise ValueError(f"pooled must have shape (samples, {self.width}), not {pooled.shape}")
        pa, vectors = pyarrow(), {}
        for name, span in self.columns.items():
            values = pooled[:, span].astype("float32", order="C").ravel()
            vectors[f"{name}_embedding"] = pa.FixedSizeListArray.from_arrays(values, span.stop - span.start)
        return pa.RecordBatch.from_pydict(vectors)

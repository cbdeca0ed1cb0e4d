"""`Recommendations`: each query's best items."""

from itertools import pairwise
from typing import Any

import numpy as np

from .._checks.coerce import Array
from ..batch.arrow import pyarrow


class Recommendations:
    """The best items for each query, best first and without padding. `found[i]` is the list of query `i`.

    Each argument is also an attribute.

    Args:
        ids: The raw ids of all the queries, end to end: integers, or an object array of strings.
        scores: One float32 for each of `ids`.
        offsets: Query `i` has `ids[offsets[i]:offsets[i + 1]]`.
        sources: For each query "model"; "popular", for a ready model's fallback; or "none".
        k: The most items that a query was to get.
        version: Of the model that gave them all.
    """

    def __init__(self, ids: Array, scores: Array, offsets: Array, sources: Array, k: int, version: str) -> None:
        self.ids, self.scores, self.offsets, self.sources, self.k, self.version = (
            ids,
            scores,
            offsets,
            sources,
            k,
            version,
        )

    def __len__(self) -> int:
        return len(self.sources)

    def __getitem__(self, query: int) -> list[Any]:
        query = range(len(self))[query]
        items: list[Any] = self.ids[self.offsets[query] : self.offsets[query + 1]].tolist()
        return items

    def tolist(self) -> list[list[Any]]:
        """A list of raw ids for each query."""
        ids = self.ids.tolist()
        return [ids[start:stop] for start, stop in pairwise(self.offsets.tolist())]

    def _columns(self) -> dict[str, Array]:
        queries = np.repeat(np.arange(len(self)), np.diff(self.offsets))
        ranks = np.arange(len(queries)) - self.offsets[queries] + 1
        return {
            "query": queries,
            "rank": ranks,
            "item": self.ids,
            "score": self.scores,
            "source": self.sources[queries],
        }

    def to_arrow(self) -> Any:
        """A pyarrow table with a row for each recommendation: query (from 0), rank (from 1), item, score and source."""
        pa, columns = pyarrow(), self._columns()
        if self.ids.dtype == object and not len(self.ids):
            columns["item"] = pa.array([], pa.string())
        return pa.table(columns)

    def to_pandas(self) -> Any:
        """The same as a pandas frame."""
        import pandas as pd

        return pd.DataFrame(self._columns())

    def __repr__(self) -> str:
        first = (
            f"; the first gets {self[0][:3]!r:.200}{' and more' if self.offsets[1] > 3 else ''}" if len(self) else ""
        )
        return f"<Recommendations: {len(self.ids):,} items for {len(self):,} queries{first}>"

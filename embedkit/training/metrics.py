"""How well a search ranks the items that are known to be relevant."""

import sys
from collections.abc import Collection, Mapping, Sequence, Set
from typing import Any

import numpy as np

from .._checks import coerce
from .._checks.coerce import Array
from ..batch import Batch, reading, sources
from ..batch.columns import Column
from ..batch.flags import refuse_flags
from ..batch.kinds import AsNumbers, Kind, ids_or_numbers
from ..search import Recommendations

_NO_ROW = -1  # what `top_k` puts in the places left over


def ranking_metrics(found: Any, relevant: Any) -> dict[str, float]:
    """Hit rate, recall, NDCG and MRR at k, where k is the number of places in `found`.

    Each is a mean over the queries that have any relevant item. An item counts once, at its first place, however
    often it is found or listed.

    Args:
        found: `Recommendations`; or what `top_k` or `Engine.top_k` returned, or only its first array: rows, with -1 in
            places left over, or a masked array of raw ids.
        relevant: A bag of rows or raw ids for each query: lists, sets, a 2-D array, a one-key `Batch`, a data
            frame's list column, or a SciPy sparse matrix whose positive entries count, or booleans of shape
            (queries, rows). Among rows, -1 is ignored.
            One 1-D query may have a flat list or a set.

    Returns:
        `hit_rate`: whether any relevant item was found. `recall`: the share of the relevant items that were found.
        `ndcg`: the sum of `1 / log2(place + 1)` over their places, from 1, divided by the best that k places allow.
        `mrr`: one over the first such place, or 0.

    Raises:
        ValueError: There is not one bag for each query, or no query has a relevant item.
        TypeError: One argument holds text and the other holds integers.

    Example:
        >>> metrics = ek.training.ranking_metrics([[4, 7], [2, -1]], [{7, 9}, {5}])
        >>> {name: round(value, 2) for name, value in metrics.items()}
        {'hit_rate': 0.5, 'recall': 0.25, 'ndcg': 0.19, 'mrr': 0.25}
    """
    k, found = (found.k, _as_masked(found)) if isinstance(found, Recommendations) else (None, _without_scores(found))
    raw_ids = isinstance(found, np.ma.MaskedArray)
    items, filled, kind = _read_found(found, raw_ids)
    bags = _read_relevant(relevant, single=items.ndim == 1)
    items, filled = np.atleast_2d(items, filled)
    if len(bags.lengths) != len(items):
        raise ValueError(f"relevant has {len(bags.lengths)} bags, but found has {len(items)} queries")
    if not raw_ids and bags.kind is Kind.SIGNED_IDS:
        bags = bags.without(bags.values == _NO_ROW)
    if not len(bags.values):
        raise ValueError("no query has a relevant item, so there is nothing to average")
    if filled.any() and kind.public_name != bags.kind.public_name:
        holds = {"id": "integers", "text": "text", "number": "numbers"}
        raise TypeError(
            f"found holds {holds[kind.public_name]}, but relevant holds {holds[bags.kind.public_name]}; "
            "top_k gives rows, and Engine.top_k gives raw ids"
        )
    if kind is not bags.kind:  # a negative id has the same bits as an unsigned one from 2**63 up, but is not that id
        filled = filled & (items >= 0)
    return _averages(*_find_hits(items, filled, bags), places=k or items.shape[1])


def _as_masked(found: Recommendations) -> Any:
    lengths = np.diff(found.offsets)
    filled = np.arange(lengths.max(initial=1)) < lengths[:, None]
    ids = np.zeros(filled.shape, found.ids.dtype)
    ids[filled] = found.ids
    return np.ma.MaskedArray(ids, ~filled)


def _without_scores(found: Any) -> Any:
    is_pair = isinstance(found, tuple) and len(found) == 2 and isinstance(found[1], np.ndarray)
    return found[0] if is_pair and coerce.is_float(found[1].dtype) else found


def _read_found(found: Any, raw_ids: bool) -> tuple[Array, Array, Kind]:
    """The 64 bits of each place's item, which places are filled, and what the bits stand for."""
    values = found.data if raw_ids else coerce.array(found, "found")
    if values.ndim not in (1, 2) or values.shape[-1] == 0:
        raise ValueError(f"found must have shape (queries, k) or (k,), with k at least 1, not {values.shape}")
    filled = ~np.ma.getmaskarray(found) if raw_ids else np.ones(values.shape, bool)
    if values.dtype.kind in "USTO":
        column = _read_column(values[filled], "found")
        if (column.lengths != 1).any():
            raise ValueError("found must have one row or id in each place; mask the places that are left over")
        items, kind = np.zeros(values.shape, np.int64), column.kind
        items[filled] = column.values.astype(np.int64)
    else:
        items, kind = ids_or_numbers(found.filled(0) if raw_ids else found, "found", AsNumbers.NEVER)
    if not raw_ids and kind is Kind.SIGNED_IDS:
        filled = items != _NO_ROW
    return items.astype(np.int64, copy=False), filled, kind


def _read_relevant(relevant: Any, single: bool) -> Column:
    sparse = sys.modules.get("scipy.sparse")  # without it, there are no sparse matrices
    if sparse is not None and sparse.issparse(relevant):
        matrix = relevant.reshape(-1, relevant.shape[-1]).tocsr()
        if (place := coerce.first_true(np.isnan(matrix.data))) is not None:
            raise ValueError(
                f"relevant[{np.searchsorted(matrix.indptr, place, 'right') - 1}, {matrix.indices[place]}] is nan"
            )
        return Column(matrix.indices, np.diff(matrix.indptr)).without(matrix.data <= 0)
    if getattr(relevant, "ndim", 0) == 2 - single and (flags := np.asarray(relevant)).dtype == bool:
        return Column(np.nonzero(flags)[-1], np.atleast_2d(flags).sum(axis=1))
    if isinstance(relevant, Batch):
        if len(relevant.keys) != 1:
            raise ValueError(f"relevant must be a batch with one key, not {len(relevant.keys)}; pass batch[key]")
        kinds = {"text": Kind.TEXT, "number": Kind.NUMBERS, "id": Kind(relevant.ids.dtype == np.uint64)}
        return Column(relevant.ids, relevant.lengths, kinds[relevant.kinds[relevant.keys[0]]])
    if single and _is_one_bag(relevant):
        relevant = [relevant]
    if isinstance(relevant, np.ma.MaskedArray) and relevant.ndim == 2:
        relevant = [row.compressed() for row in relevant]
    elif _holds_sets(relevant):
        relevant = [list(bag) if isinstance(bag, Set) else bag for bag in relevant]
    bags = _read_column(relevant, "relevant")
    bags.refuse_nulls("relevant")
    refuse_flags(bags.values, bags.lengths, "relevant", "pass an array of booleans, with astype(bool)")
    return bags


def _read_column(column: Any, what: str) -> Column:
    return reading.id_column(sources.of_column(column, what, nan_is_null=True), what, AsNumbers.NEVER)


def _is_one_bag(value: Any) -> bool:
    return isinstance(value, Collection) and not isinstance(value, Mapping) and all(map(np.isscalar, value))


def _holds_sets(bags: Any) -> bool:
    holds_objects = getattr(getattr(bags, "dtype", None), "kind", None) == "O"
    is_list = isinstance(bags, Sequence) and not isinstance(bags, str | bytes)
    return (holds_objects or is_list) and any(issubclass(kind, Set) for kind in set(map(type, bags)))


def _find_hits(items: Array, filled: Array, bags: Column) -> tuple[Array, Array, Array]:
    """The query and the place of each relevant item that was found, in order; and how many each query could find."""
    distinct, numbers = np.unique(bags.values.astype(np.int64), return_inverse=True)
    queries = np.arange(len(items))
    # A (query, item) pair becomes one integer, so that one sorted array holds all the bags.
    pairs = np.sort(np.repeat(queries, bags.lengths) * len(distinct) + numbers)
    pairs = pairs[np.diff(pairs, prepend=-1) != 0]
    found_numbers, known = _search(distinct, items)
    pair_numbers, is_relevant = _search(pairs, queries[:, None] * len(distinct) + found_numbers)
    hits = np.flatnonzero(filled & known & is_relevant)
    first_hits = np.sort(hits[np.unique(pair_numbers.reshape(-1)[hits], return_index=True)[1]])
    hit_queries, hit_places = np.divmod(first_hits, items.shape[1])
    return hit_queries, hit_places, np.bincount(pairs // len(distinct), minlength=len(items))


def _search(ordered: Array, wanted: Array) -> tuple[Array, Array]:
    """For each wanted value, an index into `ordered`, and whether the value is there."""
    indices = np.minimum(np.searchsorted(ordered, wanted), len(ordered) - 1)
    return indices, ordered[indices] == wanted


def _averages(hit_queries: Array, hit_places: Array, relevant_counts: Array, places: int) -> dict[str, float]:
    places = min(places, max(relevant_counts.max(), hit_places.max(initial=0) + 1))  # later ones add nothing
    gains = 1 / np.log2(np.arange(places) + 2)
    counts = relevant_counts[hit_queries]
    first_places = hit_places[np.diff(hit_queries, prepend=-1) != 0]
    sums = {
        "hit_rate": len(first_places),
        "recall": np.sum(1 / counts),
        "ndcg": np.sum(gains[hit_places] / np.cumsum(gains)[np.minimum(counts, places) - 1]),
        "mrr": np.sum(1 / (first_places + 1)),
    }
    # Rounding in the sums could otherwise put a perfect ranking just above 1.
    return {name: min(1.0, float(total / np.count_nonzero(relevant_counts))) for name, total in sums.items()}

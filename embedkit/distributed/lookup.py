"""A lookup across ranks: bags go to the shards' holders, and pooled vectors come back. It makes three calls."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._checks import faults
from .._checks.coerce import Array
from .._checks.errors import blaming
from .._native.drivers.lookup import GroupedLookup
from .._native.runtime.arrays import check_out
from ..batch import Batch
from ..engine.feature import Feature, row_padding
from ..engine.layout import OutputLayout
from ..sharding import Plan, routing
from ..sharding.bands import Held
from ..tables.formats import cast_rows
from ..tables.table import storage_of
from .copying import copy_columns
from .layout import TableLayout
from .parcels import Bundle, Label, Member, Parcel, kept, labels_in, one_id_bags, parcels_in, require_good_ids
from .placement import Placement


def _nearest(replicas: Sequence[Held], rank: int) -> Held:
    return next((held for held in replicas if held.rank == rank), replicas[rank % len(replicas)])


def _reply_size(parcels: Iterable[Parcel]) -> int:
    return sum(parcel.shape[0] * parcel.shape[1] for parcel in parcels if parcel.matrix is None)


def _replies(parcels: Iterable[Parcel], values: Array) -> Iterator[Array]:
    """Where each parcel's pooled vectors lie: end to end in `values`, unless it brought a matrix for them."""
    for parcel in parcels:
        size, width = parcel.shape
        if parcel.matrix is None:
            yield values[: size * width].reshape(size, width)
            values = values[size * width :]
        else:
            yield parcel.matrix[:, :width]


class Server:
    """Pools parcels from this rank's shards."""

    def __init__(self, placement: Placement, threads: int | None) -> None:
        self.placement, self._threads = placement, threads

    def _compile(self, labels: bytes) -> GroupedLookup:
        shards = self.placement.shards()
        described = [label.described(storage_of(shards[label.target]).block) for label in labels_in(labels)]
        return GroupedLookup(described, True, self._threads, lambda _: faults.reject_changed())

    def _lookup(self, labels: bytes) -> GroupedLookup:
        return kept(self.placement.lookups, (labels, self._threads), self._compile, labels)

    def pool(self, parcels: Sequence[Parcel], values: Array) -> int:
        """Pool each parcel's bags into its reply. Returns how many bad ids were skipped."""
        pairs = zip(parcels, _replies(parcels, values), strict=True)
        return sum(self._lookup(parcel.labels.tobytes())(parcel.batch(), out) for parcel, out in pairs)


class _Asked(NamedTuple):
    rank: int
    place: int  # among the parcels for that rank


class Requests:
    """All that one rank asks for in one round. The arrays that it is given are filled by `run`."""

    def __init__(self, server: Server) -> None:
        self._server, self._ranks = server, server.placement.ranks
        self._parcels: list[list[Parcel]] = [[] for _ in range(self._ranks.size)]
        self._merges: list[Callable[[Sequence[Sequence[Array]]], None]] = []
        self._skipped = 0

    def _ask(self, rank: int, parcel: Parcel) -> _Asked:
        self._parcels[rank].append(parcel)
        return _Asked(rank, len(self._parcels[rank]) - 1)

    def add_bundle(self, rank: int, bundle: Bundle, batch: Batch, out: Array) -> None:
        place = self._ask(rank, bundle.parcel(batch, out if bundle.own else None)).place
        if not bundle.own:
            self._merges.append(lambda replies: copy_columns(replies[rank][place], out, bundle.unpacking))

    def add_key(
        self, layout: TableLayout, batch: Batch, key: int, pooling: str, padding_id: int | None, out: Array
    ) -> None:
        """Request one key's lookup, in a table that may be split in any way. `out` has the table's columns."""
        for band in layout.bands:
            blocks, counts, bad = routing.route(batch, key, band.starts, layout.spec.rows, padding_id)
            in_shard, asked = band.shard_pooling(pooling), []
            for replicas, (ids, offsets, weights, samples) in zip(band.blocks, blocks, strict=True):
                held = _nearest(replicas, self._ranks.rank)
                if samples is None or len(ids):
                    labels = np.array([Label.of(held.number, in_shard, len(held.columns))])
                    asked.append((self._ask(held.rank, Parcel(labels, ids, offsets, weights)), held.within, samples))
            self._merges.append(partial(_merge, asked, counts, pooling, out[:, band.columns.start : band.columns.stop]))
        self._skipped += bad  # each band finds the same bad ids

    def add_rows(self, layout: TableLayout, rows: Array) -> Array:
        """Whole rows, as float32. The maximum of one row is that row, where a sum would lose the sign of a zero."""
        values = np.empty((len(rows), layout.spec.dim), np.float32)
        if len(rows):
            self.add_key(layout, one_id_bags(rows), 0, "max", None, values)
        return values

    def run(self, narrowed: Sequence[tuple[Array, Array]] = ()) -> int:
        """Collective. Then copies each (result, 16-bit out). Returns how many of this rank's ids were skipped."""
        messages = [[field for parcel in parcels for field in parcel] for parcels in self._parcels]
        placement = self._server.placement
        placement.shards()  # all ranks copy theirs at the same call, whether or not it asks anything of them
        received, any_narrowed = self._ranks.exchange(f"sending ids to {placement.name}", messages, len(narrowed) > 0)
        given = [list(parcels_in(message)) for message in received]
        answers = self._ranks.answer(
            lambda rank, values: self._server.pool(given[rank], values),
            list(map(_reply_size, given)),
            list(map(_reply_size, self._parcels)),
        )
        replies = [
            list(_replies(parcels, answer.values)) for parcels, answer in zip(self._parcels, answers, strict=True)
        ]
        for merge in self._merges:
            merge(replies)
        for result, out in narrowed:
            with blaming("out"):
                cast_rows(result, out)
        if any_narrowed:
            self._ranks.agree("filling out")
        return self._skipped + sum(answer.number for answer in answers)


def _merge(
    asked: Sequence[tuple[_Asked, slice, Any]],
    counts: Array | None,
    pooling: str,
    out: Array,
    replies: Sequence[Sequence[Array]],
) -> None:
    results = [(replies[rank][place][:, within], samples) for (rank, place), within, samples in asked]
    if counts is None:
        out[...] = results[0][0]
    else:
        routing.merge(results, counts, pooling, out)


class DistributedLookup:
    """The function that `DistributedBackend.compile` returns."""

    def __init__(self, placement: Placement, features: Sequence[Feature], bad_ids: str, threads: int | None) -> None:
        self._placement, self._features, self._bad_ids = placement, features, bad_ids
        self._server, self._layout = Server(placement, threads), OutputLayout.of(features)
        self._routed_for: Plan | None = None

    def _route(self) -> None:
        own, members = self._placement.ranks.rank, defaultdict(list)
        self._split: list[tuple[int, Feature, TableLayout]] = []
        for key, feature in enumerate(self._features):
            layout = self._placement.layouts[feature.table.name]
            if layout.whole:
                held = _nearest(layout.shards, own)
                members[held.rank].append(Member(key, feature, self._layout.columns[feature.name].start, held.number))
            else:
                self._split.append((key, feature, layout))
        self._bundles = {rank: Bundle(its, own=rank == own) for rank, its in members.items()}
        self._routed_for = self._placement.plan

    def _add(self, requests: Requests, batch: Batch, result: Array) -> None:
        if len(batch.keys) != len(self._features):
            raise ValueError(f"this lookup takes {len(self._features)} keys, not {len(batch.keys)}")
        if self._bad_ids == "raise":
            require_good_ids(self._features, batch)
        if not batch.size:
            return
        for rank, bundle in self._bundles.items():
            requests.add_bundle(rank, bundle, batch, result)
        for key, feature, layout in self._split:
            columns = result[:, self._layout.columns[feature.name]]
            requests.add_key(layout, batch, key, str(feature.pooling), row_padding(feature), columns)

    def __together__(self, lookups: Sequence[tuple[Batch, Array]]) -> int:
        """Any number of (batch, out) in one round, since the ranks need not have equally many."""
        with self._placement.ranks.operation("lookup"):
            if self._routed_for is not self._placement.plan:
                self._route()
            requests, narrowed = Requests(self._server), []
            for batch, out in lookups:
                result = check_out(out, (batch.size, self._layout.width), None)
                if out.dtype != np.float32:
                    result = np.empty(out.shape, np.float32)
                    narrowed.append((result, out))
                self._add(requests, batch, result)
            return requests.run(narrowed)

    def __call__(self, batch: Batch, out: Array) -> int:
        return self.__together__([(batch, out)])

"""The sender's half of a step: each example's bags and gradient go to the homes of their rows.

a whole table                     its bags go as they are, with all the others for that rank
a split table, sum or mean        the bags are routed by row, and a mean's gradient is divided here
a split table, max; or weights    these depend on the rows' values, so the rows are fetched, the backward pass
  that need gradients             runs here, and each distinct row's gradient goes to its home
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._checks import faults
from .._checks.brevity import shown
from .._checks.coerce import Array
from .._native.drivers.backward import Backward
from .._native.drivers.descriptors import WRITE_OUT, PooledFeature
from ..batch import Batch
from ..engine.feature import Feature, row_padding
from ..engine.layout import OutputLayout
from ..ops.gradients import as_gradient, require_finite
from ..plugins.protocols import Example
from ..sharding import routing
from ..tables.formats import FLOAT32
from .copying import all_finite
from .layout import TableLayout
from .lookup import Requests, Server
from .parcels import Bundle, Label, Member, Parcel, kept, one_id_bags, parcels_in, require_good_ids

_HAS_EXAMPLES, _NEEDS_ROWS = 1, 2
_LEFT_OUT = -1


class _Routes(NamedTuple):
    """How the keys of one kind of example travel."""

    features: list[Feature]
    layout: OutputLayout
    bundles: dict[int, Bundle]  # by rank
    routed: list[int]
    fetched: list[int]


class _Fetched(NamedTuple):
    """One key whose backward pass waits for its rows."""

    feature: Feature
    rows: Array  # distinct
    values: Array
    bags: Batch  # whose ids are places in `rows`
    grad: Array
    weight_grads: Array | None


class Delivery(NamedTuple):
    parcels: list[Parcel]  # for this rank's homes, in an order that is the same on every replica
    weight_grads: list[dict[str, Array]]  # for this rank's examples
    any_examples: bool  # on any rank


class GradientSender:
    """Sends gradients to the homes of their rows.

    All blocks of rows are numbered in one sequence. `first_blocks` has the first number of each trained table.
    """

    def __init__(
        self, server: Server, features: Sequence[Feature], first_blocks: Mapping[str, int], bad_ids: str
    ) -> None:
        self._server, self._ranks, self._layouts = server, server.placement.ranks, server.placement.layouts
        self._features, self._first_blocks, self._bad_ids = {f.name: f for f in features}, first_blocks, bad_ids
        self._trainer = server.placement.name_a_trainer()
        self._routes: dict[tuple[tuple[str, ...], frozenset[str]], _Routes] = {}

    def _find_routes(self, keys: Sequence[str], weighted: Collection[str]) -> _Routes:
        features, members = [self._features[key] for key in keys], defaultdict(list)
        routes = _Routes(features, OutputLayout.of(features), {}, [], [])
        for key, feature in enumerate(features):
            layout, first = self._layouts[feature.table.name], self._first_blocks.get(feature.table.name)
            if feature.name in weighted or (first is not None and feature.pooling == "max" and not layout.whole):
                routes.fetched.append(key)
            elif first is not None and layout.whole:
                for home in layout.homes[0]:
                    members[home.rank].append(Member(key, feature, routes.layout.columns[feature.name].start, first))
            elif first is not None:
                routes.routed.append(key)
        routes.bundles.update({rank: Bundle(its, own=rank == self._ranks.rank) for rank, its in members.items()})
        return routes

    def _route(
        self, messages: list[list[Any]], layout: TableLayout, batch: Batch, key: int, how: Feature | None, grad: Array
    ) -> None:
        """Add one key's parcels to the messages. The bags were pooled as the feature `how` says, or else summed."""
        padding_id, mean = (None, False) if how is None else (row_padding(how), how.pooling == "mean")
        blocks, counts, _ = routing.route(batch, key, layout.home_starts, layout.spec.rows, padding_id)
        if mean:
            counts = np.diff(blocks[0].offsets) if counts is None else counts
            grad = grad / np.maximum(counts, 1).astype(np.float32)[:, None]
        for number, (ids, offsets, weights, samples) in enumerate(blocks):
            if len(ids):
                labels = np.array([Label.of(self._first_blocks[layout.spec.name] + number, "sum", layout.spec.dim)])
                parcel = Parcel(labels, ids, offsets, weights, grad if samples is None else grad[samples])
                for home in layout.homes[number]:
                    messages[home.rank] += parcel

    def _fetch(self, requests: Requests, feature: Feature, bags: Batch, grad: Array, weighted: bool) -> _Fetched:
        ids = bags.ids.astype(np.int64)
        good = ~faults.outside(ids, feature.table.rows)
        if (padding_id := row_padding(feature)) is not None:
            good &= ids != padding_id
        places = np.full(len(ids), _LEFT_OUT)
        rows, places[good] = np.unique(ids[good], return_inverse=True)
        values = requests.add_rows(self._layouts[feature.table.name], rows)
        weight_grads = np.zeros(len(ids), np.float32) if weighted else None
        return _Fetched(feature, rows, values, bags.replace(ids=places), grad, weight_grads)

    def _finish(self, messages: list[list[Any]], fetched: _Fetched) -> None:
        feature, rows, values, bags, grad, weight_grads = fetched
        pooled = PooledFeature(FLOAT32.block(values, feature.table.dim), str(feature.pooling), _LEFT_OUT)
        backward, trained = Backward(1), feature.table.name in self._first_blocks
        if backward.collect([([(pooled, bags, 0, grad, weight_grads)], trained, None)], False) is None:
            faults.reject_changed()
        if trained:
            grads = np.empty_like(values)
            backward.apply([(WRITE_OUT, (grads,), 0, np.empty_like(rows))])
            require_finite(grads, f"the summed gradient of table {shown(feature.table.name)}")
            self._route(messages, self._layouts[feature.table.name], one_id_bags(rows), 0, None, grads)

    def send(self, examples: Sequence[Example]) -> Delivery:
        """Collective. It makes two calls, and five more if any rank needs rows."""
        messages: list[list[Any]] = [[] for _ in range(self._ranks.size)]
        requests, waiting, weight_grads = Requests(self._server), list[_Fetched](), list[dict[str, Array]]()
        for example in examples:
            batch, kind = example.batch, (example.batch.keys, frozenset(example.weighted))
            features, layout, bundles, routed, fetched = kept(self._routes, kind, self._find_routes, *kind)
            grad = as_gradient(example.grad, (batch.size, layout.width))
            if not all_finite(grad):
                require_finite(grad)
            if self._bad_ids == "raise":
                require_good_ids(features, batch)
            for rank, bundle in bundles.items():
                messages[rank] += bundle.parcel(batch, grad)
            for key in routed:
                feature = features[key]
                columns = grad[:, layout.columns[feature.name]]
                self._route(messages, self._layouts[feature.table.name], batch, key, feature, columns)
            weight_grads.append({})
            for feature in (features[key] for key in fetched):
                columns, weighted = grad[:, layout.columns[feature.name]], feature.name in example.weighted
                one = self._fetch(requests, feature, batch[feature.name], columns, weighted)
                if one.weight_grads is not None:
                    weight_grads[-1][feature.name] = one.weight_grads
                if len(one.rows):
                    waiting.append(one)
        flags = (_HAS_EXAMPLES if examples else 0) | (_NEEDS_ROWS if waiting else 0)
        received, flags = self._ranks.exchange(f"sending gradients to {self._trainer}", messages, flags)
        if flags & _NEEDS_ROWS:
            requests.run()
            messages = [[] for _ in range(self._ranks.size)]
            for one in waiting:
                self._finish(messages, one)
            received += self._ranks.exchange("sending rows' gradients", messages).messages
        parcels = [parcel for message in received for parcel in parcels_in(message)]
        return Delivery(parcels, weight_grads, bool(flags & _HAS_EXAMPLES))

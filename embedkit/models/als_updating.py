"""`ALS.partial_fit` and `ALS.forget`. Each is one commit, and reads only the rows and records that it touches."""

from collections.abc import Mapping
from functools import partial

import numpy as np

from .._checks.brevity import shown
from .._checks.coerce import Array
from .._checks.errors import blaming
from ..batch import Batch
from ..engine.change import Change
from ..engine.live import each_once
from ..processors.known_ids import RawIds, bits_of, count_of, raw_ids
from ..tables import formats
from ..tables.records import Records
from ..training.admitting import free
from .als_fitting import Catalogue
from .als_state import HISTORY, POPULARITY, SUMS, FittedALS, Sums, compacted, feature_bags
from .bags import Bags
from .ids import as_batch, distinct_ids, joined_ids
from .least_squares import SIDES, pooled
from .logs import Log

# The users come first and last, since a new user's row is needed for the items', and must fit them in the end. An item
# may have millions of users, so its row gets only a few steps from where it was.
ORDER = (("user", 6), ("item", 4), ("user", 50))


def _require_floats(fitted: FittedALS) -> None:
    for table in fitted.engine.tables.values():
        if formats.LAYOUTS[table.format].quantized or (table.name == POPULARITY and table.format != "float32"):
            raise ValueError(
                f"this model was saved as {table.format}, so it only answers and takes deltas; change one in floats"
            )


def _users_by_item(fitted: FittedALS, change: Change) -> Records:
    """Each item's users. They are worked out again only after another change than ours, such as a delta."""
    known, version = fitted.by_item or (None, None)
    if known is None or version is not fitted.model.version:
        known = Bags.of_lists(fitted.model.records[HISTORY].whole()).transposed(fitted.tables["item"].rows)
    records = known if isinstance(known, Records) else Records(known.as_lists())
    fitted.by_item = records, fitted.model.version
    change.version = fitted.model.next_version()
    change.actions.append(partial(setattr, fitted, "by_item", (records, change.version)))
    return records


def _write(change: Change, table: str, rows: Array, values: Array) -> None:
    layout = formats.LAYOUTS[change.table(table).format]
    if not np.isfinite(values).all():
        raise ValueError("the update has diverged, and the model is as it was")
    with blaming(f"table {shown(table)}"):
        change.write(
            table, rows, formats.converted(np.ascontiguousarray(values), formats.FLOAT32, layout, values.shape[1])
        )


def _as_stored(values: Array, format: str) -> Array:
    """The Gram matrices must be those of the rows as a 16-bit table rounds them."""
    return values.astype(formats.LAYOUTS[format].dtype).astype(np.float32)


class _Touched:
    """The rows of one side that the new data names, in rising order."""

    def __init__(
        self, fitted: FittedALS, change: Change, side: str, logged: RawIds, catalogue: Catalogue | None
    ) -> None:
        self.side, self._fitted, key = side, fitted, fitted.names[SIDES.index(side)]
        ids, places = distinct_ids(
            joined_ids([logged, *([catalogue.ids] if catalogue else [])], f"column {shown(key)}")
        )
        fitted.rows_of(side, as_batch(str(key), ids))  # refuses ids of the wrong kind
        (live := fitted.model.live[side]).entries.require_same_texts(ids)
        rows, staged = live.entries.stage_assigned(ids, fitted.tables[side].rows)
        change.edit(live, staged)
        self.rows = np.sort(rows)
        self.logged, listed = np.split(np.searchsorted(self.rows, rows)[places], [count_of(logged)])
        self.features = fitted.pooled_features(side, self.rows)
        if catalogue is not None and len(listed) and (features := fitted.side_features[side]):
            with blaming(f"{side}s"):
                prepared = fitted.engine.select(*(feature.name for feature in features)).prepare(catalogue.columns)
            self.features[listed] = 0
            for feature in features:
                bags = feature_bags(prepared[feature.name])
                change.write_records(feature.name, self.rows[listed], bags.as_lists())
                self.features[listed] += pooled(feature.table, bags, fitted.threads)
        self.vectors, self.sums = fitted.vectors(side, self.rows), fitted.sums(side)

    def add_pairs(self, earlier: Bags, others: Array, weights: Array) -> None:
        self.bags, self._in_gram = earlier.plus(self.logged, others, weights), earlier.lengths > 0
        self.others, self.places = compacted(self.bags)
        if len(cold := np.flatnonzero(~self._in_gram)) and self._fitted.side_features[self.side]:
            self.vectors[cold] = self.features[cold]

    def overlaid(self, stored: Array, rows: Array, own: Array) -> Array:
        """The `stored` values of these rows, but `own` for those that are touched."""
        places = np.searchsorted(self.rows, rows)
        is_touched = np.append(self.rows, -1)[places] == rows
        stored[is_touched] = own[places[is_touched]]
        return stored

    def solve(self, other: "_Touched", extras: Array, steps: int) -> None:
        fitted, is_warm = self._fitted, self.bags.lengths > 0
        fixed = other.overlaid(fitted.vectors(other.side, self.others), self.others, other.vectors)
        priors = self.features if self.side in fitted.settings.pull else None
        solved = fitted.solved(self.vectors, self.places, extras, fixed, other.sums, priors, steps)
        solved = _as_stored(np.where(is_warm[:, None], solved, self.vectors), fitted.tables[self.side].format)
        self.sums = self.sums.replacing(self.vectors[self._in_gram], solved[is_warm], fitted.threads)
        self.vectors, self._in_gram = solved, is_warm


def stage_partial_fit(fitted: FittedALS, log: Log, catalogues: Mapping[str, Catalogue], change: Change) -> None:
    _require_floats(fitted)
    users, items = (
        _Touched(fitted, change, side, ids, catalogues.get(side)) for side, ids in zip(SIDES, log, strict=False)
    )
    if not len(users.rows) and not len(items.rows):
        return
    by_item = _users_by_item(fitted, change)
    users.add_pairs(fitted.bags(HISTORY, users.rows), items.rows[items.logged], log.weights)
    items.add_pairs(Bags.of_lists(by_item.read(items.rows)), users.rows[users.logged], log.weights)
    counts = items.bags.lengths.astype(np.float32)
    of_users_items = items.overlaid(fitted.counts(users.others), users.others, counts)[users.places.rows]
    extras = {
        "user": fitted.scale.extras(fitted.settings, users.bags.weights, of_users_items),
        "item": fitted.scale.extras(fitted.settings, items.bags.weights, counts[items.bags.owners]),
    }
    for side, steps in ORDER:
        solved, other = (users, items) if side == "user" else (items, users)
        solved.solve(other, extras[side], steps)
    _write(change, "users", users.rows, users.vectors)
    _write(change, "items", items.rows, items.vectors)
    _write(change, POPULARITY, items.rows, counts[:, None])
    change.write_records(HISTORY, users.rows, users.bags.as_lists())
    change.write_records(SUMS, np.arange(2), Sums.as_lists({"user": users.sums, "item": items.sums}))
    change.actions.append(by_item.stage(items.rows, items.bags.as_lists()))


def _free_unused_values(fitted: FittedALS, leavers: Array, change: Change) -> None:
    """A value that no other user has, such as a name, would keep the leaver in the file."""
    lives = fitted.model.live
    for live in each_once(lives[its.name] for its in fitted.side_features["user"] if its.name in lives):
        is_unused = live.processor.row_mask().copy()
        for name in live.features:
            bags = Bags.of_lists(fitted.model.records[name].whole())
            is_unused[bags.rows[~np.isin(bags.owners, leavers)]] = False
        if len(rows := np.flatnonzero(is_unused)):
            free(change, live, live.entries.stage_forgetting(bits_of(raw_ids(live.processor.ids_of(rows), "values"))))


def stage_forget(fitted: FittedALS, ids: Batch, change: Change) -> int:
    """Freeing a user's row also erases their records. The items keep their rows."""
    _require_floats(fitted)
    users = np.unique(fitted.model.items("user").rows_of(ids).ids).astype(np.int64)
    if not len(users):
        return 0
    histories, live, nobody = fitted.bags(HISTORY, users), fitted.model.live["user"], np.empty((0, fitted.dim))
    items, lost = np.unique(histories.rows.astype(np.int64), return_counts=True)
    counts = np.maximum(fitted.counts(items) - lost, 0).astype(np.float32)
    left = {"user": users[histories.lengths > 0], "item": items[counts == 0]}  # the rows that no longer have pairs
    sums = {
        side: fitted.sums(side).replacing(fitted.vectors(side, left[side]), nobody, fitted.threads) for side in SIDES
    }
    _write(change, POPULARITY, items, counts[:, None])
    change.write_records(SUMS, np.arange(2), Sums.as_lists(sums))
    change.actions.append(partial(setattr, fitted, "by_item", None))
    _free_unused_values(fitted, users, change)
    return free(change, live, live.entries.stage_forgetting(ids.ids.astype(np.int64)))

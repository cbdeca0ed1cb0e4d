"""`ALS.fit`: from a log and side features to an engine."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from .._checks import coerce
from .._checks.brevity import shown
from .._checks.coerce import Array
from .._checks.errors import blaming
from .._native.drivers import factorizing
from .._peers import ALONE
from ..batch import Batch
from ..engine import Engine
from ..engine.engine import model_of
from ..engine.feature import Feature, changed
from ..processors.known_ids import RawIds, bits_of, count_of, first_repeat, item_of
from ..tables.random_rows import random_rows
from ..tables.records import Records
from ..tables.table import Table
from ..training import SGD, Trainer
from . import tuning
from .als_state import HISTORY, POPULARITY, SUMS, Sums, feature_bags
from .bags import Bags
from .base import adopted, require_memory
from .columns import Chains, Columns, columns_of, features_for, holds_booleans, indexable, keys_in, refuse_unused
from .ids import distinct_ids, ids_in, joined_ids, remap_of
from .least_squares import SIDES, Factors, Pairs, Settings, SideFeatures
from .logs import Log, Names

FIRST_LENGTH = 0.003  # of a user's random row. From a short one, the strongest directions grow first
BYTES_FOR_A_PAIR, COPIES_OF_THE_TABLES = 72, 3


class Catalogue(NamedTuple):
    """A frame with a row for each user, or for each item."""

    ids: RawIds
    columns: Columns  # all but that of the ids


def read_catalogue(frame: Any, side: str, key: str, names: list[str] | None = None) -> Catalogue:
    columns = columns_of(frame, f"{side}s", None if names is None else [key, *names])
    with blaming(f"{side}s"):
        ids = ids_in(columns_of(columns, "its ids", [key])[key], f"column {shown(key)}")
        if (row := first_repeat(bits := bits_of(ids))) is not None:
            first = coerce.first_true(bits == bits[row])
            raise ValueError(
                f"column {shown(key)} has {shown(item_of(ids, row))} in row {first} and again in row {row}"
            )
    return Catalogue(ids, {name: column for name, column in columns.items() if name != key})


class _Side:
    """The users or the items: their ids, and their features."""

    def __init__(self, side: str, key: str, logged: RawIds, catalogue: Catalogue | None) -> None:
        self.side, self.key, self.catalogue = side, key, catalogue
        listed = [] if catalogue is None else [catalogue.ids]
        self.ids, rows = distinct_ids(joined_ids([logged, *listed], f"column {shown(key)}") if listed else logged)
        self.count, (self.logged_rows, self._listed_rows) = count_of(self.ids), np.split(rows, [count_of(logged)])
        if listed and count_of(listed[0]) and self.count == count_of(listed[0]) + len(np.unique(self.logged_rows)):
            examples = shown(item_of(logged, 0)), shown(item_of(listed[0], 0))
            raise ValueError(f"{side}s has no id of the log, which has {examples[0]} where {side}s has {examples[1]}")
        self.features: list[Feature] = []
        self.bags: list[Bags] = []  # for each feature, each row's bag

    def read_features(self, chains: Chains | None) -> None:
        if self.catalogue is None:
            return
        columns = self.catalogue.columns
        with blaming(f"{self.side}s"):
            if features := features_for(columns, list(columns), chains, ALONE, f"{self.side}.", 1, std=0):
                trainer = Trainer(Engine(features), SGD(0), init=0)  # so that vocabularies admit, and plugins observe
                prepared, self.features = trainer.prepare(columns), list(trainer.engine.features)
                self.bags = [self._in_order_of_rows(prepared[feature.name]) for feature in features]

    def _in_order_of_rows(self, batch: Batch) -> Bags:
        bags = feature_bags(batch)
        order, offsets = factorizing.grouped(self._listed_rows[bags.owners], self.count)
        return Bags(offsets, bags.rows[order], bags.weights[order])

    def _table_starts(self) -> Array:
        return np.cumsum([0, *(feature.table.rows for feature in self.features)])

    def all_features(self, dim: int) -> SideFeatures:
        """With the features' tables end to end."""
        starts = self._table_starts()
        parts = [(bags.owners, bags.rows + start, bags.weights) for bags, start in zip(self.bags, starts, strict=False)]
        owners, rows, weights = map(np.concatenate, zip(*parts, strict=True))
        return SideFeatures(Bags.of_pairs(owners, rows, weights, self.count), starts[-1], dim)

    def fitted_features(self, factors: Factors, pairs: Pairs) -> list[Feature]:
        table = Table(f"{self.side}s", factors.vectors(self.side, pairs)).astype("float32")
        own = Feature(self.side, table, key=self.key, processors=[remap_of(self.ids)])
        if not self.features:
            return [own]
        tables = np.split(factors.features[self.side].table[:, : factors.dim], self._table_starts()[1:-1])
        fitted = zip(self.features, tables, strict=True)
        return [own, *(changed(its, table=Table(its.name, rows).astype("float32")) for its, rows in fitted)]


def _new_factors(sides: Mapping[str, _Side], by_user: Bags, dim: int, seed: int, threads: int | None) -> Factors:
    users = factorizing.padded(
        random_rows(seed, "users", bits_of(sides["user"].ids), dim, FIRST_LENGTH / dim**0.5, threads=threads)
    )
    users[by_user.lengths == 0] = 0
    rows = {"user": users, "item": factorizing.padded(np.broadcast_to(np.float32(0), (sides["item"].count, dim)))}
    return Factors(rows, {side: its.all_features(dim) for side, its in sides.items() if its.features}, dim, threads)


def _trained(
    sides: Mapping[str, _Side],
    pairs: Pairs,
    wanted: Mapping[str, Any],
    threads: int | None,
    advance: Callable[[int], object],
) -> tuple[Factors, Settings, dict[str, float]]:
    """The rows, the settings, and the figures by which those were chosen."""
    by_user, item_count = pairs.bags["user"], sides["item"].count
    dim, seed, epochs = wanted["dim"], wanted["seed"], wanted["epochs"]
    featured = tuple(sorted(side for side, its in sides.items() if its.features))
    if lacking := set(wanted["pull"] or ()) - set(featured):
        raise ValueError(f"pull names {shown(min(lacking))}, but there are no features in {min(lacking)}s")
    settings, figures = tuning.starting_settings(by_user, item_count, featured, wanted), {}
    unsettled = [name for name in tuning.ORDER if wanted[name] is None and (name != "pull" or featured)]
    validation = tuning.Validation(by_user, item_count, seed) if unsettled or epochs is None else None
    factors = None
    if validation is not None and validation.is_large_enough:
        first = _new_factors(sides, validation.rest, dim, seed, threads)
        tuner = tuning.Tuner(validation, first, settings, item_count, advance)
        for name in unsettled:
            tuner.choose(name)
        if not unsettled:
            tuner.go_on_while_it_gains()
        settings, figures = tuner.settings, tuner.figures()
        if epochs is None:
            factors, epochs = tuner.factors, tuning.LAST_EPOCHS
        del first, tuner
    factors = factors or _new_factors(sides, by_user, dim, seed, threads)
    for _ in range(epochs or tuning.EPOCHS_WITHOUT_VALIDATION):
        factors.epoch(pairs, settings)
        advance(1)
    factors.refit_features(featured, pairs)
    return factors, settings, figures


def fit(
    log: Log,
    names: Names,
    frames: Mapping[str, Any],
    chains: Chains | None,
    wanted: Mapping[str, Any],
    threads: int | None,
    advance: Callable[[int], object],
) -> tuple[Engine, Bags]:
    """The engine, and each item's users. `frames` has the catalogue of each side, or None."""
    if not len(log.weights):
        raise ValueError("the log has no interaction with a weight above zero")
    frames = {side: indexable(frame, f"{side}s")[0] for side, frame in frames.items() if frame is not None}
    sides, dim = {}, wanted["dim"]
    for side, key, ids in zip(SIDES, (names.user, names.item), (log.users, log.items), strict=True):
        sides[side] = _Side(side, key, ids, read_catalogue(frames[side], side, key) if side in frames else None)
    refuse_unused(
        chains if keys_in(chains) else None, [its.catalogue.columns for its in sides.values() if its.catalogue]
    )
    for its in sides.values():
        its.read_features(chains)
    rows = sum(its.count + sum(feature.table.rows for feature in its.features) for its in sides.values())
    tables_bytes = 4 * (dim + 15) * (COPIES_OF_THE_TABLES * rows + 32 * dim)
    require_memory(BYTES_FOR_A_PAIR * len(log.weights) + tables_bytes, "lower dim, or train on a part of the log")

    users, items = sides["user"], sides["item"]
    pairs = Pairs(Bags.of_pairs(users.logged_rows, items.logged_rows, log.weights, users.count), items.count)
    factors, settings, figures = _trained(sides, pairs, wanted, threads, advance)

    sums = {side: Sums.of(factors.rows[side], pairs.is_warm[side], dim, threads) for side in SIDES}
    (user, *of_users), (item, *of_items) = (sides[side].fitted_features(factors, pairs) for side in SIDES)
    counts = Table(POPULARITY, pairs.bags["item"].lengths.astype(np.float32)[:, None])
    engine = Engine([user, item, changed(item, name=POPULARITY, table=counts), *of_users, *of_items], threads=threads)
    records = {HISTORY: Records(pairs.bags["user"].as_lists(), "users"), SUMS: Records(Sums.as_lists(sums))}
    for its in sides.values():
        records |= {
            f.name: Records(bags.as_lists(), f"{its.side}s") for f, bags in zip(its.features, its.bags, strict=True)
        }
    model_of(engine).records = records
    description = {
        "kind": "als",
        "settings": {"dim": dim, **settings._asdict(), "epochs": factors.epochs, "seed": wanted["seed"]},
        "validation": figures,
        "columns": names,
        "booleans": [
            f"{side}.{key}"
            for side in frames
            for its in sides[side].features
            for key in its.keys
            if holds_booleans(frames[side][key])
        ],
        "scale": pairs.scale(settings),
    }
    return adopted(engine, description), pairs.bags["item"]

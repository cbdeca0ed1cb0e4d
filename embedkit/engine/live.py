"""Finds the id maps that give a model's rows to raw ids, and checks prepared batches against their changes."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from .._checks.brevity import shown
from .._checks.errors import blaming
from ..plugins.members import member
from ..processors.admissions import Admissions
from ..processors.entries import Entries
from ..processors.id_mapping import IdMapping, entries_of
from ..processors.vocabulary import Vocabulary
from .feature import Feature
from .preparation import PreparedBatch, Recipe


class Live:
    """A `Remap` or a `Vocabulary`, with the features and tables that get their rows from it."""

    def __init__(self, processor: IdMapping, features: tuple[str, ...], tables: tuple[str, ...]) -> None:
        self.processor, self.features, self.tables = processor, features, tables
        self.name = f"vocabularies.{features[0]}"  # in a tracker and in a checkpoint
        self.is_vocabulary = isinstance(processor, Vocabulary)
        self.grows = isinstance(processor, Vocabulary) and processor.capacity is None

    @property
    def entries(self) -> Entries:
        return entries_of(self.processor)

    @property
    def admissions(self) -> Admissions:
        """The entries of a `Vocabulary`."""
        return entries_of(self.processor)  # type: ignore[return-value]


def map_place(feature: Feature) -> int | None:
    """The place of the feature's `Vocabulary`, or else of a `Remap` whose rows no later processor says it changes."""
    places = [place for place, processor in enumerate(feature.processors) if isinstance(processor, Vocabulary)]
    if len(places) > 1:
        raise ValueError(f"feature {shown(feature.name)} has more than one Vocabulary")
    for place, processor in reversed(list(enumerate(feature.processors))):
        if not places and member(processor, "table_rows") is not None:
            return place if isinstance(processor, IdMapping) else None
    return places[0] if places else None


def find_live(features: Sequence[Feature]) -> dict[str, Live]:
    """The `Live` of each feature that has one, by the feature's name."""
    groups: dict[int, tuple[IdMapping, list[Feature]]] = {}
    for feature in features:
        if (place := map_place(feature)) is not None and isinstance(mapping := feature.processors[place], IdMapping):
            if isinstance(mapping, Vocabulary) and mapping.table_rows > feature.table.rows:
                raise ValueError(
                    f"feature {shown(feature.name)}: its Vocabulary needs {mapping.table_rows} rows, but table "
                    f"{shown(feature.table.name)} has {feature.table.rows}; size the table with table_rows"
                )
            groups.setdefault(id(mapping), (mapping, []))[1].append(feature)
    found = [
        Live(mapping, tuple(f.name for f in its), tuple(dict.fromkeys(f.table.name for f in its)))
        for mapping, its in groups.values()
    ]
    return {name: live for live in found for name in live.features}


def each_once(found: Iterable[Live]) -> list[Live]:
    """The id maps without repeats, since several features may stand behind one."""
    return list({live.name: live for live in found}.values())


def stamps_of(live: Mapping[str, Live]) -> dict[str, object]:
    return {name: entries_of(its.processor).stamp() for name, its in live.items()}


def require_fresh(live: Mapping[str, Live], recipe: Recipe, prepared: PreparedBatch) -> None:
    """Refuse a batch with a row that has been freed since it was prepared, and may now be another id's."""
    stamps, of_samples = prepared.preparation.stamps, prepared.preparation.stamp_of_sample
    if not stamps or prepared.preparation.moment == recipe.moment():
        return
    for index, by_feature in enumerate(stamps):
        for name, stamp in by_feature.items():
            if stamp == (entries := live[name].entries).stamp():
                continue
            bags = prepared.plain[name]
            rows = (bags if of_samples is None else bags.take(np.flatnonzero(of_samples == index))).ids
            with blaming(f"feature {shown(name)}"):
                if (row := entries.freed_since(stamp, rows.astype(np.int64, copy=False))) is not None:
                    raise ValueError(f"row {row} has been freed since this batch was prepared; prepare it again")

"""Finds a model's vocabularies that can change, and checks prepared batches against them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._checks.brevity import shown
from .._checks.errors import blaming
from ..processors.entries import Entries
from .feature import Feature
from .preparation import PreparedBatch


class Live(NamedTuple):
    """A `Vocabulary`'s entries, with the features and tables that use them."""

    entries: Entries
    features: tuple[str, ...]
    tables: tuple[str, ...]

    @property
    def name(self) -> str:
        """The vocabulary's name in a tracker and in a checkpoint."""
        return f"vocabularies.{self.features[0]}"


def entries_of(processor: object) -> Entries | None:
    return getattr(processor, "__entries__", None)


def vocabulary_place(feature: Feature) -> int | None:
    places = [place for place, processor in enumerate(feature.processors) if entries_of(processor) is not None]
    if len(places) > 1:
        raise ValueError(f"feature {shown(feature.name)} has more than one Vocabulary")
    return places[0] if places else None


def find_live(features: Sequence[Feature]) -> dict[str, Live]:
    """The `Live` of each feature that has a `Vocabulary`, by the feature's name."""
    groups: dict[int, tuple[Any, list[Feature]]] = {}
    for feature in features:
        if (place := vocabulary_place(feature)) is not None:
            vocabulary: Any = feature.processors[place]
            if vocabulary.table_rows > feature.table.rows:
                raise ValueError(
                    f"feature {shown(feature.name)}: its Vocabulary needs {vocabulary.table_rows} rows, but table "
                    f"{shown(feature.table.name)} has {feature.table.rows}; size the table with table_rows"
                )
            groups.setdefault(id(entries_of(vocabulary)), (entries_of(vocabulary), []))[1].append(feature)
    found = [
        Live(entries, tuple(f.name for f in its), tuple(dict.fromkeys(f.table.name for f in its)))
        for entries, its in groups.values()
    ]
    return {name: live for live in found for name in live.features}


def each_once(found: Iterable[Live]) -> list[Live]:
    """The vocabularies without repeats, since several features may stand behind one."""
    return list({live.name: live for live in found}.values())


def stamps_of(live: Mapping[str, Live]) -> dict[str, object]:
    return {name: its.entries.stamp() for name, its in live.items()}


def require_fresh(live: Mapping[str, Live], prepared: PreparedBatch) -> None:
    """Refuse a batch with a row that has been freed since it was prepared, and may now be another id's."""
    stamps, of_samples = prepared.preparation.stamps, prepared.preparation.stamp_of_sample
    for index, by_feature in enumerate(stamps):
        for name, stamp in by_feature.items():
            if stamp == (entries := live[name].entries).stamp():
                continue
            bags = prepared.plain[name]
            rows = (bags if of_samples is None else bags.take(np.flatnonzero(of_samples == index))).ids
            with blaming(f"feature {shown(name)}"):
                if (row := entries.freed_since(stamp, rows.astype(np.int64, copy=False))) is not None:
                    raise ValueError(f"row {row} has been freed since this batch was prepared; prepare it again")

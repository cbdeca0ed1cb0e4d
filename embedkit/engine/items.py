"""The items of one feature: its table's rows, and the raw ids that they stand for."""

from typing import Any

import numpy as np

from .._checks.brevity import shown, shown_type
from .._checks.coerce import Array
from .._checks.errors import blaming
from ..batch import Batch
from ..batch.jagged import kind_codes
from ..batch.kinds import Kind, reject_kind
from ..plugins import members
from ..plugins.members import member
from ..plugins.protocols import label
from ..processors.id_mapping import IdMapping, entries_of, known_rows
from ..tables.table import hints_of
from .chains import place_of, run_checked
from .feature import Feature


class Candidates:
    """The rows that a search may return. The same object serves for as long as every id keeps its row."""

    def __init__(self, state: object, mask: Array | None, rows: int) -> None:
        self.state, self.mask, self.rows = state, mask, rows  # `mask` is None if all may be returned


class Items:
    def __init__(self, feature: Feature) -> None:
        self.feature = feature
        self._latest: Candidates | None = None
        self._vocabularies: list[Any] = []  # the processors that turn ids into others, in order
        if isinstance(feature.key, tuple):
            raise ValueError(
                f"it reads several keys; search table {shown(feature.table.name)} through a feature that reads one"
            )
        for processor in feature.processors:
            if member(processor, "ids_of"):
                self._vocabularies.append(processor)
            elif not (member(processor, "keeps_ids") or members.parameters_of(processor)):
                raise ValueError(
                    f"its ids cannot be recovered from its rows, because {label(processor)} has no ids_of; "
                    "use a Remap, or search the rows with ek.top_k"
                )
        self._places_backwards = [(its, f"{place_of(its, [feature.name])}: ids_of") for its in self._vocabularies[::-1]]

    def ids_of(self, rows: Array) -> Array:
        for vocabulary, place in self._places_backwards:
            with blaming(place):
                try:
                    ids = vocabulary.ids_of(rows)
                except IndexError as error:
                    raise ValueError(f"{error}; a processor with rows that have no id needs a row_mask") from None
                is_text = isinstance(ids, list) and ids and isinstance(ids[0], str | bytes)
                ids = np.array(ids, object) if is_text else np.asarray(ids)
                if ids.shape != rows.shape:
                    raise ValueError(f"it returned the shape {ids.shape} for rows of shape {rows.shape}")
                if ids.size and ids.dtype.kind not in "iuOSUT":
                    raise TypeError(f"it must return integers or text, not {shown_type(ids.dtype)}")
            rows = ids
        return rows if rows.dtype.kind in "iu" else rows.astype(object, copy=False)

    def rows_of(self, bags: Batch) -> Batch:
        """The rows of these raw ids, without those that have none."""
        for vocabulary in self._vocabularies:
            if isinstance(vocabulary, IdMapping):  # the same as below, in one compiled pass
                bags = known_rows(vocabulary, bags)
                continue
            if members.is_vocabulary(vocabulary):
                bags = bags.keep(members.known_ids(vocabulary, bags))
            bags = run_checked(vocabulary, bags)
        if not len(rows := bags.ids):
            return bags
        if (kinds := kind_codes(bags)) is not None and kinds[0] >= Kind.TEXT:
            reject_kind(bags.keys[0], kinds[0], f"table {shown(self.feature.table.name)}")
        inside = rows.astype(np.uint64) < self.feature.table.rows
        return bags if inside.all() else bags.keep(inside)

    def _rows_with_ids(self) -> Array | None:
        """A mask of the rows that stand for raw ids, or None if the feature is given rows directly."""
        mask = None
        for vocabulary in self._vocabularies:
            with blaming(f"{place_of(vocabulary, [self.feature.name])}: row_mask"):
                own = members.row_mask(vocabulary, self.feature.table.rows)
            if mask is not None:  # its ids are the rows of the vocabulary before it
                rows = np.flatnonzero(own)
                own = own.copy()
                own[rows] = np.isin(vocabulary.ids_of(rows), np.flatnonzero(mask))
            mask = own
        return mask

    def _mask(self) -> Array | None:
        """Which rows may be returned, or None for all."""
        feature, mask = self.feature, self._rows_with_ids()
        imported_padding = list(hints_of(feature.table).fixed_rows)
        has_padding = imported_padding or feature.padding_id is not None
        if not has_padding and (mask is None or (len(mask) == feature.table.rows)):
            return None if mask is None or mask.all() else mask
        candidates = np.full(feature.table.rows, mask is None)
        if mask is not None:
            candidates[: len(mask)] = mask[: len(candidates)]
        candidates[imported_padding] = False
        if feature.padding_id is not None:
            padding = Batch.from_lists({"padding_id": [feature.padding_id]})
            if not self._vocabularies or padding.kinds["padding_id"] in (
                members.kinds_taken(feature.processors) or ["id", "text"]
            ):
                candidates[self.rows_of(padding).ids] = False
        return candidates

    def _state(self) -> object:
        """A value that stays equal while the ids keep their rows. A plugin may change at any time, unnoticed."""
        stores = [entries_of(its).store for its in self._vocabularies if isinstance(its, IdMapping)]
        if len(stores) < len(self._vocabularies):
            return object()
        return self.feature.table.rows, [(store, store.edits) for store in stores]

    def candidates(self) -> Candidates:
        state, latest = self._state(), self._latest
        if latest is None or latest.state != state:
            rows = self.feature.table.rows
            self._latest = latest = Candidates(state, self._mask(), rows)
        return latest

    def no_id(self, dtype: np.dtype[Any]) -> Any:
        """A value that is no id of the model, to lie under the mask, where `np.asarray` and `np.vstack` expose it."""
        if dtype.kind not in "iu":
            return None
        value = -1 if dtype.kind == "i" else int(np.iinfo(dtype).max)
        if self._vocabularies and members.is_vocabulary(first := self._vocabularies[0]):
            while members.known_ids(first, Batch(["id"], np.array([[value]], dtype), None)).all():
                value -= 1
        return value

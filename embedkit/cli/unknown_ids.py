"""Tells ids that are new to a model from ids that the input only spells in another way."""

import re
import shlex
import unicodedata
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from .._checks.brevity import shown
from .._checks.errors import RowError
from ..batch import Batch
from ..batch.arrow import pyarrow
from ..engine.feature import Feature
from ..plugins import members
from ..readers.cells import list_advice

_SEPARATORS = r"[|;\t]|,(?! )"
_WORD_BREAKS = (", ", " ")  # these may separate items too, but titles also have them
_PLAIN = re.compile(r"[\w-]*", re.ASCII)


class _Reading(NamedTuple):
    """What an unknown text may stand for."""

    text: str
    ids: list[str]
    needs_all: bool  # whether every one of `ids` must be known, or only one
    difference: str | None  # from `text`, or None for a list


def first_vocabulary(feature: Feature) -> Any:
    """The vocabulary that gets the feature's raw ids unchanged, if there is one."""
    for processor in feature.processors:
        if members.member(processor, "known_mask"):
            return processor
        if not members.member(processor, "keeps_ids"):
            break
    return None


def _readings(text: str, word_breaks: list[str], is_filter: bool) -> Iterator[_Reading]:
    spellings = {
        "without the spaces around it": text.strip(),
        "without unusual spaces": re.sub("[\u200b\ufeff]", "", " ".join(text.split())),
        **{f"in Unicode form {form}": unicodedata.normalize(form, text.strip()) for form in ("NFC", "NFD", "NFKC")},
        "as an integer": re.sub(r"^(-?[0-9]+)\.0+$", r"\1", text.strip()),
    }
    yield from (_Reading(text, [other], True, words) for words, other in spellings.items() if other != text)
    inside = text[1:-1] if text[0] + text[-1] in ("[]", "{}") else text
    for pattern in _SEPARATORS, *word_breaks:
        if (items := [item.strip() for item in re.split(pattern, inside)]) != [text.strip()]:
            yield _Reading(text, items, pattern in word_breaks and not is_filter, None)


def _distinct(values: Any) -> Any:
    """The distinct values of a column of values or of lists."""
    pa = pyarrow()
    if isinstance(values.type, pa.BaseExtensionType):
        values = pa.chunked_array([chunk.storage for chunk in values.chunks], values.type.storage_type)
    if hasattr(values.type, "value_field"):
        values = pyarrow(".compute").list_flatten(values)
    if pa.types.is_dictionary(values.type):
        values = values.cast(values.type.value_type)
    return (values.cast(pa.large_string()) if str(values.type) == "string_view" else values).unique().drop_null()


class IdCheck:
    """Compares one column, batch by batch, with the first vocabulary of `feature`.

    In a filter, such as the items to exclude, one known item is enough to show that a text is a list.
    """

    def __init__(self, column: str, feature: Feature, checks_spelling: bool, is_filter: bool) -> None:
        self.column, self._feature, self._vocabulary = column, feature, first_vocabulary(feature)
        self._checks_spelling, self._is_filter = checks_spelling, is_filter
        self._has_known, self._first_unknown = False, None
        self._escape = f"pass --allow-unknown {shlex.quote(column[:60])}"

    def _known(self, values: Any) -> Any:
        return members.known_ids(self._vocabulary, Batch.from_lists({self.column: values}))

    def see(self, column: Any) -> None:
        """Raise a `RowError` for text that is unknown as it stands, but known in another spelling or as a list."""
        if self._has_known and "string" not in str(column.type):
            return
        pa = pyarrow()
        try:
            values = _distinct(column)
            if (padding := self._feature.padding_id) is not None:
                values = values.filter(pa.array([id != padding for id in values.to_pylist()], "bool"))
            is_known = self._known(values)
        except (TypeError, ValueError, pa.ArrowException):
            return  # the lookup refuses such a column, and says why
        unknown = values.filter(pa.array(~is_known)).to_pylist()
        self._has_known |= is_known.any()
        if unknown and self._first_unknown is None:
            self._first_unknown = unknown[0]
        odd = [text for text in unknown if isinstance(text, str) and not _PLAIN.fullmatch(text)]
        if not (odd and self._checks_spelling):
            return
        known = "\n".join(values.filter(pa.array(is_known)).to_pylist())
        word_breaks = [mark for mark in _WORD_BREAKS if mark not in known]
        readings = [reading for text in odd for reading in _readings(text, word_breaks, self._is_filter)]
        found = iter(self._known([id for reading in readings for id in reading.ids]).tolist() if readings else ())
        for reading in readings:
            if (all if reading.needs_all else any)([next(found) for _ in reading.ids]):
                raise self._refusal(reading, column.to_pylist())

    def _refusal(self, reading: _Reading, cells: list[Any]) -> RowError:
        text = reading.text
        row = next(row for row, cell in enumerate(cells) if text in (cell if isinstance(cell, list) else [cell]))
        fault = f"looks like a list with known ids; {list_advice(self.column, text)}"
        if reading.difference:
            fault = f"is known only {reading.difference}, {reading.ids[0]!a:.80}; correct the input"
        return RowError(row, f"{text!a:.80} {fault}, or to take it as one unknown id, {self._escape}")

    def refuse_if_none_known(self) -> None:
        """Call this after the last batch. An empty vocabulary passes, since no spelling would match it."""
        if self._has_known or self._first_unknown is None:
            return
        if not len(rows := np.flatnonzero(members.row_mask(self._vocabulary, self._feature.table.rows))[:1]):
            return
        ids_of = members.member(self._vocabulary, "ids_of")
        example = f", and the model has {shown(np.asarray(ids_of(rows), object)[0])}" if ids_of else ""
        raise ValueError(
            f"feature {shown(self._feature.name)} knows no id of column {shown(self.column)}: the input has "
            f"{shown(self._first_unknown)}{example}; if they really are all new, {self._escape}"
        )

"""Turns cells of text, from a CSV file or a partition's name, into the values that a model takes."""

import json
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from .._checks import require
from .._checks.errors import RowError
from ..batch.arrow import pyarrow, whole_decimals
from ..engine.feature import Feature
from ..processors.builtin import kind_taken_by

KINDS = ("id", "text", "number")
# pandas writes 7.0 in a column with gaps. With more digits than a float holds, that id has been rounded.
_ID = r"^[+-]?(0*\d{1,20}|\d{1,15}\.0)$"
_NUMBER = r"(?i)^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|nan|inf|infinity)$"
_LIST_OF_TEXT = r"""^\[\s*(["'].*["']\s*)?\]$"""


def _kinds_of_keys(features: Sequence[Feature]) -> dict[str, str]:
    """The kind of value in each key, where the model settles it."""
    taken, crossed = defaultdict[str, set[str | None]](set), set[str]()
    for feature in features:
        for key in feature.keys:
            taken[key].add(kind_taken_by(feature.processors))
        crossed.update(feature.keys if len(feature.keys) > 1 else ())
    kinds = {}
    for key, found in taken.items():
        # What takes numbers takes ids too, while a cross takes ids and no other numbers.
        if "id" in found or ("number" in found and key in crossed):
            kinds[key] = "id"
        elif known := found & {"text", "number"}:
            kinds[key] = "text" if "text" in known else "number"
    return kinds


def _first(mask: Any) -> int | None:
    place = pyarrow(".compute").index(mask, True).as_py()
    return None if place < 0 else int(place)


def _null_if_empty(texts: Any) -> Any:
    """Not by `if_else`, which in pyarrow 15 misreads a slice of strings."""
    is_empty = np.asarray(pyarrow(".compute").equal(texts, "").fill_null(False))
    return texts.take(pyarrow().array(np.arange(len(texts)), mask=is_empty)) if is_empty.any() else texts


def _as_ids(texts: Any) -> Any:
    pa = pyarrow()
    decimals = texts.cast(pa.decimal128(38, 0))
    try:
        return whole_decimals(decimals)
    except pa.ArrowInvalid:
        ids = [int(value or 0) for value in decimals.to_pylist()]
        place = max(range(len(ids)), key=lambda place: abs(ids[place]))
        fault = "beside negative ids" if 0 < ids[place] < 2**64 else "as an id"
        raise RowError(place, f"{ids[place]} does not fit in 64 bits {fault}") from None


def _json_items(cell: str | None, row: int) -> list[str | None]:
    """The items as text, so that the model decides what they are."""
    try:
        items = json.loads(cell or "[]", parse_int=str, parse_float=str, parse_constant=str)
    except (ValueError, RecursionError):
        items = None
    if not isinstance(items, list) or not all(item is None or isinstance(item, str) for item in items):
        raise RowError(row, f'{cell!r:.60} is not a JSON list, such as [1, 2] or ["a", "b"]; write it with json.dumps')
    return items


class Cells:
    """Converts columns of text. `types` and `lists` are the flags --type and --list, by column."""

    def __init__(
        self, features: Sequence[Feature], weights: Collection[str], types: Mapping[str, str], lists: Mapping[str, str]
    ) -> None:
        for name, kind in types.items():
            require.choice(kind, KINDS, f"--type of {name!r}")
        self._kinds = dict.fromkeys(weights, "number") | _kinds_of_keys(features) | dict(types)
        self._types, self._lists = types, lists
        self.notes: dict[str, str] = {}  # for the report: at most one for each column

    def check(self, text_columns: Collection[str]) -> None:
        """Refuse a column whose kind nothing gives, and a flag that would do nothing."""
        for name in [*self._types, *self._lists]:
            if name not in text_columns:
                raise ValueError(f"--type and --list are for CSV and partition columns that are read, not {name!r}")
        for name in text_columns:
            if name not in self._kinds:
                raise ValueError(
                    f"the model does not say what column {name!r} holds, and 7 is not '7'; "
                    f"pass --type {name}=id, --type {name}=text or --type {name}=number"
                )

    def convert(self, name: str, cells: Any) -> Any:
        """The column's values. A `RowError` has the place of a cell that cannot be read."""
        pa, compute = pyarrow(), pyarrow(".compute")
        is_text, form = self._kinds[name] == "text", self._lists.get(name)
        cells = _null_if_empty(cells if is_text else compute.utf8_trim_whitespace(cells))
        if is_text and form != "json":
            self._refuse_bracketed(name, cells)
        if form is None:
            return self._values(name, cells)
        if form == "json":
            items = [_json_items(cell, row) for row, cell in enumerate(cells.to_pylist())]
            lists = pa.array(items, pa.list_(pa.string()))
            texts = lists.flatten()
        else:
            lists = compute.split_pattern(cells, form)
            texts = _null_if_empty(lists.flatten() if is_text else compute.utf8_trim_whitespace(lists.flatten()))
        try:
            return pa.ListArray.from_arrays(lists.offsets, self._values(name, texts))
        except RowError as error:
            raise RowError(int(np.searchsorted(lists.offsets, error.row, side="right")) - 1, error.cause) from None

    def _refuse_bracketed(self, name: str, cells: Any) -> None:
        """A list that was written out as text would otherwise be hashed whole, and give a wrong row in silence."""
        if name in self._types:
            return
        if (row := _first(pyarrow(".compute").match_substring_regex(cells, _LIST_OF_TEXT))) is not None:
            advice = f"pass --list {name}=json, or --type {name}=text to take it as it is"
            raise RowError(row, f"{cells[row].as_py()!r:.60} looks like a list; {advice}")

    def _note_padding(self, name: str, texts: Any) -> None:
        """Real ids may end in a space, so it stays. But more often it is a slip that makes an id unknown."""
        compute = pyarrow(".compute")
        if name in self.notes or name in self._types:
            return
        if (place := _first(compute.not_equal(texts, compute.utf8_trim_whitespace(texts)))) is not None:
            self.notes[name] = (
                f"column {name!r} has text with spaces around it, such as {texts[place].as_py()!r:.60}, "
                "which was looked up with them"
            )

    def _values(self, name: str, texts: Any) -> Any:
        kind, compute = self._kinds[name], pyarrow(".compute")
        if kind == "text":
            self._note_padding(name, texts)
            return texts
        if kind == "id" and _first(compute.invert(compute.ascii_is_decimal(texts))) is None:
            with suppress(pyarrow().ArrowInvalid):  # the usual ids need no detour through decimals, which is slow
                return texts.cast(pyarrow().int64())
        matches = compute.match_substring_regex(texts, _ID if kind == "id" else _NUMBER)
        if (place := _first(compute.invert(matches))) is not None:
            wanted = "an integer id in plain digits" if kind == "id" else "a plain number, such as 1234.5"
            advice = "" if name in self._lists else f"; for lists, pass --list {name}=SEPARATOR or --list {name}=json"
            raise RowError(place, f"{texts[place].as_py()!r:.60} is not {wanted}{advice}")
        return _as_ids(texts) if kind == "id" else texts.cast(pyarrow().float64())

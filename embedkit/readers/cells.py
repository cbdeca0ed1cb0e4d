"""Turns columns of text, from a CSV file or a partition's name, into the values that a model takes."""

import re
import shlex
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from .._checks import require
from .._checks.brevity import shown
from .._checks.errors import RowError
from ..batch.arrow import pyarrow, whole_decimals
from ..plugins.members import KINDS
from . import lists, scalars
from .options import Options

MOST_NOTES = 8
_LONGEST_IN_NOTE = 60  # characters of a name or value; several notes share one screen
# Spellings that pyarrow converts as `scalars` would. pandas writes 7.0 in a column of ids that has gaps.
_DIGITS = r"^[+-]?0*[0-9]{1,20}$"
_PLAIN_ID = rf"{_DIGITS}|^[+-]?[0-9]{{1,{scalars.FLOAT_DIGITS}}}\.0$"
_PLAIN_NUMBER = f"^{scalars.NUMBER}$"
_PLAIN_WITH_COMMA = r"^[+-]?[0-9]+(,[0-9]+)?$"
_TWO_NUMBERS = re.compile(r"[+-]?[0-9.]+[^\w.]+[0-9]")
_LOOK_ALIKES = "[\u00a0\u200b\ufeff\u0300-\u036f]"  # spaces that do not show as such, and accents on their own


def _first(mask: Any) -> int | None:
    place = pyarrow(".compute").index(mask, True).as_py()
    return None if place < 0 else int(place)


def _example(texts: Any, mask: Any) -> str | None:
    place = _first(mask)
    return None if place is None else str(texts[place].as_py())


def _matching(texts: Any, pattern: str) -> Any:
    return pyarrow(".compute").match_substring_regex(texts, pattern)


def _among(texts: Any, words: Collection[str]) -> Any:
    return pyarrow(".compute").is_in(texts, pyarrow().array(words, pyarrow().string()))


def _with_nulls(texts: Any, words: Collection[str]) -> Any:
    """`texts` with each of `words` made null. It avoids `if_else`, which in pyarrow 15 misreads a slice of strings."""
    is_null = np.asarray(_among(texts, words))
    return texts.take(pyarrow().array(np.arange(len(texts)), mask=is_null)) if is_null.any() else texts


def _respelled(texts: Any, plain: str, respell: Callable[[str], str | None]) -> Any:
    """`texts`, with `respell` applied once to each distinct text that does not match `plain`."""
    pa = pyarrow()
    odd = np.flatnonzero(~np.asarray(_matching(texts, plain).fill_null(True)))
    if not len(odd):
        return texts
    distinct, spellings = texts.take(odd).dictionary_encode(), []
    codes = np.asarray(distinct.indices)
    for code, text in enumerate(distinct.dictionary.to_pylist()):
        try:
            spellings.append(respell(text))
        except ValueError as error:
            raise RowError(int(odd[np.argmax(codes == code)]), str(error)) from None
    places = np.arange(len(texts))
    places[odd] = len(texts) + codes
    return pa.concat_arrays([texts, pa.array(spellings, pa.string())]).take(places)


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


def _assignment(flag: str, name: str, value: str) -> str:
    return f"{flag} {shlex.quote(f'{name:.60}={value}')}"


class Cells:
    """Converts columns of text.

    `kinds` says what the model takes from each column. `types` and `forms` are the flags --type and --list, by column.
    """

    def __init__(
        self, kinds: Mapping[str, str], types: Mapping[str, str], forms: Mapping[str, str], options: Options
    ) -> None:
        for name, kind in types.items():
            require.choice(kind, KINDS, f"--type of {shown(name)}")
        self._kinds, self._types, self._forms, self._options = {**kinds, **types}, types, forms, options
        self._notes: dict[tuple[str, str], str] = {}  # by column and topic

    @property
    def notes(self) -> list[str]:
        """What was read as written, but may have been meant otherwise."""
        notes = list(self._notes.values())
        return (
            notes if len(notes) <= MOST_NOTES else [*notes[:MOST_NOTES], f"{len(notes) - MOST_NOTES} more like these"]
        )

    def check(self, text_columns: Collection[str]) -> None:
        """Refuse a column whose kind nothing gives, and a flag that would do nothing."""
        for name in [*self._types, *self._forms]:
            if name not in text_columns:
                raise ValueError(
                    f"--type and --list are for CSV and partition columns that are read, not {shown(name)}"
                )
        for name in text_columns:
            if name not in self._kinds:
                raise ValueError(
                    f"the model does not say what column {shown(name)} holds, and 7 is not '7'; "
                    f"pass --type {name}=id, --type {name}=text or --type {name}=number"
                )

    def _nulls(self, name: str) -> list[str]:
        """The texts that stand for no value in a column: --null TEXT is for all, and --null COLUMN=TEXT for one."""
        nulls = [""]
        for given in self._options.null:
            column, equals, text = given.partition("=")
            if not (equals and column in self._kinds):
                nulls.append(given)
            elif column == name:
                nulls.append(text)
        return nulls

    def convert(self, name: str, cells: Any, separator: str | None) -> Any:
        """The values of a column, from a file with this separator. A `RowError` has the place of a bad cell."""
        pa, compute = pyarrow(), pyarrow(".compute")
        form, nulls = self._forms.get(name), self._nulls(name)
        has_brackets = form is not None and not lists.is_separator(form)
        is_literal = self._kinds[name] == "text" and not has_brackets
        if is_literal:
            cells = _with_nulls(cells, nulls)
            self._check_text(name, cells)
        else:
            cells = _with_nulls(compute.utf8_trim_whitespace(cells), [*nulls, *scalars.NULL_WORDS])
        if form is None:
            return self._values(name, cells, separator, self._options.decimal_comma)
        if has_brackets:
            bags = pa.array(self._printed_lists(name, cells, form), pa.list_(pa.string()))
        else:
            bags = compute.split_pattern(cells, form)
        items = bags.flatten() if self._kinds[name] == "text" else compute.utf8_trim_whitespace(bags.flatten())
        try:
            if not has_brackets:
                values = self._values(name, _with_nulls(items, nulls), separator, self._options.decimal_comma)
            elif self._kinds[name] == "text":  # a printed list has its own nulls, so "NULL" and "" in it are text
                values = _with_nulls(items, [text for text in nulls if text])
                self._note_spelling(name, values)
            else:  # numbers in a printed list have decimal points, whatever the file around it has
                values = self._values(name, _with_nulls(items, nulls), None, decimal_comma=False)
        except RowError as error:
            row = int(np.searchsorted(bags.offsets, error.row, side="right")) - 1
            if not has_brackets and lists.form_of(cell := cells[row].as_py()):
                raise RowError(row, f"{shown(cell)} has brackets; {self._list_advice(name, cell)}") from None
            raise RowError(row, error.cause) from None
        return pa.ListArray.from_arrays(bags.offsets, values)

    def _printed_lists(self, name: str, cells: Any, form: str) -> list[lists.Items]:
        bags: list[lists.Items] = []
        for row, cell in enumerate(cells.to_pylist()):
            try:
                bags.append([] if cell in (None, "nan", "NaN") else lists.read_list(cell, form))
            except ValueError as error:
                other = lists.form_of(cell)
                advice = f"; pass {_assignment('--list', name, other)}" if other not in (None, form) else ""
                raise RowError(row, f"{error}{advice}") from None
        return bags

    def _list_advice(self, name: str, cell: str) -> str:
        return f"pass {_assignment('--list', name, lists.form_of(cell) or 'FORM')}"

    def _check_text(self, name: str, cells: Any) -> None:
        """A list that was written out as text would otherwise be hashed whole, and give a wrong row in silence."""
        if name in self._types:
            return
        if (row := _first(_matching(cells, lists.LOOKS_LIKE_A_LIST))) is not None:
            cell = cells[row].as_py()
            advice = f"{self._list_advice(name, cell)}, or {_assignment('--type', name, 'text')} to take it as it is"
            raise RowError(row, f"{shown(cell)} looks like a list; {advice}")
        if cell := _example(cells, _matching(cells, lists.MAY_BE_A_LIST_OF_ONE)):
            advice = f"if it is a list, {self._list_advice(name, cell)}"
            finding = f"text in brackets, such as {shown(cell, _LONGEST_IN_NOTE)}, which was looked up with them"
            self._note(name, "list", f"{finding}; {advice}")

    def _note(self, name: str, topic: str, finding: str) -> None:
        self._notes.setdefault((name, topic), f"column {shown(name, _LONGEST_IN_NOTE)} has {finding}")

    def _note_nulls(self, name: str, texts: Any) -> None:
        """A real id may be "NA", as Namibia's is, so it stays text."""
        for text in texts.filter(_among(texts, scalars.SUSPECT_NULLS)).unique().to_pylist():
            advice = f"if it marks a missing value, pass --null {shlex.quote(text)}"
            self._note(name, f"null {text}", f"{text}, which was looked up as text; {advice}")

    def _note_spelling(self, name: str, texts: Any) -> None:
        """Note likely slips, such as stray spaces. Ids are compared exactly, so a slip can make an id unknown."""
        compute = pyarrow(".compute")
        if name in self._types:
            return
        if text := _example(texts, _matching(texts, f"^{scalars.SHORTENED_ID}$")):
            finding = f"{text:.{_LONGEST_IN_NOTE}}, which was looked up as text"
            self._note(name, "exponent", f"{finding}, but may be a shortened number")
        if text := _example(texts, _matching(texts, _LOOK_ALIKES)):
            finding = f"text with an unusual space or a separate accent, such as {text!a:.{_LONGEST_IN_NOTE}}"
            self._note(name, "look-alikes", f"{finding}, which differs from the usual spelling")
        if text := _example(texts, compute.not_equal(texts, compute.utf8_trim_whitespace(texts))):
            finding = f"text with spaces around it, such as {shown(text, _LONGEST_IN_NOTE)}"
            self._note(name, "spaces", f"{finding}, which was looked up with them")

    def _note_thousands(self, name: str, texts: Any) -> None:
        """Spreadsheets put semicolons between cells in the countries where 1.299 is 1299."""
        if text := _example(texts, _matching(texts, f"^{scalars.THOUSANDS_OR_DECIMALS}$")):
            advice = f"if it means {text.replace('.', '')}, pass --decimal-comma"
            self._note(name, "thousands", f"{text}, which was read with a decimal point; {advice}")

    def _values(self, name: str, texts: Any, separator: str | None, decimal_comma: bool) -> Any:
        pa, compute, kind = pyarrow(), pyarrow(".compute"), self._kinds[name]
        if kind == "text":
            self._note_nulls(name, texts)
            self._note_spelling(name, texts)
            return texts

        def respell(text: str) -> str | None:
            try:
                value = (scalars.read_id if kind == "id" else scalars.read_number)(text, self._options, decimal_comma)
            except scalars.Unreadable as error:
                raise ValueError(f"{error}{self._unreadable_advice(name, text)}") from None
            if isinstance(value, int) and abs(value) >= 2**64:
                raise ValueError(f"{value} does not fit in 64 bits as an id")
            return None if value is None else repr(value)

        if kind == "id":
            if _first(compute.invert(compute.ascii_is_decimal(texts))) is None:
                with suppress(pa.ArrowInvalid):  # the usual ids need no detour through decimals, which is slow
                    return texts.cast(pa.int64())
            return _as_ids(_respelled(texts, _DIGITS if decimal_comma else _PLAIN_ID, respell))
        if decimal_comma:
            return compute.replace_substring(_respelled(texts, _PLAIN_WITH_COMMA, respell), ",", ".").cast(pa.float64())
        if separator == ";" and name not in self._types:
            self._note_thousands(name, texts)
        return _respelled(texts, _PLAIN_NUMBER, respell).cast(pa.float64())

    def _unreadable_advice(self, name: str, text: str) -> str:
        if name not in self._forms and text.startswith(("[", "{", "(", "c(")):
            return f"; if the cell is a list, {self._list_advice(name, text)}"
        if text.startswith("#") or not any(map(str.isdigit, text)):  # such as a spreadsheet's #DIV/0!
            return f"; if it marks a missing value, pass --null {shlex.quote(text[:60])}"
        is_one_number = self._kinds[name] == "number" and text.count(",") == 1 and text.count(".") < 2
        if name in self._forms or is_one_number or not _TWO_NUMBERS.match(text):
            return ""
        return f"; for lists, pass {_assignment('--list', name, 'SEPARATOR')}"

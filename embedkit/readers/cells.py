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
from ..batch.arrow import pyarrow
from ..plugins.members import KINDS
from . import lists, scalars
from .options import Options

MOST_NOTES = 8
BOOLEAN = "boolean"  # a kind of column that only the ready models take
_LONGEST_IN_NOTE = 60  # characters of a name or value; several notes share one screen
# Spellings that pyarrow converts as `scalars` would. pandas writes 7.0 in a column of ids that has gaps.
_DIGITS = r"^[+-]?0*[0-9]{1,20}$"
_PLAIN_ID = rf"{_DIGITS}|^[+-]?[0-9]{{1,{scalars.FLOAT_DIGITS}}}\.0$"
_PLAIN_NUMBER = f"^{scalars.NUMBER}$"
_PLAIN_WITH_COMMA = r"^[+-]?[0-9]+(,[0-9]+)?$"
_TWO_NUMBERS = re.compile(r"[+-]?[0-9.]+[^\w.]+[0-9]")
# Text that is looked up as it is, but that the report points out. A vocabulary's ids get stricter checks instead.
_LIST_SIGNS = {"brackets": lists.MAY_BE_A_LIST_OF_ONE, "a separator": r"\||\S[;,]\S"}
_SLIPS = {"spaces around it": r"^\s|\s$", "an unusual space or a separate accent": "[\u00a0\u200b\ufeff\u0300-\u036f]"}


def _first(mask: Any) -> int | None:
    place = pyarrow(".compute").index(mask, True).as_py()
    return None if place < 0 else int(place)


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
        largest = pyarrow(".compute").max(decimals).as_py()
        return decimals.cast(pa.uint64() if (largest or 0) >= 2**63 else pa.int64())
    except pa.ArrowInvalid:
        ids = [int(value or 0) for value in decimals.to_pylist()]
        place = max(range(len(ids)), key=lambda place: abs(ids[place]))
        fault = "beside negative ids" if 0 < ids[place] < 2**64 else "as an id"
        raise RowError(place, f"{ids[place]} does not fit in 64 bits {fault}") from None


def _assignment(flag: str, name: str, value: str) -> str:
    return f"{flag} {shlex.quote(f'{name:.60}={value}')}"


def _or_as_it_is(name: str) -> str:
    return f", or to take it as it is, pass {_assignment('--type', name, 'text')}"


def list_advice(name: str, cell: str) -> str:
    separator = re.search(r"[|;,] ?|\s", cell)
    return f"pass {_assignment('--list', name, lists.form_of(cell) or (separator[0] if separator else 'FORM'))}"


class Cells:
    """Converts columns of text.

    `kinds` says what the model takes from each column. `types` and `forms` are the flags --type and --list, by column.
    The columns in `checked` are compared with a vocabulary later, so their spelling needs no notes.
    """

    def __init__(
        self,
        kinds: Mapping[str, str],
        types: Mapping[str, str],
        forms: Mapping[str, str],
        options: Options,
        checked: Collection[str] = (),
    ) -> None:
        for name, kind in types.items():
            require.choice(kind, KINDS, f"--type of {shown(name)}")
        self._kinds, self._types, self.forms, self._options = {**kinds, **types}, types, forms, options
        # A key that only `Cross` reads needs --type anyway, so there the flag does not waive every check.
        self.as_written = {name for name in types if name in kinds}
        self._checked = checked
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
        for name in [*self._types, *self.forms]:
            if name not in text_columns:
                raise ValueError(f"--type and --list are for text columns that are read, not {shown(name)}")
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

    def convert(self, name: str, cells: Any, mark: scalars.DecimalMark, place_of: Callable[[int], str]) -> Any:
        """The values of a column, from the file of `mark`. `place_of(row)` says where in that file a cell is."""
        form, nulls, is_text = self.forms.get(name), self._nulls(name), self._kinds[name] == "text"
        pa, compute, bags = pyarrow(), pyarrow(".compute"), None
        has_brackets = form is not None and not lists.is_separator(form)

        def row_of(item: int) -> int:
            return item if bags is None else int(np.searchsorted(bags.offsets, item, side="right")) - 1

        try:
            if is_text and not has_brackets:
                items = cells = _with_nulls(cells, nulls)
                self._refuse_printed_lists(name, cells)
            else:
                items = cells = _with_nulls(compute.utf8_trim_whitespace(cells), [*nulls, *scalars.NULL_WORDS])
            if form is not None:
                bags = self._printed_lists(name, cells, form) if has_brackets else compute.split_pattern(cells, form)
                items = bags.flatten() if is_text else compute.utf8_trim_whitespace(bags.flatten())
                # A printed list has its own nulls, so "" in it is text.
                items = _with_nulls(items, [text for text in nulls if text] if is_text and has_brackets else nulls)
            if is_text:
                values = self._checked_text(name, items, has_brackets)
            else:  # numbers in a printed list have decimal points, whatever the file around it has
                values = self._values(name, items, self._options.decimal_comma and not has_brackets)
        except RowError as error:
            row, cause = row_of(error.row), error.cause
            if bags is not None and not has_brackets and lists.form_of(cell := cells[row].as_py()):
                cause = f"{shown(cell)} has brackets; {list_advice(name, cell)}"
            raise ValueError(f"{place_of(row)}: {cause}") from None
        if self._kinds[name] == "number" and not (has_brackets or mark.is_settled):
            is_doubtful = _matching(items, f"^{scalars.THOUSANDS_OR_DECIMALS}$")
            for item in _first(is_doubtful), _first(compute.and_not(_matching(items, r"\."), is_doubtful)):
                if item is not None:
                    mark.see(items[item].as_py(), place_of(row_of(item)))
        return values if bags is None else pa.ListArray.from_arrays(bags.offsets, values)

    def _printed_lists(self, name: str, cells: Any, form: str) -> Any:
        bags: list[lists.Items] = []
        for row, cell in enumerate(cells.to_pylist()):
            try:
                bags.append([] if cell in (None, "nan", "NaN") else lists.read_list(cell, form))
            except ValueError as error:
                other = lists.form_of(cell)
                advice = f"; pass {_assignment('--list', name, other)}" if other not in (None, form) else ""
                raise RowError(row, f"{error}{advice}") from None
        return pyarrow().array(bags, pyarrow().list_(pyarrow().string()))

    def _refuse_printed_lists(self, name: str, cells: Any) -> None:
        """A list that was written out as text would otherwise be hashed whole, and give a wrong row in silence."""
        if name not in self._types and (row := _first(_matching(cells, lists.LOOKS_LIKE_A_LIST))) is not None:
            cell = cells[row].as_py()
            raise RowError(row, f"{shown(cell)} looks like a list; {list_advice(name, cell)}{_or_as_it_is(name)}")

    def _checked_text(self, name: str, texts: Any, has_own_nulls: bool) -> Any:
        """Refuse what programs write for a null or a number, and note what may or may not be meant as it is."""
        if name in self.as_written:
            return texts
        nulls = [] if has_own_nulls else texts.filter(_among(texts, ["\\N", "NA", "NULL"])).unique().to_pylist()
        if "\\N" in nulls:
            escape = "" if name in self._types else _or_as_it_is(name)
            cause = f"\\N is how databases write a missing value; pass --null '\\N'{escape}"
            raise RowError(texts.index("\\N").as_py(), cause)
        if name not in self._types and (row := _first(_matching(texts, f"^{scalars.SHORTENED_ID}$"))) is not None:
            fault = f"{shown(texts[row].as_py())} looks like a shortened number; export the column as integers"
            raise RowError(row, fault + _or_as_it_is(name))
        for text in nulls:  # these may be real, as Namibia's NA is
            self._note(name, text, text, f"; if it marks a missing value, pass --null {text}")
        for oddity, pattern in () if name in self._checked else (_LIST_SIGNS | _SLIPS).items():
            if (row := _first(_matching(texts, pattern))) is not None:
                text = texts[row].as_py()
                advice = f"; if it is a list, {list_advice(name, text)}" if oddity in _LIST_SIGNS else ""
                self._note(name, oddity, f"text with {oddity}, such as {text!a:.{_LONGEST_IN_NOTE}}", advice)
        return texts

    def _note(self, name: str, topic: str, finding: str, advice: str) -> None:
        note = f"column {shown(name, _LONGEST_IN_NOTE)} has {finding}, which was looked up as it is{advice}"
        self._notes.setdefault((name, topic), note)

    def _values(self, name: str, texts: Any, decimal_comma: bool) -> Any:
        """Texts as the column's ids or numbers."""
        pa, compute, kind = pyarrow(), pyarrow(".compute"), self._kinds[name]

        def respell(text: str) -> str | None:
            try:
                value = (scalars.read_id if kind == "id" else scalars.read_number)(text, self._options, decimal_comma)
            except scalars.Unreadable as error:
                raise ValueError(f"{error}{self._unreadable_advice(name, text)}") from None
            if isinstance(value, int) and abs(value) >= 2**64:
                raise ValueError(f"{value} does not fit in 64 bits as an id")
            return None if value is None else repr(value)

        if kind == BOOLEAN:
            words = compute.utf8_lower(texts)
            if (row := _first(compute.invert(_matching(words, "^(true|false|0|1)$")))) is not None:
                raise RowError(row, f"{shown(texts[row].as_py())} is neither true nor false")
            return words.cast(pa.bool_())
        if kind == "id":
            if _first(compute.invert(compute.ascii_is_decimal(texts))) is None:
                with suppress(pa.ArrowInvalid):  # the usual ids need no detour through decimals, which is slow
                    return texts.cast(pa.int64())
            return _as_ids(_respelled(texts, _DIGITS if decimal_comma else _PLAIN_ID, respell))
        if decimal_comma:
            return compute.replace_substring(_respelled(texts, _PLAIN_WITH_COMMA, respell), ",", ".").cast(pa.float64())
        return _respelled(texts, _PLAIN_NUMBER, respell).cast(pa.float64())

    def _unreadable_advice(self, name: str, text: str) -> str:
        if text.startswith("#") or not (lists.form_of(text) or any(map(str.isdigit, text))):  # such as #DIV/0!
            return f"; if it marks a missing value, pass --null {shlex.quote(text[:60])}"
        is_one_number = self._kinds[name] == "number" and text.count(",") == 1 and text.count(".") < 2
        may_be_list = text.startswith(("[", "{", "(", "c(")) or (_TWO_NUMBERS.match(text) and not is_one_number)
        return f"; if the cell is a list, {list_advice(name, text)}" if may_be_list and name not in self.forms else ""

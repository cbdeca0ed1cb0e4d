"""A whole file or folder as one table, for a model that has yet to say what its columns hold."""

import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

from .._checks.errors import blaming
from ..batch.arrow import pyarrow
from . import scalars
from .cells import BOOLEAN, Cells
from .files import open_table, parts_with_rows, reading
from .names import Names
from .options import Options
from .samples import Chunk, Samples

WHOLE = "whole"  # numbers such as 7.0, which is how pandas writes ids in a column that has had gaps
KINDS = ("id", WHOLE, "number", BOOLEAN, "text")  # a column is of the first kind that all its cells fit
CHUNK_ROWS = 1 << 18
_INTEGER = "(0|-?[1-9][0-9]*)"  # as Python prints one, so that 007 stays text
_NUMBER = r"^(-?((0|[1-9][0-9]*)(MARK[0-9]+)?|MARK[0-9]+)([eE][+-]?[0-9]+)?|(?i:nan|-?inf))$"


def _fits_in_64_bits(texts: Any) -> bool:
    for integers in ("int64", "uint64"):
        with suppress(pyarrow().ArrowInvalid):
            texts.cast(integers)
            return True
    return False


def _kinds_that_fit(texts: Any, decimal_marks: str) -> set[str]:
    compute = pyarrow(".compute")
    texts = texts.drop_null().unique()
    texts = texts.filter(compute.invert(compute.is_in(texts, pyarrow().array(scalars.NULL_WORDS))))
    patterns = {
        "id": f"^{_INTEGER}$",
        WHOLE: rf"^{_INTEGER}(\.0)?$",
        "number": _NUMBER.replace("MARK", f"[{decimal_marks}]"),
        BOOLEAN: "^(?i:true|false)$",
    }
    kinds = {
        kind
        for kind, its in patterns.items()
        if compute.all(compute.match_substring_regex(texts, its), min_count=0).as_py()
    }
    return {"text"} if "id" in kinds and not _fits_in_64_bits(texts) else kinds | {"text"}


class _Survey(Cells):
    """Takes every cell as text, and notes the kind of each column."""

    def __init__(self, names: Sequence[str], forms: Mapping[str, str], options: Options) -> None:
        super().__init__(texts := dict.fromkeys(names, "text"), texts, forms, options)
        self.found, self._decimal_comma = dict[str, set[str]](), options.decimal_comma

    def check(self, text_columns: Collection[str]) -> None:
        self.found = {name: set(KINDS) for name in text_columns}

    def convert(self, name: str, cells: Any, mark: scalars.DecimalMark, place_of: Callable[[int], str]) -> Any:
        values = super().convert(name, cells, mark, place_of)
        # Between semicolons 4,5 is likely a number, and reading it as one says which flag it needs.
        marks = ".," if self._decimal_comma or not mark.is_settled else "."
        self.found[name] &= (
            _kinds_that_fit(values.flatten(), marks) - {BOOLEAN}
            if name in self.forms
            else _kinds_that_fit(values, marks)
        )
        return values


def _names_in(path: str, wanted: Sequence[str], options: Options) -> list[str]:
    """Those of the first part's columns and partitions, which must include `wanted`."""
    file, partition = parts_with_rows(path, options).parts[0]
    with reading(file):
        own = [name for name in wanted if name not in Names(list(partition), options)]
        names = list(dict.fromkeys([*open_table(file, own, options).names, *partition]))
        for name in wanted:
            Names(names, options).place_of(name)
    return names


class WholeInput:
    """The `required` columns of a file or a folder, and with `others` all the rest that have a name.

    `renamed`, `types` and `forms` are the flags --column, --type and --list. They may be meant for another input, so
    each counts only if this one has its column.
    """

    def __init__(
        self,
        path: str,
        required: Sequence[str],
        others: bool,
        renamed: Mapping[str, str],
        types: Mapping[str, str],
        forms: Mapping[str, str],
        options: Options,
    ) -> None:
        if os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path)):
            raise ValueError(f"{path} is a pipe or a device, but it must be read twice; save it as a file")
        try:
            present = _names_in(path, [renamed.get(name, name) for name in required], options)
        except ValueError:
            present = _names_in(path, required, options)
        header, self.path, self._options = Names(present, options), path, options
        flagged = [name for name in [*renamed, *types, *forms] if name in header or renamed.get(name, "") in present]
        self.names = list(dict.fromkeys([*required, *(flagged if others else ())]))
        self.renamed = {name: renamed[name] for name in self.names if name in renamed and renamed[name] in header}
        if others:
            with blaming(path):
                taken = {header.place_of(self.renamed.get(name, name)) for name in self.names}
            # pandas writes its index as a column without a name, or with one of these.
            index = re.compile(r"\s*|Unnamed: 0|__index_level_0__|row\.names")
            self.names += [its for place, its in enumerate(present) if place not in taken and not index.fullmatch(its)]
        self.types, self.forms = ({name: its[name] for name in self.names if name in its} for its in (types, forms))
        self.notes: list[str] = []
        self._chunks: list[Chunk] = []

    def kinds(self, names: Sequence[str]) -> dict[str, str]:
        """What these columns hold, from a pass over the input. A Parquet column says so itself, unless it is a list."""
        if not names:
            return {}
        survey = _Survey(names, {name: form for name, form in self.forms.items() if name in names}, self._options)
        renamed, kinds = {name: its for name, its in self.renamed.items() if name in names}, {}
        for chunk in Samples(self.path, names, [], renamed, survey, self._options).chunks(CHUNK_ROWS):
            kinds = {field.name: "text" if "string" in str(field.type) else "id" for field in chunk.columns.schema}
            if not survey.found:
                break
        return kinds | {name: min(its, key=KINDS.index) for name, its in survey.found.items()}

    def read(self, kinds: Mapping[str, str]) -> Any:
        """The Arrow table, in which text has become values of these kinds. It is None if there are no rows."""
        cells = Cells(kinds, self.types, self.forms, self._options)
        samples = Samples(self.path, self.names, [], self.renamed, cells, self._options)
        chunks = list(samples.chunks(CHUNK_ROWS))
        self._chunks, self.notes = [chunk._replace(columns=None) for chunk in chunks], samples.notes
        if not (tables := [chunk.columns for chunk in chunks]):
            return None
        with reading(self.path):
            return pyarrow().concat_tables(_with_one_sign(tables), promote_options="permissive")

    def place_of(self, row: int) -> str:
        """Where a row of that table is."""
        for chunk in self._chunks:
            if row < chunk.rows:
                break
            row -= chunk.rows
        return chunk.place_of(row) + ("" if chunk.path == self.path else f" of {chunk.path}")


def _with_one_sign(tables: list[Any]) -> list[Any]:
    """A chunk's ids are unsigned only if one of them needs it, and pyarrow would join the two types as signed."""
    unsigned = {field.name: field for table in tables for field in table.schema if "uint64" in str(field.type)}
    return [table.cast(pyarrow().schema([unsigned.get(its.name, its) for its in table.schema])) for table in tables]

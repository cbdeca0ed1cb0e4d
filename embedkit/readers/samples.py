"""The input of a command: a file or a folder of parts, as one stream of batches."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from .._checks.brevity import shown
from .._checks.coerce import Array
from .._checks.extensions import check_field
from .._checks.names import listing
from ..batch.arrow import pyarrow
from .cells import Cells
from .csv_file import CsvFile
from .files import open_table, parts_with_rows, reading
from .names import Names, without_case
from .options import Options
from .scalars import DecimalMark


class Chunk(NamedTuple):
    path: str
    start: int  # the number of its first row in that file
    rows: int
    lines: Array | None  # in a text file, the line on which each row starts
    bytes_done: int  # how much of the input's `nbytes` has been read, including this chunk
    columns: Any  # a table of what the model reads
    kept: Any = None  # a table of the columns that are copied

    def place_of(self, row: int) -> str:
        return f"row {self.start + row}" if self.lines is None else f"line {self.lines[row]}"


def _storable(field: Any, is_nested: bool = False) -> Any:
    """A field that can hold the categories of all parts together, and that pyarrow can read back.

    Each part's categories may just fit its narrow codes. Those inside a list or a struct become plain values.
    """
    pa, kind = pyarrow(), field.type
    if pa.types.is_dictionary(kind):
        kind = kind.value_type if is_nested else pa.dictionary(pa.int32(), kind.value_type, kind.ordered)
    elif pa.types.is_struct(kind):
        kind = pa.struct([_storable(child, True) for child in kind])
    elif pa.types.is_large_list(kind):
        kind = pa.large_list(_storable(kind.value_field, True))
    elif pa.types.is_list(kind) or pa.types.is_fixed_size_list(kind):
        kind = pa.list_(_storable(kind.value_field, True), getattr(kind, "list_size", -1))
    elif pa.types.is_map(kind):
        kind = pa.map_(_storable(kind.key_field, True), _storable(kind.item_field, True), kind.keys_sorted)
    return field.with_type(kind)


class _Part:
    """One file, and the wanted columns that come from its folders' names instead."""

    def __init__(self, path: str, partition: Mapping[str, str | None], wanted: Sequence[str], options: Options) -> None:
        pa = pyarrow()
        self.path, self.nbytes = path, os.path.getsize(path)
        folders, values = Names(list(partition), options), list(partition.values())
        own, named = [n for n in wanted if n not in folders], [n for n in wanted if n in folders]
        self.file = open_table(path, own, options, optional=named)
        if isinstance(self.file, CsvFile):
            header = Names(self.file.names, options)
            # A column of the file is a closer match than a partition whose name is only alike.
            own += [name for name in named if name not in partition and name in header]
            self._places = {name: header.place_of(name) for name in own}
            self.sources = {name: self.file.names[place] for name, place in self._places.items()}
            self.mark = DecimalMark(self.file.separator, options)
            fields, text_columns = [pa.field(name, pa.string()) for name in own], own
        else:
            self.sources, self.mark = self.file.sources, DecimalMark(None, options)
            fields, text_columns = list(self.file.schema), []
        self.partition = {name: values[folders.place_of(name)] for name in named if name not in self.sources}
        for name, value in self.partition.items():
            if value is not None and value.encode(errors="replace").decode() != value:
                raise ValueError(f"its folder's name, column {shown(name)}: {shown(value)} is not UTF-8 text")
        self.text_columns = {*text_columns, *self.partition}
        self.schema = pa.schema([*fields, *((name, pa.string()) for name in self.partition)])

    def chunks(self, size: int) -> Iterator[Chunk]:
        """Chunks whose `columns` are a dict of the file's own columns, as they are stored."""
        done = 0
        if isinstance(self.file, CsvFile):
            for rows, firsts, lines in self.file.blocks():
                for start in range(0, len(lines), size):
                    cells, its_lines = firsts[start : start + size], lines[start : start + size]
                    columns = {name: rows.as_arrow(cells + place) for name, place in self._places.items()}
                    yield Chunk(self.path, done + start, len(cells), its_lines, self.file.position(), columns)
                done += len(lines)
            self.mark.refuse_doubt()
            return
        for table in self.file.batches(size):
            start, done = done, done + len(table)
            columns = {name: table[source] for name, source in self.sources.items()}
            yield Chunk(self.path, start, len(table), None, self.nbytes * done // self.file.rows, columns)


class Samples:
    """The columns that a model reads, and those that are kept. `renamed` gives the input's names for some of them.

    Every part's header is checked at the start, so that a long run does not fail at its last file.
    """

    def __init__(
        self,
        path: str,
        read: Sequence[str],
        keep: Sequence[str],
        renamed: Mapping[str, str],
        cells: Cells,
        options: Options,
    ) -> None:
        self._source = {name: renamed.get(name, name) for name in [*read, *keep]}
        if unused := renamed.keys() - self._source.keys():
            raise ValueError(f"--column is for {listing(self._source)}, not {shown(min(unused))}")
        self._read, self._cells, self._parts = list(dict.fromkeys(read)), cells, list[_Part]()
        found, wanted = parts_with_rows(path, options), list(dict.fromkeys(self._source.values()))
        for file, partition in found.parts:
            with reading(file):
                self._parts.append(part := _Part(file, partition, wanted, options))
                self._refuse_shared_column(part, [name for name in self._read if name not in renamed])
                for name in self._read:
                    check_field(field := part.schema.field(self._source[name]), f"column {shown(field.name)}")
                    if name in cells.forms and "string" in str(field.type) and not field.type.num_fields:
                        part.text_columns.add(field.name)  # Parquet's text is split as CSV's is
            if len(found.parts) > 1 and isinstance(part.file, CsvFile):
                part.file.close()
        text_columns = set[str]().union(*(part.text_columns for part in self._parts))
        cells.check([name for name in self._read if self._source[name] in text_columns])
        self._repeats, self._options = found.repeats, options
        self.paths = [part.path for part in self._parts]
        self.names = list(self._parts[0].file.names)  # of all the first part's columns
        self.nbytes = sum(part.nbytes for part in self._parts)
        self.kept_schema = pyarrow().schema([self._common_field(name) for name in dict.fromkeys(keep)])

    @property
    def notes(self) -> list[str]:
        """What the user should know about the rows that were read so far."""
        links = f"passed over {listing(self._repeats)}, since what is behind such a link is read under another name"
        return [links, *self._cells.notes] if self._repeats else self._cells.notes

    @staticmethod
    def _refuse_shared_column(part: _Part, keys: Sequence[str]) -> None:
        """Keys such as "item_id" and "itemid" are different keys, so one column cannot be taken for both."""
        first_key: dict[str, str] = {}
        for key in filter(part.sources.__contains__, keys):
            if without_case(other := first_key.setdefault(part.sources[key], key)) != without_case(key):
                raise ValueError(
                    f"column {shown(part.sources[key])} could be {shown(other)} or {shown(key)}; "
                    "pass --column KEY=NAME for each"
                )

    def _common_field(self, name: str) -> Any:
        """Parts may differ, as when one has only nulls in a column, or narrower integers."""
        pa, source = pyarrow(), self._source[name]
        common = pa.schema([])
        for part in self._parts:
            with reading(f"{part.path}: --keep {name} differs from the parts before it"):
                own = pa.schema([_storable(part.schema.field(source))])
                common = pa.unify_schemas([common, own], promote_options="permissive")
        return common.field(0).with_name(name)

    def _values(self, part: _Part, name: str, chunk: Chunk) -> Any:
        pa, source = pyarrow(), self._source[name]
        if source not in part.text_columns:
            return chunk.columns[source]

        def place_of(row: int) -> str:
            place = "its folder's name" if source in part.partition else chunk.place_of(row)
            return f"{place}, column {shown(name)}"

        cells = chunk.columns[source].cast(pa.string())
        cells = cells.combine_chunks() if isinstance(cells, pa.ChunkedArray) else cells
        mark = DecimalMark(None, self._options) if source in part.partition else part.mark
        return self._cells.convert(name, cells, mark, place_of)

    def chunks(self, size: int) -> Iterator[Chunk]:
        """Chunks of at most `size` rows, and fewer where rows are large. A text file can be read only once."""
        pa, bytes_before = pyarrow(), 0
        for part in self._parts:
            with reading(part.path):
                for chunk in part.chunks(size):
                    for name, value in part.partition.items():
                        chunk.columns[name] = pa.repeat(pa.scalar(value, pa.string()), chunk.rows)
                    read = pa.table({name: self._values(part, name, chunk) for name in self._read})
                    kept = {f.name: chunk.columns[self._source[f.name]].cast(f.type) for f in self.kept_schema}
                    yield chunk._replace(columns=read, kept=pa.table(kept), bytes_done=bytes_before + chunk.bytes_done)
            bytes_before += part.nbytes

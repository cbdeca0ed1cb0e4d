"""The output files of `embedkit lookup`. Each writer yields `write(kept columns, pooled vectors)`."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import numpy as np

from .._checks.coerce import Array
from ..batch.arrow import pyarrow, require_columns
from ..engine import Engine

Write = Callable[[Any, Array], object]
FOOTER_BYTES = 1024  # that pyarrow holds until the file is closed, for each column of each row group
USUAL_GROUP_ROWS = 512  # the fewest in a row group, unless they would take more than
USUAL_GROUP_BYTES = 1 << 27


@contextmanager
def npy_writer(file: BinaryIO, engine: Engine, rows: int) -> Iterator[Write]:
    header = {"descr": "<f4", "fortran_order": False, "shape": (rows, engine.width)}
    np.lib.format.write_array_header_1_0(file, header)
    yield lambda source, pooled: file.write(pooled.data)


def group_rows(engine: Engine, rows: int) -> int:
    """The fewest rows that a row group should have, in an output of `rows` rows.

    A row group is held in memory until it is written, and its entry in the footer is held for good. So a wide
    model's small batches are gathered, and in a long file the groups grow until the two costs are equal.
    """
    row_bytes = 4 * engine.width
    balanced = math.isqrt(rows * len(engine.features) * FOOTER_BYTES // row_bytes)
    return max(1, min(USUAL_GROUP_ROWS, USUAL_GROUP_BYTES // row_bytes), balanced)


class _RowGroups:
    """Gathers batches into row groups of `size` rows."""

    def __init__(self, writer: Any, engine: Engine, kept: list[Any], size: int) -> None:
        self.writer, self.kept, self.size = writer, kept, size
        # An array for each feature, which Arrow can wrap without another copy.
        self.blocks = [(span, np.empty((size, span.stop - span.start), np.float32)) for span in engine.columns.values()]
        self.kept_chunks: list[list[Any]] = [[] for _ in kept]
        self.filled = 0

    def add(self, source: Any, pooled: Array) -> None:
        start = 0
        while count := min(len(pooled) - start, self.size - self.filled):
            for span, block in self.blocks:
                block[self.filled : self.filled + count] = pooled[start : start + count, span]
            for field, chunks in zip(self.kept, self.kept_chunks, strict=True):
                chunks.extend(source.column(field.name).slice(start, count).chunks)
            start, self.filled = start + count, self.filled + count
            if self.filled == self.size:
                self.flush()

    def flush(self) -> None:
        if not self.filled:
            return
        pa = pyarrow()
        columns = [pa.chunked_array(chunks) for chunks in self.kept_chunks]
        for _, block in self.blocks:
            columns.append(pa.FixedSizeListArray.from_arrays(block[: self.filled].ravel(), block.shape[1]))
        self.writer.write_table(pa.table(columns, schema=self.writer.schema))
        self.kept_chunks, self.filled = [[] for _ in self.kept], 0


def _output_schema(engine: Engine, kept: Iterable[Any]) -> Any:
    return pyarrow().schema([*kept, *engine.to_arrow(np.empty((0, engine.width), np.float32)).schema])


def is_earlier_output(path: str, engine: Engine, kept: Iterable[Any], input_names: list[str]) -> bool:
    """Whether a file ends in a column of vectors, as every output does, and is not just another part of the input."""
    pa = pyarrow()
    try:
        schema = pyarrow(".parquet").read_schema(path)
    except (pa.ArrowException, OSError):
        return False
    if not schema.names or schema.names == input_names:
        return False
    last = schema.field(len(schema) - 1)
    has_vectors = last.name.endswith("_embedding") and pa.types.is_fixed_size_list(last.type)
    return bool(has_vectors and (last.name not in input_names or schema.names == _output_schema(engine, kept).names))


@contextmanager
def parquet_writer(file: BinaryIO, engine: Engine, kept: list[Any], group_size: int) -> Iterator[Write]:
    """`kept` has the fields of the input's columns that are copied."""
    schema = _output_schema(engine, kept)
    require_columns(schema.names, schema.names)
    # Dictionaries and statistics cost time on vectors, and gain nothing.
    names = [field.name for field in kept]
    with pyarrow(".parquet").ParquetWriter(file, schema, use_dictionary=names, write_statistics=names) as writer:
        groups = _RowGroups(writer, engine, kept, group_size)
        yield groups.add
        groups.flush()

"""Reads columns of anything that speaks Arrow as bags. pyarrow is imported on use."""

import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from typing import Any, Protocol

import numpy as np

from .._checks import coerce, require
from .._checks.coerce import Array
from .._checks.errors import blaming
from .._checks.names import listing


class _Stream(Protocol):
    def __arrow_c_stream__(self, requested_schema: Any = None) -> object: ...


class _Records(Protocol):
    def __arrow_c_array__(self, requested_schema: Any = None) -> object: ...


Frame = _Stream | _Records | Mapping[str, Any]  # the tables of pyarrow, Polars and pandas, or columns by name


def pyarrow(module: str = "") -> Any:
    try:
        return import_module("pyarrow" + module)
    except ImportError as error:
        raise ImportError("Arrow and Parquet input needs pyarrow: pip install pyarrow") from error


def require_columns(wanted: Sequence[str], present: Sequence[str]) -> None:
    counts = Counter(present)
    for name in wanted:
        if (count := counts[name]) != 1:
            fault = f"are {count} columns" if count else "is no column"
            raise ValueError(f"there {fault} {name!r} among {listing(present, near=name)}")


def _check_python_columns(source: Any, wanted: Sequence[str] | None) -> None:
    """Refuse what pyarrow would convert to something else: a set of bags, and bags with masked entries."""
    for name in wanted or source:
        column = require.ordered(source.get(name), f"column {name!r}")
        if isinstance(column, list | tuple) or getattr(column, "dtype", None) is np.dtype(object):
            coerce.refuse_masked(column, f"column {name!r}")


def as_table(source: Any, wanted: Sequence[str] | None) -> Any:
    """A pyarrow table with the wanted columns, or all."""
    pa, pandas = pyarrow(), sys.modules.get("pandas")
    if pandas is not None and isinstance(source, pandas.DataFrame):
        require_columns(wanted or (), source.columns)  # other columns may not convert
        _check_python_columns(source, wanted)
        try:
            source = pa.Table.from_pandas(source, preserve_index=False, columns=wanted and list(dict.fromkeys(wanted)))
        except OverflowError as error:
            raise ValueError("a column holds Python integers beyond int64; give those ids a uint64 dtype") from error
    elif not isinstance(source, pa.Table | pa.RecordBatch):
        if not (
            isinstance(source, dict) or hasattr(source, "__arrow_c_stream__") or hasattr(source, "__arrow_c_array__")
        ):
            raise TypeError(f"expected an Arrow table or a data frame, not {type(source).__name__}")
        if isinstance(source, dict):
            _check_python_columns(source, wanted)
        source = pa.table(source)
    require_columns(wanted or source.column_names, source.column_names)
    return source


def _plain(array: Any) -> Any:
    pa = pyarrow()
    if isinstance(array, pa.RunEndEncodedArray):
        array = pyarrow(".compute").run_end_decode(array)
    while isinstance(array, pa.DictionaryArray | pa.ExtensionArray):
        array = array.dictionary_decode() if isinstance(array, pa.DictionaryArray) else array.storage
    return array


def _chunk_bags(chunk: Any, what: str, first_sample: int) -> tuple[Array, Array]:
    pa, compute = pyarrow(), pyarrow(".compute")
    chunk = _plain(chunk)
    if hasattr(chunk.type, "value_type"):
        lengths, values = compute.list_value_length(chunk).fill_null(0).to_numpy(), _plain(chunk.flatten())
    else:
        lengths, values = chunk.is_valid().to_numpy(zero_copy_only=False).astype(np.int32), chunk.drop_null()
    if values.null_count:
        position = compute.index(values.is_null(), True).as_py()
        sample = first_sample + np.searchsorted(np.cumsum(lengths), position, side="right")
        raise ValueError(f"{what}, sample {sample}: the list holds a null; only a whole bag may be null")
    if pa.types.is_null(values.type):
        return np.empty(0, np.int32), lengths
    if not (pa.types.is_integer(values.type) or pa.types.is_floating(values.type)):
        raise TypeError(f"{what} is {chunk.type}; it must hold numbers or lists of numbers")
    return values.to_numpy(), lengths


def column_bags(
    table: Any, name: str, clean: Callable[[Any, str], Array], unless_null: str | None = None
) -> tuple[Array, Array]:
    """A column's (values, lengths). A null is an empty bag, as is a row that is null in `unless_null`."""
    column, what = table.column(name), f"column {name!r}"
    parts: list[Array] = []
    lengths = [np.empty(0, np.int64)]
    first_sample = 0
    for chunk in getattr(column, "chunks", [column]):
        values, chunk_lengths = _chunk_bags(chunk, what, first_sample)
        parts.append(values)
        lengths.append(chunk_lengths)
        first_sample += len(chunk)
    values, all_lengths = np.concatenate(parts or [np.empty(0, np.int32)]), np.concatenate(lengths)
    if unless_null is not None and table.column(unless_null).null_count:
        present = table.column(unless_null).is_valid().to_numpy(zero_copy_only=False)
        values, all_lengths = values[np.repeat(present, all_lengths)], all_lengths * present
    with blaming(what):
        return clean(values, "values"), all_lengths

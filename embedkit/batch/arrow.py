"""Reads columns of anything that speaks Arrow as bags. pyarrow is imported on use."""

import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any, Protocol

import numpy as np

from .._checks import coerce, require
from .._checks.coerce import Array
from .._checks.errors import blaming
from .._checks.names import listing
from .._native.runtime.arrays import as_weights
from . import builders
from .columns import Column, ids_or_numbers
from .kinds import AsNumbers, Kind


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


def _is_a(source: Any, library: str, name: str) -> bool:
    return library in sys.modules and isinstance(source, getattr(sys.modules[library], name))


def _is_frame(source: Any, library: str) -> bool:
    return _is_a(source, library, "DataFrame")


def _exports_arrow(source: Any) -> bool:
    return hasattr(source, "__arrow_c_stream__") or hasattr(source, "__arrow_c_array__")


def is_table(source: Any) -> bool:
    return _is_frame(source, "pandas") or _exports_arrow(source)


def is_column(column: Any) -> bool:
    """A pandas Series over a NumPy array is one too, but only times are worth needing pyarrow for."""
    if isinstance(getattr(column, "dtype", None), np.dtype) and column.dtype.kind != "M":
        return False
    # In their oldest supported versions, these two classes do not export themselves.
    return _exports_arrow(column) or _is_a(column, "pandas", "Series") or _is_a(column, "pyarrow", "ChunkedArray")


def with_named_columns(source: Any) -> tuple[Any, Sequence[str]]:
    """A table and the names of its columns. A stream, which can be read only once, is read here."""
    if _is_frame(source, "pandas") or _is_frame(source, "polars"):
        return source, list(source.columns)
    if not is_table(source):
        raise TypeError(f"expected an Arrow table or a data frame, not {type(source).__name__}")
    table = source if isinstance(source, pyarrow().Table | pyarrow().RecordBatch) else pyarrow().table(source)
    return table, table.column_names


def _from_pandas(frame: Any, wanted: Sequence[str]) -> Any:
    pa, columns = pyarrow(), {}
    _check_python_columns(frame, wanted)
    for name in wanted:
        try:
            columns[str(name)] = pa.array(frame[name], from_pandas=True)
        except OverflowError:
            raise ValueError(f"column {name!r} holds Python integers beyond int64; give it a uint64 dtype") from None
        except (pa.ArrowInvalid, pa.ArrowTypeError) as error:
            raise TypeError(f"column {name!r} must hold one kind of value: {error}") from None
    return pa.table(columns)


def as_table(source: Any, wanted: Sequence[str] | None) -> Any:
    """A pyarrow table with the wanted columns, or all. The others are not looked at, since they may not convert."""
    pa = pyarrow()
    source, present = (source, list(source)) if isinstance(source, dict) else with_named_columns(source)
    wanted = list(dict.fromkeys(wanted or present))
    require_columns(wanted, present)
    if isinstance(source, dict):
        _check_python_columns(source, wanted)
        return pa.table({name: source[name] for name in wanted})
    if _is_frame(source, "pandas"):
        return _from_pandas(source, wanted)
    if not _is_frame(source, "polars"):
        return source
    # Polars holds text as views, which pyarrow 15 lacks. `to_arrow` copies it to plain strings.
    return pa.table(source[wanted]) if hasattr(pa, "string_view") else source[wanted].to_arrow()


def as_column(column: Any) -> Any:
    """A pyarrow array, from one of those or from a pandas or Polars series."""
    pa = pyarrow()
    if isinstance(column, pa.Array | pa.ChunkedArray):
        return column
    if _is_a(column, "polars", "Series"):
        return as_table(column.to_frame("column"), None)[0]
    is_stream = hasattr(column, "__arrow_c_stream__") and not _is_a(column, "pandas", "Series")
    return pa.chunked_array(column) if is_stream else pa.array(column)


def _is_text(kind: Any) -> bool:
    return str(kind).removeprefix("large_").removesuffix("_view") in ("string", "binary")


def _plain(array: Any) -> Any:
    """The array without encodings, except a dictionary of text, which is hashed where it lies."""
    pa = pyarrow()
    if isinstance(array, pa.RunEndEncodedArray):
        array = pyarrow(".compute").run_end_decode(array)
    while isinstance(array, pa.DictionaryArray | pa.ExtensionArray):
        if isinstance(array, pa.ExtensionArray):
            array = array.storage
        elif _is_text(array.type.value_type):
            break
        else:
            array = array.dictionary_decode()
    return array.cast(pa.binary()) if pa.types.is_fixed_size_binary(array.type) else array


def _present(array: Any) -> Array:
    return np.asarray(array.is_valid()) if array.null_count else np.ones(len(array), bool)


def _hashes(texts: Any) -> tuple[Array, Array]:
    """The hashes of the texts that are not null, and which those are."""
    present = _present(getattr(texts, "indices", texts))
    places = np.flatnonzero(present)
    if isinstance(texts, pyarrow().DictionaryArray):
        places, texts = texts.indices.drop_null().to_numpy().astype(np.int64), texts.dictionary
        if texts.null_count:
            present[present.copy()] = valid = _present(texts)[places]
            places = places[valid]
    index, *data = (np.frombuffer(buffer or b"", np.uint8) for buffer in texts.buffers()[1:])
    if str(texts.type).endswith("_view"):
        return builders.hash_views(index, data, places + texts.offset), present
    offset_type = np.dtype(np.int64 if str(texts.type).startswith("large_") else np.int32)
    offsets = np.frombuffer(index, offset_type, len(index) // offset_type.itemsize)
    return builders.hash_packed(data[0], offsets, places + texts.offset), present


def whole_decimals(values: Any) -> Any:
    """Decimals as int64, or as uint64 if they need it. `ArrowInvalid` says that neither holds them."""
    pa, largest = pyarrow(), pyarrow(".compute").max(values).as_py()
    return values.cast(pa.uint64() if (largest or 0) >= 2**63 else pa.int64())


def _from_decimals(values: Any, as_numbers: bool) -> Any:
    """Those without a fractional part are integers, so one key can feed both Bucketize and a table of ids."""
    pa = pyarrow()
    if values.type.bit_width < 128:  # few of pyarrow's functions take these
        values = values.cast(pa.decimal128(values.type.precision, values.type.scale))
    if not as_numbers or values.type.scale <= 0:
        try:
            return whole_decimals(values)
        except pa.ArrowInvalid:
            if not as_numbers:
                raise ValueError(
                    f"its {values.type} values must be whole, and all within int64 or all within uint64, to be ids"
                ) from None
    return values.cast(pa.string()).cast(pa.float64())  # a direct cast does not give the nearest float


def _leaves(values: Any, as_numbers: bool) -> tuple[Array, Array, bool]:
    """The values that are not null, which those are, and whether they are hashes of text."""
    types = pyarrow().types
    if _is_text(values.type) or types.is_dictionary(values.type):
        return *_hashes(values), True
    present = _present(values)
    if types.is_null(values.type):
        return np.empty(0, np.int32), present, False
    values = values.drop_null() if values.null_count else values
    if types.is_decimal(values.type):
        values = _from_decimals(values, as_numbers)
    if not any(is_a(values.type) for is_a in (types.is_integer, types.is_floating, types.is_timestamp, types.is_date)):
        raise TypeError(f"it holds {values.type}, not text, numbers or lists of numbers or text")
    return values.to_numpy(zero_copy_only=False), present, False


def _read(column: Any, as_numbers: bool) -> Column:
    """A column whose values are as Arrow has them, unless they are text. A null is an empty bag."""
    parts, lengths, nulls, kind = [], [np.empty(0, np.int64)], [np.empty(0, bool)], Kind.SIGNED_IDS
    for chunk in map(_plain, getattr(column, "chunks", [column])):
        is_list = hasattr(chunk, "flatten") and hasattr(chunk.type, "value_type")
        values, present, is_text = _leaves(_plain(chunk.flatten()) if is_list else chunk, as_numbers)
        kind = Kind.TEXT if is_text else kind
        if is_list:
            lengths.append(pyarrow(".compute").list_value_length(chunk).fill_null(0).to_numpy())
            nulls.append(~present)
        else:
            lengths.append(present.astype(np.int32))
        parts.append(values)
    is_null = np.concatenate(nulls)
    integers = all(part.dtype.kind in "iu" for part in parts)  # chunks of decimals may differ in their sign
    values = coerce.join_integers(parts, "it") if integers else np.concatenate(parts)
    return Column(values, np.concatenate(lengths), kind, is_null if is_null.any() else None).with_stand_ins()


def id_column(column: Any, what: str, as_numbers: AsNumbers) -> Column:
    """A key's bags: ids, text or numbers."""
    with blaming(what):
        read = _read(column, bool(as_numbers))
        if read.kind is Kind.TEXT:
            if as_numbers is AsNumbers.ALWAYS and len(read.values):
                raise TypeError("it holds text, not numbers")
            return read
        values, kind = ids_or_numbers(read.values, "values", as_numbers)
    return read._replace(values=values, kind=kind)


def weight_column(column: Any, what: str, key_column: Any = None) -> Column:
    """A row that is null in `key_column` has no weights either."""
    with blaming(what):
        read = _read(column, as_numbers=True)
        if read.kind is Kind.TEXT and len(read.values):
            raise TypeError("it holds text, not weights")
        if key_column is not None and key_column.null_count:
            read = read.without(np.repeat(~_present(key_column), read.lengths))
        return read._replace(values=as_weights(read.values, "values"))

"""Reads pyarrow arrays as bags."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from .._checks import coerce, extensions
from .._checks.brevity import shortened, shown_type
from .._checks.coerce import Array
from .._checks.errors import blaming
from .._native.runtime.arrays import as_weights
from . import builders
from .arrow import is_a, pyarrow, whole_decimals
from .columns import Column, ids_or_numbers
from .kinds import AsNumbers, Kind

_LISTS = ("list", "large_list", "fixed_size_list", "list_view", "large_list_view")


def is_array(column: Any) -> bool:
    return is_a(column, "pyarrow", "Array", "ChunkedArray")


def _is_text(kind: Any) -> bool:
    return str(kind).removeprefix("large_").removesuffix("_view") in ("string", "binary")


def _is_list(kind: Any) -> bool:
    return str(kind).partition("<")[0] in _LISTS


def _with_offsets(texts: Any) -> Any:
    """Binary values of a fixed size as ordinary ones. pyarrow 15 crashes when it casts a slice of them."""
    pa = pyarrow()
    offsets = np.arange(texts.offset, texts.offset + len(texts) + 1, dtype=np.int64) * texts.type.byte_width
    validity = texts.is_valid().buffers()[1] if texts.null_count else None
    data = texts.buffers()[1] or pa.py_buffer(b"")
    return pa.Array.from_buffers(pa.large_binary(), len(texts), [validity, pa.py_buffer(offsets), data])


def _plain(array: Any) -> Any:
    """The array without encodings, except a dictionary of text, which is hashed where it lies."""
    pa = pyarrow()
    if isinstance(array, pa.RunEndEncodedArray):  # pyarrow's own decoder lacks several types, such as views of text
        rows = np.arange(array.offset, array.offset + len(array))
        runs = np.searchsorted(array.run_ends.to_numpy(), rows, side="right")
        return _plain(pa.DictionaryArray.from_arrays(runs, array.values))
    if isinstance(array, pa.ExtensionArray):  # one that `extensions.check_type` has passed
        if len(getattr(array.type, "shape", ())) > 1:
            raise TypeError(f"it holds tensors of {len(array.type.shape)} dimensions, but a bag has one")
        return _plain(array.storage)
    if isinstance(array, pa.DictionaryArray) and not _is_text(array.type.value_type):
        return _plain(array.dictionary_decode())
    return _with_offsets(array) if pa.types.is_fixed_size_binary(array.type) else array


def _chunks(column: Any) -> Iterator[tuple[Any, Any]]:
    """For each chunk, its lists or else None, and all its values."""
    for chunk in map(_plain, getattr(column, "chunks", [column])):
        yield (chunk, _plain(chunk.flatten())) if _is_list(chunk.type) else (None, chunk)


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


def _from_decimals(values: Any, as_numbers: bool) -> Any:
    """Decimals as integers or floats. Whole ones become integers, so a key can feed both Bucketize and a table."""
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
    types, kind = pyarrow().types, values.type
    if _is_text(kind) or types.is_dictionary(kind):
        return *_hashes(values), True
    if types.is_null(kind):
        return np.empty(0, np.int32), np.zeros(len(values), bool), False
    readable = types.is_integer, types.is_floating, types.is_decimal, types.is_timestamp, types.is_date
    if not any(test(kind) for test in readable):
        raise TypeError(f"it holds {shortened(str(kind), 200)}, not text, numbers or lists of numbers or text")
    present = _present(values)
    values = values.drop_null() if values.null_count else values
    if types.is_decimal(kind):
        values = _from_decimals(values, as_numbers)
    return values.to_numpy(zero_copy_only=False), present, False


def _read(column: Any, as_numbers: bool) -> Column:
    """A column whose values are as Arrow has them, unless they are text. A null is an empty bag."""
    extensions.check_type(column.type, "it")
    parts, lengths, nulls, kind = [], [np.empty(0, np.int64)], [np.empty(0, bool)], Kind.SIGNED_IDS
    for lists, leaves in _chunks(column):
        values, present, is_text = _leaves(leaves, as_numbers)
        kind = Kind.TEXT if is_text else kind
        if lists is None:
            lengths.append(present.astype(np.int32))
        else:
            lengths.append(pyarrow(".compute").list_value_length(lists).fill_null(0).to_numpy())
            nulls.append(~present)
        parts.append(values)
    is_null = np.concatenate(nulls)
    integers = all(part.dtype.kind in "iu" for part in parts)  # chunks of decimals may differ in their sign
    values = coerce.join_integers(parts, "it") if integers else np.concatenate(parts)
    return Column(values, np.concatenate(lengths), kind, is_null if is_null.any() else None).with_stand_ins()


@contextmanager
def _reading(column: Any, what: str) -> Iterator[None]:
    with blaming(what):
        try:
            yield
        except (pyarrow().ArrowInvalid, pyarrow().ArrowNotImplementedError, OverflowError) as error:
            kind, cause = shown_type(column.type), shortened(str(error), 400)
            raise TypeError(f"its {kind} values cannot be read: {cause}") from None


def id_column(column: Any, what: str, as_numbers: AsNumbers) -> Column:
    """A key's bags: ids, text or numbers."""
    with _reading(column, what):
        read = _read(column, bool(as_numbers))
        if read.kind is Kind.TEXT:
            if as_numbers is AsNumbers.ALWAYS and len(read.values):
                raise TypeError("it holds text, not numbers")
            return read
        values, kind = ids_or_numbers(read.values, "values", as_numbers)
    return read._replace(values=values, kind=kind)


def weight_column(column: Any, what: str, unused_rows: Array | None = None) -> Column:
    """The weights in `unused_rows` are left out, and need not be finite."""
    with _reading(column, what):
        read = _read(column, as_numbers=True)
        if read.kind is Kind.TEXT and len(read.values):
            raise TypeError("it holds text, not weights")
        read = read.without_rows(unused_rows)
        return read._replace(values=as_weights(read.values, "values"))


def null_rows(column: Any) -> Array:
    """Which samples are null. An encoded array may keep its nulls among its values."""
    parts = [np.empty(0, bool)]
    for lists, leaves in _chunks(column):
        is_encoded = lists is None and pyarrow().types.is_dictionary(leaves.type)
        parts.append(~(_hashes(leaves)[1] if is_encoded else _present(leaves if lists is None else lists)))
    return np.concatenate(parts)


def packed_texts(column: Any) -> tuple[Array, Array, bool]:
    """The bytes and offsets of the texts that are not null, and whether they are binary. `id_column` has read them."""
    pa, parts, binary = pyarrow(), [], False
    for _, leaves in _chunks(column):
        is_encoded = pa.types.is_dictionary(leaves.type)
        texts = leaves.dictionary if is_encoded else leaves
        binary = "binary" in str(texts.type)
        texts = texts.cast(pa.large_binary())
        parts.append((texts.take(leaves.indices) if is_encoded else texts).drop_null())
    joined = pa.concat_arrays(parts)  # a copy, whose offsets start at 0
    offsets = np.frombuffer(joined.buffers()[1], np.int64, len(joined) + 1)
    return np.frombuffer(joined.buffers()[2] or b"", np.uint8, offsets[-1]), offsets, binary

"""A message is a list of arrays. It travels as int64 words, with nothing pickled.

the number of arrays | (type, rows, columns) for each | the arrays, each starting on a cache line
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._checks.coerce import Array
from .copying import copy_columns

LINE_WORDS = 8
_DTYPES: list[np.dtype[Any]] = [np.dtype(name) for name in ("int64", "int32", "uint64", "float32", "float64", "uint8")]
_CODES = {dtype: code for code, dtype in enumerate(_DTYPES)}
_ABSENT = _VECTOR = -1  # in place of the type, and of the columns


class Columns(NamedTuple):
    """A float32 matrix that is made of another's columns only as it is packed, which saves a copy."""

    source: Array
    spans: Array  # as for `copy_columns`
    shape: tuple[int, int]
    dtype: np.dtype[Any] = np.dtype(np.float32)


Message = Sequence[Array | Columns | None]


def words_for(nbytes: int) -> int:
    """The number of words that hold `nbytes`, rounded up to whole cache lines."""
    return -(-nbytes // (8 * LINE_WORDS)) * LINE_WORDS


def _nbytes(code: int, rows: int, columns: int) -> int:
    return 0 if code == _ABSENT else rows * abs(columns) * _DTYPES[code].itemsize


def _entries(message: Message) -> list[tuple[int, int, int]]:
    return [
        (_ABSENT, 0, 0) if array is None else (_CODES[array.dtype], *(*array.shape, _VECTOR)[:2])  # type: ignore[misc]
        for array in message
    ]


def _arrays_in(words: Array, entries: Sequence[Sequence[int]]) -> list[Any]:
    arrays: list[Array | None] = []
    at = words_for(8 + 24 * len(entries))
    for code, rows, columns in entries:
        shape = (rows,) if columns == _VECTOR else (rows, columns)
        arrays.append(None if code == _ABSENT else np.ndarray(shape, _DTYPES[code], words, 8 * at))
        at += words_for(_nbytes(code, rows, columns))
    return arrays


def packed_words(message: Message) -> int:
    if not message:
        return 0
    return words_for(8 + 24 * len(message)) + sum(words_for(_nbytes(*entry)) for entry in _entries(message))


def pack(message: Message, words: Array) -> None:
    if not message:
        return
    entries = _entries(message)
    words[: 1 + 3 * len(entries)] = [len(entries), *(number for entry in entries for number in entry)]
    for array, target in zip(message, _arrays_in(words, entries), strict=True):
        if isinstance(array, Columns):
            copy_columns(array.source, target, array.spans)
        elif array is not None:
            target[...] = array


def unpack(words: Array) -> list[Any]:
    """The message's arrays, as views of `words`."""
    return _arrays_in(words, words[1 : 1 + 3 * words[0]].reshape(-1, 3).tolist()) if len(words) else []

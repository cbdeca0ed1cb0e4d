"""What a model keeps beside its tables and no lookup reads, such as the items that each user has had."""

from collections.abc import Mapping
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from .._checks.coerce import Array
from .._native.runtime.arrays import check_offsets
from .held import Action

_NO_WORDS = np.empty(0, np.int32)


class Lists(NamedTuple):
    """List `i` is `words[offsets[i]:offsets[i + 1]]`."""

    offsets: Array  # int64
    words: Array  # int32

    @classmethod
    def checked(cls, offsets: Array, words: Array) -> "Lists":
        """From a file, which may be damaged."""
        if offsets.dtype != np.int64 or words.dtype != np.int32 or words.ndim != 1:
            raise ValueError("its records must have int64 offsets and int32 words")
        return cls(check_offsets(offsets, len(words), "its records' offsets", "words"), words)

    @classmethod
    def of(cls, parts: list[Array]) -> "Lists":
        return cls(np.cumsum([0, *map(len, parts)], dtype=np.int64), np.concatenate([_NO_WORDS, *parts]))


class Records:
    """A list of 32-bit words for each row, which is empty until it is written. Commits and deltas change whole lists.

    If the rows are those of a `table`, a row's list is erased when the row's id leaves its vocabulary.
    """

    def __init__(self, lists: Lists, table: str | None = None, written: Mapping[int, Array] | None = None) -> None:
        self.table, self._first = table, lists  # which never change, so that they can be mapped and shared
        self._written = dict(written or {})

    def copy(self) -> "Records":
        return Records(self._first, self.table, self._written)

    def __getitem__(self, row: int) -> Array:
        if (words := self._written.get(row)) is not None:
            return words
        offsets = self._first.offsets
        return self._first.words[offsets[row] : offsets[row + 1]] if 0 <= row < len(offsets) - 1 else _NO_WORDS

    def read(self, rows: Array) -> Lists:
        return Lists.of([self[row] for row in rows.tolist()])

    def whole(self) -> Lists:
        """All the lists, up to the last that is not empty."""
        (offsets, words), written = self._first, self._written.copy()
        if written:
            count, rows = len(offsets) - 1, sorted(written)
            lengths = np.zeros(max(count, rows[-1] + 1), np.int64)
            lengths[:count], lengths[rows] = np.diff(offsets), [len(written[row]) for row in rows]
            parts, start = [], 0
            for row in rows:
                parts += [words[offsets[min(start, count)] : offsets[min(row, count)]], written[row]]
                start = row + 1
            offsets, words = (
                np.append(0, lengths.cumsum()),
                np.concatenate([*parts, words[offsets[min(start, count)] :]]),
            )
        return Lists(offsets[: np.searchsorted(offsets, len(words)) + 1], words)

    def stage(self, rows: Array, lists: Lists) -> Action:
        parts = (lists.words[start:stop].copy() for start, stop in pairwise(lists.offsets.tolist()))
        return partial(self._written.update, dict(zip(rows.tolist(), parts, strict=True)))

    def __reduce__(self) -> tuple[object, ...]:
        return Records, (self.whole(), self.table)

"""A model's version, and the record of which rows have changed since any earlier one.

A version is a branch and a number, such as "9f2c41d07a6be358-120". Each tracked change adds one to the number. The
first change in any copy of a model, be it loaded, unpickled or forked, begins a new branch, so two copies that go
separate ways never have the same version. A model remembers where each of its earlier branches ended.
"""

import os
import re
from collections import defaultdict
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from .._checks import require
from .._checks.brevity import shown
from .._checks.coerce import Array
from .._native.runtime.threads import fork_depth
from .._system.room import with_room
from ..tables.held import Action
from .change import Change
from .request import STAMP_BLOCK, Stamping

_TEXT = re.compile(r"([0-9a-f]{16})-(0|[1-9][0-9]{0,17})")
MOST_TRACKED_CHANGES = 2**32 - 1
PARAMETERS = "parameters"  # the name under which the learned parameters are tracked, all as one row


def parse(text: object) -> tuple[str, int]:
    if not isinstance(text, str) or not (match := _TEXT.fullmatch(text)):
        raise ValueError(f"{shown(text)} is not a version, such as an engine's `version` gives")
    return match[1], int(match[2])


class Version(NamedTuple):
    ends: tuple[str, ...]  # the last version on each branch that led here, oldest first; the last one is this version

    @classmethod
    def checked(cls, ends: object) -> Self:
        """The version that a file states, which may be damaged."""
        if not require.typed(ends, list, "its version"):
            raise ValueError("its version is empty")
        for text in ends:  # type: ignore[attr-defined]
            parse(text)
        return cls(tuple(ends))  # type: ignore[arg-type]

    @classmethod
    def first(cls, branch: str) -> Self:
        return cls((f"{branch}-0",))

    @property
    def number(self) -> int:
        return int(self.ends[-1][17:])  # after the branch and the dash

    def includes(self, text: str) -> bool:
        """Whether that version is this one, or one that led to it."""
        branch, number = parse(text)
        return any(own == branch and number <= last for own, last in map(parse, self.ends))

    def is_related_to(self, other: "Version") -> bool:
        """Whether both come from one model."""
        return parse(self.ends[0])[0] == parse(other.ends[0])[0]

    def __str__(self) -> str:
        return self.ends[-1]


class VersionCell:
    """One state of a model, which its copies from `astype` share. It gets a version only when one is needed.

    A version that is first needed for saving is a digest of the file, so saving the same model gives the same bytes.
    """

    def __init__(self, version: Version | None = None, writer: object = None) -> None:
        self._named = {} if version is None else {"version": version}
        self._writer = writer  # who made this version, and so may go on along its branch

    @property
    def known(self) -> Version | None:
        return self._named.get("version")

    def settle(self, branch: str | None = None) -> Version:
        """The version. A cell without one gets the first version of `branch`, or of a random branch."""
        return self.known or self._named.setdefault("version", Version.first(branch or os.urandom(8).hex()))

    def after_change(self, by: object, new_branch: str | None = None) -> "VersionCell":
        ends, writer = self.settle().ends, (by, fork_depth())
        branch, number = ends[-1][:16], self.settle().number
        if writer == self._writer:
            return VersionCell(Version((*ends[:-1], f"{branch}-{number + 1}")), writer)
        return VersionCell(Version((*ends, f"{new_branch or os.urandom(8).hex()}-{number + 1}")), writer)


class Tracker:
    """Listens to a model, and stamps each row of its tables and id maps with the number of the last change to it.

    Stamps count from the version number `start`. A processor's state is stamped as a whole, under its place's name.
    """

    def __init__(self, start: int) -> None:
        self.start = start
        self.stamps: dict[str, Array] = {}  # a row past an array's end has not changed
        self._with_peaks: dict[str, tuple[Array, Array]] = {}  # they let a delta pass over blocks without changes

    def __getstate__(self) -> dict[str, object]:
        return {"start": self.start, "stamps": self.stamps}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state, _with_peaks={})

    def stamps_of(self, name: str, rows: int) -> Array:
        """The stamps of the first rows, which the caller may overwrite."""
        self._with_peaks.pop(name, None)
        self.stamps[name] = with_room(self.stamps.get(name, np.empty(0, np.uint32)), rows)
        return self.stamps[name][:rows]

    def _arrays_for(self, name: str, rows: int) -> tuple[Array, Array]:
        self.stamps_of(name, rows)
        stamps = self.stamps[name]
        self._with_peaks[name] = stamps, np.maximum.reduceat(stamps, np.arange(0, len(stamps), STAMP_BLOCK))
        return self._with_peaks[name]

    def _later_than(self, stamp: int, name: str) -> Array:
        stamps, peaks = self._with_peaks.get(name) or self._arrays_for(name, 0)
        if 4 * len(blocks := np.flatnonzero(peaks > stamp)) >= len(peaks):
            return np.flatnonzero(stamps > stamp)
        places: Array = (blocks[:, None] * STAMP_BLOCK + np.arange(STAMP_BLOCK)).reshape(-1)
        places = places[: np.searchsorted(places, len(stamps))]
        return np.compress(stamps[places] > stamp, places)

    def stamp_for(self, version: Version) -> int:
        if (stamp := version.number - self.start) > MOST_TRACKED_CHANGES:
            raise ValueError(f"one run can track {MOST_TRACKED_CHANGES:,} changes; export the model, and start anew")
        return stamp

    def stage(self, change: Change) -> list[Action]:
        if change.version is None:
            return []
        changed = {f"tables.{name}": places for name, places in change.rows().items()} | change.entries
        if change.alters_parameters:
            changed[PARAMETERS] = np.zeros(1, np.int64)
        return [Stamping(changed, self.stamp_for(change.version.settle()), self._with_peaks, self._arrays_for)]

    def changed_since(self, since: str, now: Version) -> defaultdict[str, Array]:
        """By name, the places that changed after that version."""
        if not now.includes(since):
            raise ValueError(f"version {since} did not lead to this model's version, {now}; export the whole model")
        if (number := parse(since)[1]) < self.start:
            raise ValueError(f"version {since} is from before changes were tracked; export the whole model")
        changed = {name: self._later_than(number - self.start, name) for name in list(self.stamps)}
        return defaultdict(partial(np.empty, 0, np.int64), changed)

"""Decides which ids get rows in a vocabulary, and which lose them.

Rows are ordered by the time at which they were last seen, and then by the call. To find victims, the boundary of the
oldest quarter is computed once, and later calls go on with one pass over the rows until that quarter is used up.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, pairwise
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .._checks import require
from .._checks.brevity import shown
from .._checks.coerce import Array
from .._native.runtime.arrays import aligned_empty
from ..batch import Batch, id_map
from ..batch.jagged import kind_codes
from .changes import KINDS, Action, Change, check_texts, checked_edit, checked_vector, flat_int64
from .kernels import RemapKernel
from .known_ids import Texts
from .remap import Unknown
from .vocabulary_core import Edit, Sighting, Store, Usage, tally_unknown
from .vocabulary_lookup import check_kinds

FEWEST_BUCKETS = 1024  # so that a small vocabulary still remembers the ids of a few batches

Search = tuple[float, int, int, int]  # as `Usage.search`


class Plan(NamedTuple):
    """What one call would do. The fields after `new_ids` are for `Admissions.stage`."""

    batches: list[Batch]  # for each part, the rows that it would have after the change
    unknown: list[int]  # for each part, how many of its ids would still have no row
    new_rows: Array
    new_ids: Array  # int64 bits, in order of first appearance
    form: str  # "text" also stands for "bytes", which only the texts can tell
    now: float
    seen_rows: Array
    waiting_ids: Array
    waiting_counts: Array
    search: Search
    store: Store
    made_at: int


def _checked_time(time: Any, what: str) -> float:
    if isinstance(time, bool) or not isinstance(time, Real):
        raise TypeError(f"{what} must be an int or a float, not {shown(time)}")
    if isinstance(time, Integral):
        return require.whole_number(int(time), what, -(2**63), 2**64 - 1)
    if not math.isfinite(time):
        raise ValueError(f"{what} must be finite, not {time}")
    return float(time)


def _form_of(part: Batch) -> str:
    if (codes := kind_codes(part)) is not None:
        return ("signed", "unsigned", "text")[codes[0]]
    return "unsigned" if part.ids.dtype == np.uint64 else "signed"


def _check_parts(parts: Sequence[Batch], store: Store) -> None:
    for part in parts:
        if not isinstance(part, Batch) or len(part.keys) != 1:
            raise TypeError(f"each part must be a Batch of one key, not {shown(part)}")
        check_kinds(part, store)
    if store.form:
        return
    keys = {KINDS[_form_of(part)]: shown(part.keys[0]) for part in parts if len(part.ids)}
    if len(keys) > 1:
        raise TypeError(f"{keys['text']} holds text and {keys['id']} holds integers, but a Vocabulary takes one kind")


class Admissions:
    """The policy of one vocabulary. Every action on its `Entries` keeps this state in step."""

    def __init__(self, store: Store, min_count: int, unknown: Unknown) -> None:
        self._store, self._min_count, self._unknown = store, min_count, unknown
        self._unknown_rows = RemapKernel([(id_map.empty(0), unknown, None)])
        buckets = 0 if min_count == 1 else max(FEWEST_BUCKETS, store.capacity // 2)
        last_seen, counts = (aligned_empty(shape, np.dtype(np.int64)) for shape in [(store.capacity, 2), (buckets, 8)])
        last_seen[:] = counts[:] = 0
        self._usage = store.attach(Usage(last_seen, counts))
        self._latest_step = np.zeros(1, np.int64)  # the last time that was a trainer's count of steps

    def arrays(self) -> dict[str, Array]:
        """All of its state, as int64 arrays that may be overwritten in place, after the entries have been restored."""
        usage = self._usage
        return {
            "last_seen": usage.last_seen,
            "counts": usage.counts,
            "progress": usage.progress,
            "latest_step": self._latest_step,
        }

    @contextmanager
    def at_step(self, steps: int) -> Iterator[None]:
        """Wrap a call whose time is `steps`. A new trainer counts from 0 again, so the stored times are shifted."""
        if (change := steps - int(self._latest_step[0])) < 0:
            self._usage.shift_times(change, self._store.occupied)
            self._latest_step[0] = steps
        yield
        self._latest_step[0] = steps

    def plan(self, parts: Sequence[Batch], now: float, counted: Sequence[bool | Array] | None = None) -> Plan:
        """What the ids of one call would do. Nothing changes.

        Args:
            parts: A batch of one key for each feature behind the vocabulary.
            now: The user's clock. A time before a row's last sighting leaves that row's time as it is.
            counted: For each part, or each of its ids, whether that counts as a sighting. By default, all do.
        """
        store, now = self._store, _checked_time(now, "now")
        _check_parts(parts, store)
        sizes = [len(part.ids) for part in parts]
        bounds = list(pairwise(accumulate(sizes, initial=0)))
        bits = np.concatenate([part.ids for part in parts] or [np.empty(0)], dtype=np.int64, casting="unsafe")
        if counted is not None and len(counted) != len(parts):
            raise ValueError(f"there are {len(parts)} parts, but counted has {len(counted)} values")
        is_sighting = None
        if counted is not None and any(its is not True for its in counted):
            is_sighting = np.concatenate(list(map(np.broadcast_to, counted, sizes)))

        made_at, seen_rows = store.actions, store.rows_of(bits)
        positions, places, strangers, sightings = tally_unknown(bits, seen_rows, is_sighting)
        totals, waiting = self._usage.totals(strangers, sightings), sightings > 0
        ready = np.flatnonzero(waiting & (totals >= self._min_count))
        new_rows, search = self._rows_for(len(ready), seen_rows)
        admitted = ready[: len(new_rows)]
        waiting[admitted] = False

        given, rows = np.full(len(strangers), -1), seen_rows.copy()
        given[admitted] = new_rows
        rows[positions] = given[places]
        if len(admitted) == len(strangers):
            unknown = [0] * len(parts)
        else:
            unknown = [int(np.count_nonzero(rows[start:stop] < 0)) for start, stop in bounds]
        new_ids = strangers[admitted]
        return Plan(
            batches=[
                self._batch_of(part, bits[start:stop], rows[start:stop], missing)
                for part, (start, stop), missing in zip(parts, bounds, unknown, strict=True)
            ],
            unknown=unknown,
            new_rows=new_rows,
            new_ids=new_ids,
            form=self._form_after(parts, new_ids),
            now=now,
            seen_rows=seen_rows,
            waiting_ids=strangers[waiting],
            waiting_counts=np.minimum(totals[waiting], self._min_count),
            search=search,
            store=store,
            made_at=made_at,
        )

    def _form_after(self, parts: Sequence[Batch], new_ids: Array) -> str:
        """Integers read the same signed or unsigned until one has its top bit set, so the first such id decides."""
        form = self._store.form
        if not len(new_ids) or KINDS[form] == "text" or self._store.high_ids:
            return form
        if form and new_ids.min() >= 0:
            return form
        deciding = new_ids[np.argmax(new_ids < 0)]
        return _form_of(next(part for part in parts if (part.ids.astype(np.int64, copy=False) == deciding).any()))

    def _batch_of(self, part: Batch, bits: Array, rows: Array, missing: int) -> Batch:
        """The part with `rows` for its ids, of which `missing` are negative."""
        if missing and self._unknown == "raise":
            known, places = id_map.distinct(bits[rows >= 0])
            table = id_map.empty(len(known))
            table.add(known, places)
            RemapKernel([(table, "raise", None)])(part)  # raises, naming the sample and the id
        if missing and not isinstance(self._unknown, str):
            rows[rows < 0] = self._unknown_rows(Batch(part.keys, bits[rows < 0], [0, missing])).ids
        weights = None if part.weights is None else part.weights.copy()
        batch = Batch(part.keys, rows, part.offsets.astype(np.int64), weights)
        return batch.keep(rows >= 0) if missing and self._unknown == "drop" else batch

    def _rows_for(self, wanted: int, spared: Array) -> tuple[Array, Search]:
        """Up to `wanted` rows for new ids, none of them `spared`, and the search as it would then stand."""
        store, usage = self._store, self._usage
        free = store.free_rows(wanted)
        if not (wanted := min(wanted - len(free), store.count)):
            return free, usage.search
        victims, search = usage.victims(usage.search, wanted, spared, store.occupied)
        if len(victims) < wanted and wanted <= store.count // 4:
            quarter = self._search_of_oldest(store.count // 4, store.occupied != 0)
            victims, search = usage.victims(quarter, wanted, spared, store.occupied)
        if len(victims) < wanted:  # the quarter is not enough, so exactly the oldest go
            eligible = store.occupied != 0
            eligible[spared[spared >= 0]] = False
            victims, search = usage.victims(self._search_of_oldest(wanted, eligible), wanted, spared, store.occupied)
            search = (*search[:3], store.capacity)
        return np.concatenate([free, victims]), search

    def _search_of_oldest(self, count: int, eligible: Array) -> Search:
        """A new pass over the `count` oldest of the eligible rows. Of rows that tie, the lowest come first."""
        last_seen = self._usage.last_seen
        times = np.where(eligible, last_seen[:, 0].view(np.float64), np.inf)
        time = np.partition(times, count - 1)[count - 1]
        if not np.isfinite(time):  # fewer rows are eligible, so all of them go
            return math.inf, 0, 0, 0
        tied, count = np.flatnonzero(times == time), count - int(np.count_nonzero(times < time))
        orders = last_seen[tied, 1]
        order = np.partition(orders, count - 1)[count - 1]
        last_tie = tied[orders == order][count - int(np.count_nonzero(orders < order)) - 1]
        return float(time), int(order), int(last_tie), 0

    def stage(self, plan: Plan, texts: Texts | None) -> Action:
        """The action that carries out a plan. `texts` are those of `plan.new_ids`, or None for integers."""
        store, form, count = self._store, plan.form, len(plan.new_ids)
        if plan.store is not store or plan.made_at != store.actions:
            raise ValueError("this plan was made for another vocabulary, or before this one last changed")
        occupied, data, offsets = np.ones(count, bool), None, None
        if count and KINDS[form] == "text":
            if texts is None:
                raise TypeError("a Vocabulary of strings needs the text of each id that it admits")
            form = store.form or ("bytes" if texts.binary else "text")
            data = checked_vector(texts.data, "text", np.uint8)
            offsets = checked_vector(texts.offsets, "text_offsets", np.int64, count + 1)
            check_texts(Texts(data, offsets, form == "bytes"), plan.new_ids, plan.new_rows, occupied)
        elif count and texts is not None:
            raise TypeError("a Vocabulary of integers cannot take text")
        edit = Edit(store, plan.new_rows, occupied, plan.new_ids, data, offsets, form)
        return Sighting(edit, plan.now, plan.search, plan.seen_rows, plan.waiting_ids, plan.waiting_counts)

    def seen_before(self, time: float) -> Array:
        """The rows whose ids were last seen before `time`. Ids that were loaded count as seen in the first call."""
        infinite = isinstance(time, float) and math.isinf(time)
        return self._usage.seen_before(time if infinite else _checked_time(time, "the time"), self._store.occupied)

    def stage_free(self, rows: ArrayLike, forgotten_bits: ArrayLike | None = None) -> Action:
        """The action that frees these rows, and erases any counts of the forgotten ids."""
        uncounted = None if forgotten_bits is None else flat_int64(forgotten_bits, "the forgotten ids")
        return checked_edit(self._store, Change.freeing(rows), uncounted)

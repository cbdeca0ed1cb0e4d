"""A `Vocabulary`'s policy: which ids get rows, and which lose them.

Rows are ordered by the time at which they were last seen, and then by the call. To find victims, a boundary within the
oldest quarter is computed once, and later calls go on with one pass over the rows for as long as that finds enough.
A large vocabulary takes the boundary from a sample of its rows, so that no call takes time in proportion to its size.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from numbers import Integral, Real
from operator import setitem
from typing import Any, NamedTuple

import numpy as np

from .._checks import require
from .._checks.brevity import shown
from .._checks.coerce import Array
from .._native.runtime.pages import zeros_on_huge_pages
from .._system.files import private_copy
from .._system.room import with_room
from ..batch import Batch, id_map
from ..tables.held import Action
from .entries import Entries, Staged
from .id_store import Store, Usage
from .known_ids import RawIds, bits_of, picked
from .listings import Listing

FEWEST_BUCKETS = 1024  # so that a small vocabulary still remembers the ids of a few batches
FEWEST_BUCKETS_WHILE_GROWING = 2**15  # its size says nothing yet of how many ids are to come
WAYS = 5  # the ids in a bucket, as in id_usage.pxi
NO_CLOCK, UNSTATED_CLOCK, STEP_CLOCK, USER_CLOCK = range(4)  # release 0.2.0 did not store which clock it was on

SAMPLED_ROWS = 4096  # the oldest sixth of so many passes the true quarter by chance less than once in 10**30
ROWS_FOR_EACH_VICTIM = 64  # a pass that finds fewer victims than this has left the old rows behind
MOST_FRESH_STARTS = 8

Search = tuple[float, int, int, int]  # as `Usage.search`
NO_SEARCH = (0.0, 0, 0, 2**62)  # a pass that is over
_NOTHING = np.empty(0, np.int64)


class Time(NamedTuple):
    clock: int
    value: float


class Plan(NamedTuple):
    """What the ids of one call would do."""

    rows: Array  # of each id afterwards, or -1
    new_ids: Array  # int64 bits, in order of first appearance
    new_rows: Array
    known_rows: Array  # of each id before, or -1
    waiting_ids: Array
    waiting_counts: Array
    search: Search


def checked_time(time: Any, what: str) -> float:
    if isinstance(time, bool) or not isinstance(time, Real):
        raise TypeError(f"{what} must be an int or a float, not {shown(time)}")
    if isinstance(time, Integral):
        return require.whole_number(int(time), what, -(2**63), 2**64 - 1)
    if not math.isfinite(time):
        raise ValueError(f"{what} must be finite, not {time}")
    return float(time)


def upgrade_clock(arrays: Mapping[str, Array], trainer_steps: int) -> None:
    """In restored `Admissions.arrays`, state what release 0.2.0 left open. It stored the steps at the last call."""
    usage, steps = Usage(arrays["last_seen"], arrays["counts"], arrays["progress"]), arrays["latest_step"]
    if usage.clock == UNSTATED_CLOCK:
        usage.clock = STEP_CLOCK if usage.latest == steps[0] else USER_CLOCK
    steps[0] = max(steps[0], trainer_steps)


class Admissions(Entries):
    """Entry `i` has row `i`. The rows below `first_row` are for unknown ids; without a capacity, entries are added."""

    def __init__(self, store: Store, capacity: int | None, first_row: int, min_count: int) -> None:
        super().__init__(store)
        self.capacity, self.first_row, self._min_count = capacity, first_row, min_count
        self._steps = np.zeros(1, np.int64)  # that the model has made
        self._usage: Usage | None = None  # it is made on first use, so a server never pays for it

    def _bucket_count(self, size: int) -> int:
        if self._min_count == 1:
            return 0
        if self.capacity is None:
            return max(FEWEST_BUCKETS_WHILE_GROWING, 1 << size.bit_length() >> 1)
        return max(FEWEST_BUCKETS, self.capacity // 2)

    def _usage_for(self, rows: int = 0) -> Usage:
        """The record of use, with room for this many rows. Making room changes nothing that it holds."""
        usage, size, int64 = self._usage, self.store.size, np.dtype(np.int64)
        if usage is None:
            usage = Usage(np.zeros((0, 2), int64), np.zeros((0, 8), int64), np.zeros(8, int64))
            usage.go_on_from(NO_SEARCH)
        if len(usage.last_seen) < (rows := max(rows, size)):
            usage = Usage(with_room(usage.last_seen, rows), usage.counts, usage.progress)
        if len(old := usage.counts) < (buckets := self._bucket_count(size)):
            usage = Usage(usage.last_seen, zeros_on_huge_pages((buckets, 8), int64), usage.progress)
            ids, counts = old[:, WAYS - 1 :: -1], old[:, WAYS:].view(np.int32)[:, WAYS - 1 :: -1]  # the oldest first
            usage.set_counts(ids[counts > 0], counts[counts > 0].astype(int64))
        self._usage = usage
        return usage

    def arrays(self) -> dict[str, Array]:
        """All of the policy's state, as int64 arrays that may be overwritten in place."""
        (usage := self._usage_for()).forget_floors()
        last_seen = usage.last_seen[: self.store.size]
        return {"last_seen": last_seen, "counts": usage.counts, "progress": usage.progress, "latest_step": self._steps}

    def stage_arrays(self, arrays: Mapping[str, Array], trainer_steps: int) -> list[Action]:
        """The actions that replace `arrays()`, perhaps with those of another number of entries."""
        copies = {name: private_copy(array) for name, array in arrays.items()}
        if len(copies["counts"]) != self._bucket_count(len(copies["last_seen"])):
            raise ValueError(f"{len(copies['last_seen'])} rows cannot have {len(copies['counts'])} buckets of counts")
        upgrade_clock(copies, trainer_steps)
        usage = Usage(copies["last_seen"], copies["counts"], copies["progress"])
        return [partial(setattr, self, "_usage", usage), partial(setitem, self._steps, ..., copies["latest_step"])]

    @property
    def clock(self) -> int:
        return NO_CLOCK if self._usage is None else self._usage.clock

    def now(self) -> Time:
        """The time of a call that states none."""
        return Time(self.clock, self._usage_for().latest if self.clock == USER_CLOCK else int(self._steps[0]))

    def time_of_call(self, now: float | None) -> Time:
        """The time of a `prepare`, the first of which chooses the clock."""
        if now is None:
            return self.now()._replace(clock=self.clock or STEP_CLOCK)
        if self.clock == STEP_CLOCK:
            raise ValueError("its clock counts steps, since its first prepare had no now; give now from the start")
        return Time(USER_CLOCK, now)

    def stage_step(self, rows: Array) -> list[Action]:
        """Count a step that trains these rows. On the clock of steps, that is a sighting of their ids."""
        count = partial(setitem, self._steps, 0, self._steps[0] + 1)
        if self.clock != STEP_CLOCK or not len(rows):
            return [count]
        return [partial(self._usage_for().see, int(self._steps[0]), rows, _NOTHING), count]

    def stage_sighting(self, known: Sequence[Batch], now: float | None) -> Action | None:
        """All that a call changes if it has only these known rows; or None if it must start or refuse a clock."""
        usage = self._usage
        if usage is None or not (usage.clock == USER_CLOCK or (usage.clock == STEP_CLOCK and now is None)):
            return None
        if now is None:
            now = usage.latest if usage.clock == USER_CLOCK else self._steps.item()
        rows = known[0].ids if len(known) == 1 else np.concatenate([part.ids for part in known])
        return partial(usage.see, now, rows, _NOTHING)

    def plan(self, bits: Array, is_sighting: Array | bool, min_count: int | None = None) -> Plan:
        """What these ids would do in one call. Only sightings count towards admission. Nothing changes."""
        known_rows, min_count = self.rows_of(bits), min_count or self._min_count
        positions = np.flatnonzero(known_rows < 0)
        strangers, places = id_map.distinct(bits[positions])
        sightings = np.bincount(places[np.broadcast_to(is_sighting, bits.shape)[positions]], minlength=len(strangers))
        totals, waiting = self._usage_for().totals(strangers, sightings), sightings > 0
        ready = np.flatnonzero(waiting & (totals >= min_count))
        new_rows, search = self._rows_for(len(ready), known_rows)
        admitted = ready[: len(new_rows)]
        waiting[admitted] = False
        given, rows = np.full(len(strangers), -1), known_rows.copy()
        given[admitted] = new_rows
        rows[positions] = given[places]
        counts = np.minimum(totals[waiting], min_count)
        return Plan(rows, strangers[admitted], new_rows, known_rows, strangers[waiting], counts, search)

    def _rows_for(self, wanted: int, spared: Array) -> tuple[Array, Search]:
        """Up to `wanted` rows for new ids, none of them `spared`, and the search as it would then stand."""
        store, usage = self.store, self._usage_for()
        free = store.free_places(wanted, self.first_row)
        if self.capacity is None:
            return np.concatenate([free, store.size + np.arange(wanted - len(free))]), usage.search
        if not (wanted := min(wanted - len(free), store.count)):
            return free, usage.search
        occupied = self.occupied()
        reach = 4 * SAMPLED_ROWS + ROWS_FOR_EACH_VICTIM * wanted
        for search in self._searches(wanted, occupied):
            victims, search = usage.victims(search, wanted, spared, occupied, reach)
            if len(victims) == wanted:
                return np.concatenate([free, victims]), search
        eligible = occupied != 0  # the quarter is not enough, so exactly the oldest go
        eligible[spared[spared >= 0]] = False
        search = self._search_of_oldest(wanted, np.flatnonzero(eligible))[0]
        return np.concatenate([free, usage.victims(search, wanted, spared, occupied, store.size)[0]]), NO_SEARCH

    def _searches(self, wanted: int, occupied: Array) -> Iterator[Search]:
        """Passes to try: the one under way, and then new ones, which in a large vocabulary start at an old row."""
        usage, size = self._usage_for(), self.store.size
        yield usage.search
        if wanted > self.store.count // 4:
            return
        if size <= 4 * SAMPLED_ROWS:
            yield self._search_of_oldest(self.store.count // 4, np.flatnonzero(occupied))[0]
            return
        # Steps of the golden ratio spread evenly over any pattern of rows, and are the same in every process.
        fractions = (np.arange(SAMPLED_ROWS) + usage.calls % 2**20 * SAMPLED_ROWS) * 0.6180339887498949 % 1
        sample = np.unique((fractions * size).astype(np.int64))
        sample = sample[occupied[sample] != 0]
        (*boundary, _), old = self._search_of_oldest(len(sample) // 6, sample)
        old = np.roll(old, -np.searchsorted(old, usage.search[3]))
        for row in old[:: len(old) // MOST_FRESH_STARTS + 1].tolist():
            yield (*boundary, row)  # type: ignore[misc]

    def _search_of_oldest(self, count: int, rows: Array) -> tuple[Search, Array]:
        """A new pass that ends with the `count` oldest of these rising rows, and those rows. Of ties, low rows go."""
        if not 0 < count <= len(rows):
            return (math.inf, 0, 0, 0), rows[:0]
        last_seen = self._usage_for().last_seen[rows]
        times, orders = last_seen[:, 0].view(np.float64), last_seen[:, 1]
        is_old = times < (time := np.partition(times, count - 1)[count - 1])
        tied = times == time
        order = np.partition(orders[tied], place := count - np.count_nonzero(is_old) - 1)[place]
        is_old |= tied & (orders < order)
        ties = np.flatnonzero(tied & (orders == order))[: count - np.count_nonzero(is_old)]
        is_old[ties] = True
        return (float(time), int(order), int(rows[ties[-1]]), 0), rows[is_old]

    def stage_plan(self, plan: Plan, new_ids: RawIds, time: Time) -> Staged:
        """Carry out the latest plan. `new_ids` are `plan.new_ids` in their raw form."""
        edit, actions, stamp = self.stage_new_ids(plan.new_rows, new_ids, plan.new_rows)
        usage, search = self._usage_for(edit.size), plan.search
        # If the clock went back, rows that were free would now join the pass, which might then exceed a quarter.
        if edit.admitted > len(edit.freed_rows) and search[0] > time.value:
            search = NO_SEARCH
        actions += [partial(usage.go_on_from, search)]
        if time.clock != usage.clock:
            actions += [partial(usage.start_clock, *time, self.occupied()), partial(usage.go_on_from, NO_SEARCH)]
        actions += [
            partial(usage.see, time.value, plan.known_rows, plan.new_rows),
            partial(usage.set_counts, plan.new_ids, None),
            partial(usage.set_counts, plan.waiting_ids, plan.waiting_counts),
        ]
        return Staged(edit, actions, stamp)

    def stage_assigned(self, ids: RawIds, table_end: int) -> tuple[Array, Staged]:
        plan = self.plan(np.ascontiguousarray(bits_of(ids)), True, min_count=1)
        if (plan.rows < 0).any():
            raise ValueError(f"{len(plan.rows):,} ids do not fit in a Vocabulary with the capacity {self.capacity:,}")
        return plan.rows, self.stage_plan(plan, picked(ids, np.flatnonzero(plan.known_rows < 0)), self.now())

    def stage(self, listing: Listing) -> Staged:
        """An id that arrives this way counts as seen now."""
        edit, actions, stamp = super().stage(listing)
        if edit.size > (self.capacity or edit.size) or not np.array_equal(listing.places, listing.rows):
            raise ValueError(f"it has entries that are not those of a Vocabulary of {self.store.size:,} rows")
        if self._usage is not None and len(edit.places):
            usage, arrives = self._usage_for(edit.size), listing.occupied & np.isin(listing.places, edit.places)
            actions += [
                partial(setitem, usage.last_seen, edit.places, 0),
                partial(usage.see, self.now().value, _NOTHING, listing.places[arrives]),
                partial(usage.set_counts, listing.ids[arrives], None),
            ]
        return Staged(edit, actions, stamp)

    def stage_forgetting(self, bits: Array) -> Staged:
        edit, actions, stamp = super().stage_forgetting(bits)
        return Staged(edit, [*actions, partial(self._usage_for().set_counts, np.array(bits, np.int64), None)], stamp)

    def stage_expiry(self, before: float) -> Staged:
        """Free the rows whose ids were last seen before this time."""
        if self.clock == STEP_CLOCK and self._steps[0] + 1 < before < math.inf:
            raise ValueError(
                f"its clock counts steps and stands at {self._steps[0]}, so {before} is on another clock; "
                "to use your own, give now to prepare from the start"
            )
        rows = self._usage_for().seen_before(before, self.store.occupied, self.store.size)
        return self.stage(Listing.freeing(rows, rows))

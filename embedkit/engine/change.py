"""A change to a model while it is staged. Nothing that a reader can see happens until the model commits it."""

from collections.abc import Collection
from functools import partial
from operator import setitem
from typing import TYPE_CHECKING, Protocol

import numpy as np

from .._checks.brevity import shown
from .._checks.coerce import Array
from ..plugins.protocols import Training, label
from ..processors.entries import Staged
from ..tables.held import Action
from ..tables.memory import writable_with
from ..tables.records import Lists
from ..tables.table import Table, handovers_of, held_rows, limited
from .claims import has_claims, is_claimed_by_another
from .live import Live
from .request import outdatings, processor_swaps, table_moves
from .states import becoming

if TYPE_CHECKING:
    from .model import Model
    from .versions import VersionCell

# Saving refuses a trained table with a value this large. A run that diverges is stopped by the bound on gradients while
# its rows are still finite: at 1e14 under a squared error, but from 1e4 under a dot product, whose gradient is cubic.
# One bad batch meets the same bound, so only a refused step and such values together show that a run has been stopped.
DIVERGED, DIVERGED_AFTER_REFUSAL = 1e12, 1e4


class Listener(Protocol):
    """Something that keeps its own record of a model's rows, such as the tracker of changes or an optimizer's state."""

    def stage(self, change: "Change") -> list[Action]:
        """The actions that keep it in step. They become part of the commit."""


class Change:
    """The actions of one commit, and what they do. Rows are told to listeners by their places: see `HeldRows`."""

    def __init__(self, model: "Model") -> None:
        self.model = model
        self.actions: list[Action] = []
        self.afterwards: list[Action] = []  # a listener's, which must follow all the others
        self.alters_answers = False  # if not, as when only counts and times change, the version stays
        self.whole = True  # whether lookups must see all of it or none. A step does not ask that, to be quick
        self.version: VersionCell | None = None  # the one that it leads to
        self.fresh: dict[str, Array] = {}  # by table, the rows whose optimizer state starts afresh
        self.entries: dict[str, Array] = {}  # by their names in a tracker, the entries and records that change
        self.alters_parameters = False
        self._rows: dict[str, Array] = {}
        self._training: Training | None = None
        self._moved: dict[str, Table] = {}  # by name, the tables that the model's own will become

    def rows(self) -> dict[str, Array]:
        """By table, the rows that change. A row may be named twice."""
        if self._training is not None and not hasattr(self._training, "touched"):
            raise TypeError(
                f"the backend {self.model.backend_name} does not say which rows it trains; give it touched()"
            )
        return self._rows if self._training is None else dict(self._training.touched())

    def table(self, name: str) -> Table:
        """The table as the change leaves its shape."""
        return self._moved.get(name, self.model.tables[name])

    def _require_own(self, table: str) -> None:
        if is_claimed_by_another(self.model.tables[table], self.model):
            raise ValueError(
                f"another engine tracks or indexes table {shown(table)}, and would miss this change; "
                "change it through that engine, or copy it with astype"
            )

    def _note(self, notes: dict[str, Array], table: str, rows: Array) -> None:
        places = held_rows(self.table(table)).places_of(rows)
        notes[table] = np.concatenate([notes[table], places]) if table in notes else places

    def make_writable(self, table: str, rows: int = 0) -> None:
        """Make sure that the table can be written, and has at least this many rows. New rows are zeros."""
        self._require_own(table)
        old = self.table(table)
        if rows > old.rows:
            self.model.require_growth(f"table {shown(table)}")
        if self.model.peers.whole_tables and (moved := writable_with(old, rows)) is not old:
            self._moved[table] = moved
            self.actions += [*becoming(self.model.tables[table], moved), table_moves.advance]
            self._note(self._rows, table, np.arange(old.rows, moved.rows))

    def write(self, table: str, rows: Array, stored: Array) -> None:
        """Replace distinct rows with values in the table's format. Grow the table first, if it must grow."""
        if len(rows):
            self.make_writable(table)
            self.actions += held_rows(self.table(table)).stage(rows, stored)
            self._note(self._rows, table, rows)
            self.alters_answers = True

    def start_afresh(self, table: str, rows: Array) -> None:
        if len(rows):
            self._note(self.fresh, table, rows)

    def train(self, tables: Collection[str], training: Training, step: int, seed: int) -> None:
        """Add the update of these tables from the gradient that a backend holds."""
        for table in tables if has_claims() else ():
            self._require_own(table)
        try:
            self.actions.append(training.stage(step, seed))
        except ValueError:
            for table in tables:
                limited(self.model.tables[table], DIVERGED_AFTER_REFUSAL)
            raise
        for table in tables:
            limited(self.model.tables[table], DIVERGED)
        self._training, self.alters_answers, self.whole = training, True, False

    def require_own_processor(self, processor: object, feature: str) -> None:
        if is_claimed_by_another(processor, self.model):
            raise ValueError(
                f"the {label(processor)} of feature {shown(feature)} is also in another engine, which would "
                "not follow a change to it; drop that engine, or make it with select, astype or copy.deepcopy"
            )

    def _hand_over(self, live: Live) -> None:
        """Outdate the prepared batches and the indexes that were made while its rows had other ids."""
        counts = [handovers_of(self.model.tables[table]) for table in live.tables]
        self.actions += [outdatings.advance, *(partial(setitem, count, 0, count[0] + 1) for count in counts)]

    def write_records(self, name: str, rows: Array, lists: Lists) -> None:
        if len(rows):
            self.actions.append(self.model.records[name].stage(rows, lists))
            self.entries[f"records.{name}"] = np.concatenate([self.entries.get(f"records.{name}", rows[:0]), rows])
            self.alters_answers = True

    def _erase_records(self, live: Live, rows: Array) -> None:
        for name, records in self.model.records.items():
            if records.table in live.tables:
                self.write_records(name, rows, Lists(np.zeros(len(rows) + 1, np.int64), np.empty(0, np.int32)))

    def edit(self, live: Live, staged: Staged) -> None:
        """Add a change to an id map. Its tables grow to hold its new rows."""
        self.actions += staged.actions
        if len(staged.edit.places):
            self.require_own_processor(live.processor, live.features[0])
            self.entries[live.name], self.alters_answers = staged.edit.places, True
            if len(staged.edit.freed_rows):
                self._hand_over(live)
                self._erase_records(live, staged.edit.freed_rows)
            for table in live.tables:
                if staged.edit.largest_row > live.entries.store.largest_row:
                    self.make_writable(table, staged.edit.largest_row + 1)

    def set_parameter(self, array: Array, values: Array) -> None:
        self.learn(partial(setitem, array, ..., values))

    def learn(self, action: Action) -> None:
        """Add an action that changes learned parameters."""
        self.actions += [action, outdatings.advance]
        self.alters_answers = self.alters_parameters = True

    def replace(self, processor: object, successor: object) -> None:
        """Give a processor the state of another of its class."""
        self.actions += [*becoming(processor, successor), processor_swaps.advance, outdatings.advance]
        self.alters_answers = True
        for live in self.model.id_maps:
            if live.processor is processor:
                self._hand_over(live)

"""The optimizers' state for each row, kept in step with the tables."""

from collections.abc import Mapping
from functools import partial
from operator import setitem

from .._checks.coerce import Array
from .._system.room import roomier
from ..engine.change import Change
from ..plugins.optimizing import initial_state
from ..plugins.protocols import Optimizer
from ..tables.held import Action
from ..tables.table import Table, held_rows

State = Mapping[str, Array]


class RowStates:
    """Listens to a model: a row that changes hands starts afresh. A table that grows finds fresh state waiting."""

    def __init__(
        self, optimizers: Mapping[str, Optimizer], tables: Mapping[str, Table], state: Mapping[str, State]
    ) -> None:
        self._optimizers, self._tables, self._rooms = optimizers, tables, dict(state)
        self.moves = 0  # how often arrays have been replaced with longer ones

    def of(self, table: str, rows: int | None = None) -> dict[str, Array]:
        """The state of the table's first rows, by default of all that this process owns."""
        rows, room = held_rows(self._tables[table]).count if rows is None else rows, self._rooms[table]
        if room and (length := len(next(iter(room.values())))) < rows:
            longer = initial_state(self._optimizers[table], roomier(length, rows), self._tables[table].dim)
            for name, array in room.items():
                longer[name][:length] = array
            self.moves += 1  # first, so that an interrupt cannot leave a backend training the old arrays
            self._rooms[table] = room = longer
        return {name: array[:rows] for name, array in room.items()}

    def stage(self, change: Change) -> list[Action]:
        actions: list[Action] = []
        for table, places in change.fresh.items():
            if table in self._optimizers and self._rooms[table]:
                state = self.of(table, held_rows(change.table(table)).count)
                fresh = initial_state(self._optimizers[table], 1, self._tables[table].dim)
                actions += [partial(setitem, state[name], places, first) for name, first in fresh.items()]
        return actions

"""An index that follows a model. A commit only notes the rows that it changed, and the next search codes them again."""

from functools import partial
from threading import Lock

import numpy as np

from .._native.drivers.indexing import RowCodes, StaleRows
from .._native.runtime.forks import PerProcess
from ..tables.held import Action
from ..tables.table import Table, storage_of
from .change import Change

ROWS_SCANNED_FOR_ONE_CODED = 32  # in the same time
FEWEST_CODED_AT_ONCE = 4096


class FollowingIndex:
    def __init__(self, table: Table, codes: RowCodes) -> None:
        self._table, self._codes, self._stale = table, codes, StaleRows()
        self._lock = PerProcess(Lock)

    def stage(self, change: Change) -> list[Action]:
        if (rows := change.rows().get(self._table.name)) is not None:
            self._stale.make_room(change.table(self._table.name).rows)
            # After the rows have been written, or a search could code the old values and take that as done.
            change.afterwards.append(partial(self._stale.add, np.ascontiguousarray(rows, np.int64)))
        return []

    def codes(self) -> RowCodes | None:
        """The codes of the table as it is, or None if this search must scan it.

        One search spends no longer on coding than a scan takes. So a large change is made up for over several, and
        a search that finds another at it scans.
        """
        most = max(self._table.rows // ROWS_SCANNED_FOR_ONE_CODED, FEWEST_CODED_AT_ONCE)
        if len(self._stale) and not self._lock.get().locked():
            self._code(most)
        return None if len(self._stale) else self._codes

    def _code(self, most: int) -> None:
        with self._lock.get():
            if len(rows := self._stale.take(most)):
                block = storage_of(self._table).block  # only now, since the commit may have moved the table
                self._codes = self._codes.with_room(len(block.array))
                self._codes.recode(block, rows)
                self._stale.done()

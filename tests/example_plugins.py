"""Plugins in plain Python, written from the manual alone. They must get all that the built-ins get."""

import numpy as np

import embedkit as ek


class SortedIds:
    """Maps integer ids to rows by bisection. Its index is the order of its ids."""

    pure = True
    takes_kinds = ("id",)
    indexes_built = 0

    def __init__(self, ids, rows=None, order=None):
        self.ids = np.asarray(ids, np.int64)
        self.rows = np.arange(len(self.ids)) if rows is None else rows
        SortedIds.indexes_built += order is None
        self.order = np.argsort(self.ids) if order is None else order

    def _places(self, batch):
        return self.order[np.searchsorted(self.ids, batch.ids, sorter=self.order) % len(self.ids)]

    def known_mask(self, batch):
        return self.ids[self._places(batch)] == batch.ids

    def __call__(self, batch):
        known = batch.keep(self.known_mask(batch))
        return known.replace(ids=self.rows[self._places(known)])

    @property
    def table_rows(self):
        return int(self.rows.max()) + 1

    def ids_of(self, rows):
        by_row = dict(zip(self.rows.tolist(), self.ids.tolist(), strict=True))
        if missing := set(np.ravel(rows).tolist()) - by_row.keys():
            raise IndexError(f"row {missing.pop()} has no id")
        return np.array([by_row[row] for row in np.ravel(rows).tolist()], np.int64).reshape(np.shape(rows))

    def row_mask(self):
        return np.isin(np.arange(self.table_rows), self.rows)

    def with_ids(self, ids, rows):
        new = ~np.isin(ids, self.ids)
        return type(self)(np.concatenate([self.ids, ids[new]]), np.concatenate([self.rows, rows[new]]))

    def state(self):
        return ek.ProcessorState("sorted_ids", {}, {"ids": self.ids, "rows": self.rows})

    def index_arrays(self):
        return {"order": self.order}


class Shifted:
    """Adds a number to each id. `calls` counts the calls of the class's instances, merged or not."""

    pure = True
    calls = 0

    def __init__(self, by):
        self.by = np.array(by, ndmin=1)

    def __call__(self, batch):
        Shifted.calls += 1
        shifts = np.broadcast_to(self.by, len(batch.keys)).repeat(batch.size).repeat(batch.lengths)
        return batch.replace(ids=batch.ids + shifts.astype(batch.ids.dtype))

    @classmethod
    def merged(cls, processors):
        return cls([processor.by[0] for processor in processors])


class Counting:
    """Weighs an id by one more than how often it has been observed, in a table of 64 counts."""

    pure = keeps_ids = True

    def __init__(self, counts=None, calls=0):
        self.counts, self.calls = np.zeros(64, np.int64) if counts is None else counts, calls

    def observe(self, batch):
        np.add.at(self.counts, batch.ids % 64, 1)
        self.calls += 1

    def __call__(self, batch):
        return batch.replace(
            weights=(1 + self.counts[batch.ids % 64]) * (1 if batch.weights is None else batch.weights)
        )

    def state(self):
        return ek.ProcessorState("counting", {"calls": self.calls}, {"counts": self.counts})


class Scale:
    """Its state changes only when a user sets `factor`."""

    keeps_ids = True

    def __init__(self, factor):
        self.factor = factor

    def __call__(self, batch):
        return batch.replace(weights=np.full(len(batch.ids), self.factor))

    def state(self):
        return ek.ProcessorState("scale", {"factor": self.factor})


class MergedScale(Scale):
    """Its merged form has a copy of `factor`."""

    @classmethod
    def merged(cls, processors):
        return Scale(processors[0].factor)

    def state(self):
        return ek.ProcessorState("merged_scale", {"factor": self.factor})


class Momentum:
    def __init__(self, lr, decay=0.5):
        self.lr, self.decay = lr, decay

    def initial_state(self, count, dim):
        return {"velocity": np.zeros((count, dim), np.float32), "visits": np.ones(count, np.float32)}

    def update(self, values, grads, state, step):
        state["visits"] += 1
        state["velocity"][...] = self.decay * state["velocity"] + grads
        values -= self.lr / step * state["velocity"] / state["visits"][:, None]

    def settings(self):
        return "momentum", {"lr": self.lr, "decay": self.decay}


@ek.hookimpl
def embedkit_processors():
    return {"sorted_ids": SortedIds, "counting": Counting, "scale": Scale, "merged_scale": MergedScale}


@ek.hookimpl
def embedkit_optimizers():
    return {"momentum": Momentum}

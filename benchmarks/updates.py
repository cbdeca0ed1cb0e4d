"""Engine.updated, against the copy that it cannot avoid."""

import statistics
from functools import partial

import numpy as np

import embedkit as ek

from .timing import Ratio, duration, race, verdict
from .workloads import M, random_table

ROWS, CHANGED, DIM = 5 * M, 1000, 64


def _copy(arrays):
    return [array.copy() for array in arrays]


def updates():
    table, rng = random_table("items", ROWS, DIM, "int8"), np.random.default_rng(0)
    known, vectors = rng.choice(ROWS, CHANGED, replace=False), rng.standard_normal((CHANGED, DIM), np.float32)
    half_new = np.concatenate([known[: CHANGED // 2], ROWS + np.arange(CHANGED // 2)])
    for kind, raw in [("integer", lambda ids: ids * 7919), ("text", lambda ids: [f"item-{i}" for i in ids.tolist()])]:
        remap = ek.processors.Remap(raw(np.arange(ROWS)))
        engine = ek.Engine([ek.Feature("item", table, processors=[remap])], threads=1)
        arrays = [table.data, *remap.state().arrays.values(), *remap.index_arrays().values()]
        for which, ids in [("all known", known), ("half of them new", half_new)]:
            update = partial(engine.updated, "item", raw(ids), vectors)
            np.testing.assert_allclose(update().lookup({"item": raw(ids)}), vectors, atol=0.03)
            times = race({"updated": [update], "copy": [partial(_copy, arrays)]}, rounds=5)
            cost = Ratio.of(times["updated"], times["copy"])
            yield {
                "Workload": f"{kind} ids, {which}",
                "Copy": duration(statistics.median(times["copy"])),
                "`updated`": duration(statistics.median(times["updated"])),
                "Cost": cost,
                "Target": verdict(cost.median, 2, at_most=True),
            }

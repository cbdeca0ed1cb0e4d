"""`Engine.recommend`, in raw ids, on a model that changes."""

import statistics
import tempfile
import threading
import time
from functools import partial
from pathlib import Path

import faiss
import numpy as np

import embedkit as ek
from embedkit.processors import Remap

from .timing import compared, duration, race, time_calls

ROWS, DIM, USERS = 500_000, 64, 128
faiss.omp_set_num_threads(1)


def _engine(rows, names):
    users = ek.Feature("user", ek.Table.random("users", USERS, DIM, std=1))
    items = ek.Feature("item", ek.Table.random("items", rows, DIM, std=1), processors=[Remap(names)])
    return ek.Engine([users, items], threads=1)


def _calls(engine, **options):
    return [partial(engine.recommend, {"user": [user]}, query="user", items="item", **options) for user in range(USERS)]


def _deltas(engine, names, folder, count):
    """The paths of deltas that each change 0.5% of the rows. The engine's first version is saved as "base"."""
    trainer, rng = ek.training.Trainer(engine, None, track_changes=True), np.random.default_rng(1)
    ek.save(engine, folder / "base")
    for number in range(count):
        since, rows = engine.version, rng.choice(ROWS, ROWS // 200, replace=False)
        trainer.assign("item", [names[row] for row in rows], rng.standard_normal((len(rows), DIM), np.float32))
        trainer.save_delta(folder / f"{number}", since)
    return [folder / f"{number}" for number in range(count)]


def in_raw_ids():
    rng, names = np.random.default_rng(0), [f"item-{row}" for row in range(ROWS)]
    with tempfile.TemporaryDirectory() as folder:
        deltas = _deltas(_engine(ROWS, names), names, Path(folder), 20)
        engine, changed = (ek.load(Path(folder, "base"), threads=1) for _ in range(2))
        engine.index("item")
        changed.index("item")
        for delta in deltas:
            changed.apply(delta)
            _calls(changed)[0]()
    seen, flat = [[names[row] for row in rng.integers(0, ROWS, 50)]], faiss.IndexFlatIP(DIM)
    flat.add(engine.tables["items"].data)
    queries, ours = engine.tables["users"].data[:, None], _calls(engine, exclude=seen)
    assert _calls(engine)[0]()[0] == [names[row] for row in flat.search(queries[0], 10)[1][0]]
    times = race({"measured": ours, "faiss": [partial(flat.search, query, 10) for query in queries]})
    yield compared("`Engine.recommend`, 500,000 rows, 50 ids excluded", times, "faiss", 5)
    times = race({"measured": _calls(changed, exclude=seen), "before them": ours})
    yield compared("The same after 20 deltas of 0.5% of the rows", times, "before them", 0.7)
    in_stock = engine.filter("item", [names[row] for row in np.flatnonzero(rng.random(ROWS) < 0.7)])
    times = race({"measured": _calls(engine, exclude=seen, allow=in_stock), "no filter": ours})
    yield compared("The same with a `Filter` of 70% of the ids", times, "no filter", 0.7)

    contenders = {}
    for name, rows in {"measured": 10_000_000, "100,000 rows": 100_000}.items():
        (engine := _engine(rows, [f"item-{row}" for row in range(rows)])).index("item")
        allowed = [[f"item-{row}" for row in rng.integers(0, rows, 10)] for _ in range(USERS)]
        contenders[name] = [partial(call, allow=its) for call, its in zip(_calls(engine), allowed, strict=True)]
    yield compared("10 ids in `allow`, 10M rows", race(contenders), "100,000 rows", 0.5)


def waits():
    """One thread searches 256 queries at a time, one applies a delta every 20 ms, and one looks single ids up."""
    names, done = [f"item-{row}" for row in range(ROWS)], threading.Event()
    with tempfile.TemporaryDirectory() as folder:
        deltas = _deltas(_engine(ROWS, names), names, Path(folder), 100)
        engine = ek.load(Path(folder, "base"), threads=1)
        search = partial(engine.recommend, {"user": np.arange(256) % USERS}, query="user", items="item")
        calls = {"A search": search, "A lookup": partial(engine.select("item").lookup, {"item": ["item-7"]})}
        alone = {name: statistics.median(time_calls([call]) for _ in range(5)) for name, call in calls.items()}
        times = {name: [] for name in [*calls, "`apply`"]}

        def repeat(name):
            while not done.wait(0.0005):
                times[name].append(time_calls([calls[name]]))

        threads = [threading.Thread(target=repeat, args=[name]) for name in calls]
        for thread in threads:
            thread.start()
        for delta in deltas:
            time.sleep(0.02)
            times["`apply`"].append(time_calls([partial(engine.apply, delta)]))
        done.set()
        for thread in threads:
            thread.join()
    for name, its in times.items():
        yield {
            "Call": name,
            "Alone": duration(alone[name]) if name in alone else "",
            "Median": duration(statistics.median(its)),
            "Longest": duration(max(its)),
        }

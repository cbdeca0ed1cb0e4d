"""`DaskBackend`: shards that live on a cluster's workers."""

import inspect
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
from clusters import LIMIT, TABLE, held, local_client, pids, table_of, wait_until, wait_until_released
from distributed import Client, Event
from embedkit_dask import DaskBackend, cluster, lookup_partitions, memory, parcel, worker

import embedkit as ek
from embedkit.sharding import Worker, plan
from embedkit.testing import check_backend

BATCH, MEANS = ek.Batch.from_lists({"f": [[0, 999, 1], [], [600]]}), [1003 / 3, 0, 601]
BY_ROWS = plan([TABLE.spec], [Worker("x", "1MB"), Worker("y", "1MB")], strategies=["row_wise"])


@pytest.fixture
def submitted(client, monkeypatch):
    """The function and arguments of each task."""
    calls, submit = [], client.submit
    monkeypatch.setattr(client, "submit", lambda *args, **kwargs: calls.append(args) or submit(*args, **kwargs))
    return calls


def bytes_sent(submitted):
    return [sum(len(argument) for argument in call if isinstance(argument, bytes)) for call in submitted]


def assert_answers(engine):
    np.testing.assert_allclose(engine.lookup(BATCH)[:, 0], MEANS, rtol=1e-6)


@pytest.mark.parametrize("strategy", [None, "row_wise"])
def test_it_conforms(client, strategy):
    class Planned:
        formats = DaskBackend.formats

        def compile(self, features, **options):
            chosen = strategy and plan(
                {f.table.spec for f in features}, BY_ROWS.workers, strategies=[strategy], batch_size=8
            )
            return DaskBackend(client, chosen).compile(features, **options)

    check_backend(Planned())


def test_workers_read_their_own_shards_once_and_a_batch_is_one_task_each(client, path, submitted):
    engine = ek.load(path, backend=DaskBackend(client, BY_ROWS))
    assert sum(bytes_sent(submitted)) < TABLE.nbytes / 2
    path.unlink()
    submitted.clear()
    assert_answers(engine)
    assert sorted(args[2] for args in submitted) == ["x", "y"]


def test_it_plans_from_the_memory_limits(client, path):
    backend = DaskBackend(client)
    assert_answers(ek.load(path, backend=backend))
    assert [(w.name, 0.2 * LIMIT < w.memory < 0.7 * LIMIT) for w in backend.plan.workers] == [("0", True), ("1", True)]


def test_cached_shards_report_their_hit_rate(client, path):
    backend = DaskBackend(client, plan([TABLE.spec], [Worker("x", "2kB", disk="1MB")], batch_size=4))
    engine = ek.load(path, backend=backend)
    assert_answers(engine)
    assert_answers(engine)
    assert backend.hit_rates == {"t": 0.5}


def test_a_table_in_memory_may_fill_a_workers_budget(idle, submitted):
    name, before = str(idle.run(lambda dask_worker: dask_worker.name).popitem()[1]), pids(idle)
    budget = min(idle.run(memory.plannable_bytes).values())
    table = table_of(int(0.95 * budget))
    backend = DaskBackend(idle, plan([table.spec], [Worker(name, budget)], batch_size=8))
    engine = ek.Engine([ek.Feature("f", table)], backend=backend)
    assert max(bytes_sent(submitted)) < 1.01 * parcel.PIECE_BYTES
    ids = np.arange(0, table.rows, 97)
    assert (engine.lookup(ek.Batch(["f"], ids, np.arange(len(ids) + 1))) == ids[:, None]).all()
    assert pids(idle) == before


@pytest.mark.parametrize("strategy", ["row_wise", "column_wise"])
@pytest.mark.parametrize("format", ["float32", "bfloat16", "int4", "strided"])
def test_every_kind_of_shard_is_sent_once_and_in_pieces(client, submitted, monkeypatch, format, strategy):
    monkeypatch.setattr(parcel, "PIECE_BYTES", 20_001)
    values = np.random.default_rng(0).random((400, 300), np.float32)[:, :256]
    table = ek.Table("t", values) if format == "strided" else ek.Table("t", values).astype(format)
    features, batch = [ek.Feature("f", table)], ek.Batch(["f"], np.arange(400), np.arange(401))
    halves = plan([table.spec], BY_ROWS.workers, strategies=[strategy], batch_size=8)
    engine = ek.Engine(features, backend=DaskBackend(client, halves))
    assert max(bytes_sent(submitted)) < 21_000 and table.nbytes < sum(bytes_sent(submitted)) < 1.2 * table.nbytes
    np.testing.assert_array_equal(engine.lookup(batch), ek.Engine(features).lookup(batch))


def test_threads_reload_a_table_in_memory_together(client, monkeypatch):
    monkeypatch.setattr(parcel, "PIECE_BYTES", 1000)
    engine = ek.Engine([ek.Feature("f", TABLE, pooling="mean")], backend=DaskBackend(client, BY_ROWS))
    client.run(lambda: worker._held.clear())
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(assert_answers, [engine] * 4))


def test_a_transfer_that_makes_progress_may_outlast_the_timeout(client, submitted, monkeypatch):
    monkeypatch.setattr(parcel, "PIECE_BYTES", 500)
    monkeypatch.setattr(cluster, "time", SimpleNamespace(monotonic=lambda: 5.0 * len(submitted), sleep=time.sleep))
    backend = DaskBackend(client, plan([TABLE.spec], [Worker("x", "1MB")]), timeout=30)
    assert_answers(ek.Engine([ek.Feature("f", TABLE, pooling="mean")], backend=backend))
    assert cluster.time.monotonic() > 5 * 30


def test_small_tables_share_a_task(client, submitted):
    features = [ek.Feature(f"f{i}", ek.Table(f"t{i}", [[float(i)]]), key="f") for i in range(50)]
    engine = ek.Engine(features, backend=DaskBackend(client))
    assert 0 < [call[0] for call in submitted].count(worker.receive) <= 2
    assert engine.lookup(ek.Batch.from_lists({"f": [[0]]})).tolist() == [list(range(50))]


@pytest.mark.parametrize(
    ("share", "offer"),
    [(0.75, Worker("x", LIMIT)), (1.5, Worker("x", 2 * LIMIT)), (0.75, Worker("x", "1MB", disk="1GB"))],
    ids=["past the pause", "past the limit", "cached, with no file"],
)
def test_a_plan_that_would_pause_a_worker_is_refused_before_anything_is_sent(idle, submitted, share, offer):
    table = ek.Table("t", np.zeros((int(share * LIMIT) // 1024, 256), np.float32))
    backend = DaskBackend(idle, plan([table.spec], [offer], batch_size=8))
    with pytest.raises(MemoryError, match=r"worker 'x' do not fit: Dask worker '.' has room for .* 80% of its 640"):
        ek.Engine([ek.Feature("f", table)], backend=backend)
    assert sum(bytes_sent(submitted)) < 1000 and held(idle) == [0, 0]


@contextmanager
def pausing_at(client, share, workers=None):
    """Lowers the ceiling that the plugin sees, with Dask's own monitor off so that the worker goes on running."""

    def configure(share, monitored, dask_worker):
        monitor = dask_worker.periodic_callbacks["memory_monitor"]
        monitor.start() if monitored else monitor.stop()
        dask_worker.memory_manager.memory_pause_fraction = share

    client.run(configure, share, False, workers=workers)
    try:
        yield
    finally:
        client.run(configure, 0.8, True, workers=workers)


def test_a_reload_passes_over_a_worker_without_room(idle, path):
    engine = ek.load(path, backend=DaskBackend(idle, plan([TABLE.spec], [Worker("x", "1MB")]), timeout=3))
    holder = [address for address, count in idle.run(lambda: len(worker._held)).items() if count]
    idle.run(lambda: worker._held.clear())
    with pausing_at(idle, 0.01, holder):
        assert_answers(engine)
    idle.run(lambda: worker._held.clear())
    with pausing_at(idle, 0.01), pytest.raises(TimeoutError, match=r"do not fit.* at 1% of"):
        engine.lookup(BATCH)
    assert_answers(engine)


def test_an_adaptive_cluster_keeps_the_workers_that_hold_shards(path):
    with local_client(n_workers=3, memory_limit="8GiB", processes=False, protocol="tcp") as client:
        workers = client.cluster.scheduler.workers
        engine = ek.load(path, backend=DaskBackend(client, BY_ROWS, timeout=10))
        client.cluster.adapt(minimum=0, maximum=3, interval="20ms", wait_count=1)
        wait_until(lambda: len(workers) < 3)
        assert client.sync(client.scheduler.adaptive_target) == 2
        assert_answers(engine)
        del engine
        wait_until(lambda: not workers)
        with pytest.raises(ValueError, match=r"no workers.*adapts"):
            ek.load(path, backend=DaskBackend(client))


def test_shards_are_released_while_their_worker_is_busy(idle, path):
    engine = ek.load(path, backend=DaskBackend(idle, BY_ROWS))
    assert held(idle) == [1, 1]
    started, stop = Event("started", idle), Event("stop", idle)
    busy = idle.submit(lambda: (Event("started").set(), Event("stop").wait(60)), workers=[min(pids(idle))])
    try:
        assert started.wait(30)
        del engine
        wait_until(lambda: held(idle) == [0, 0])
        assert not busy.done()
    finally:
        stop.set()


def test_shards_are_released_with_their_client(idle, path):
    with Client(idle.scheduler.address, set_as_default=False) as visitor:
        engine = ek.load(path, backend=DaskBackend(visitor, BY_ROWS))
        assert_answers(engine)
        assert held(idle) == [1, 1]
    wait_until(lambda: held(idle) == [0, 0])


def test_a_load_that_outlives_its_engine_leaves_nothing():
    package = parcel.Parcel(dict)
    worker._held["engine", "x"] = worker._Shards(package.sizes)
    worker.release("engine")
    worker.finish("engine", "x", package.pickled)
    assert worker.serve("engine", "x", b"") is None and ("engine", "x") not in worker._held


def test_a_killed_worker_and_a_restarted_cluster_reload(client, path):
    engine = ek.load(path, backend=DaskBackend(client, BY_ROWS))
    os.kill(next(iter(client.run(os.getpid).values())), signal.SIGKILL)
    assert_answers(engine)
    client.restart()
    assert_answers(engine)


def test_a_frozen_worker_is_an_error_in_time(client, path):
    engine = ek.load(path, backend=DaskBackend(client, BY_ROWS, timeout=4))
    pid = next(iter(client.run(os.getpid).values()))
    os.kill(pid, signal.SIGSTOP)
    try:
        with pytest.raises(TimeoutError, match=r"after 4 s, worker '.' at .* did not answer"):
            engine.lookup(BATCH)
    finally:
        os.kill(pid, signal.SIGCONT)
    assert_answers(engine)


def test_a_forked_child_gets_an_error_and_not_a_wait(client, path, monkeypatch):
    engine = ek.load(path, backend=DaskBackend(client))
    monkeypatch.setattr(os, "getpid", lambda: -1)
    with pytest.raises(RuntimeError, match="does not survive a fork"):
        engine.lookup(ek.Batch.from_lists({feature.key: [[0]] for feature in engine.features}))


def test_too_few_workers_is_an_error(client, path):
    three = plan([TABLE.spec], [Worker(name, "1MB") for name in "xyz"], strategies=["row_wise"])
    with pytest.raises(TimeoutError, match=r"no live Dask worker can take .* worker 'z'"):
        ek.load(path, backend=DaskBackend(client, three, timeout=1))


def test_a_replaced_model_is_never_mixed_in(client, path):
    engine = ek.load(path, backend=DaskBackend(client, BY_ROWS))
    ek.save(ek.Engine([ek.Feature("f", ek.Table("t", -TABLE.data), pooling="mean")]), path)
    client.run(lambda: worker._held.clear())
    with pytest.raises(ValueError, match="no longer the file"):
        engine.lookup(BATCH)
    del engine
    wait_until_released(client)


def test_a_sequence_spans_the_workers(client):
    feature = ek.Feature("f", TABLE, pooling=None, length=3, pad="start")
    engine = ek.Engine([feature], backend=DaskBackend(client, BY_ROWS))
    assert engine.lookup(BATCH)[:, ::4].tolist() == [[1, 1000, 2], [0, 0, 0], [0, 0, 601]]


@pytest.mark.parametrize("placed", [None, BY_ROWS])
def test_an_updated_engine_serves_beside_the_old_one(client, placed):
    feature = ek.Feature("f", TABLE, processors=[ek.processors.Remap(range(1000))])
    old = ek.Engine([feature], backend=DaskBackend(client, placed))
    new = old.updated("f", [5000, 0], np.full((2, 4), -1.0))
    assert new.lookup({"f": [0, 999, 5000]})[:, 0].tolist() == [-1, 1000, -1]
    assert old.lookup({"f": [0, 999, 5000]})[:, 0].tolist() == [1, 1000, 0]


def test_the_public_signatures():
    def parameters(function):
        return [str(p.replace(annotation=p.empty)) for p in inspect.signature(function).parameters.values()]

    assert parameters(DaskBackend) == ["client", "plan=None", "timeout=60.0"]
    assert parameters(lookup_partitions) == ["frame", "path", "keep=()", "weights=None", "bad_ids='raise'"]

import gc
import importlib
import inspect
import os
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from distributed import Client, Event, LocalCluster
from embedkit_dask import DaskBackend, cluster, lookup_partitions, memory, models, parcel, recommend_partitions, worker

import embedkit as ek
from embedkit.sharding import Worker, plan
from embedkit.testing import check_backend

TABLE = ek.Table("t", np.repeat(np.arange(1.0, 1001)[:, None], 4, axis=1))
BATCH, MEANS = ek.Batch.from_lists({"f": [[0, 999, 1], [], [600]]}), [1003 / 3, 0, 601]
BY_ROWS = plan([TABLE.spec], [Worker("x", "1MB"), Worker("y", "1MB")], strategies=["row_wise"])


MIB = 2**20
LIMIT = 640 * MIB


@contextmanager
def local_client(**options):
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(threads_per_worker=1, **loopback, **options) as local,
        Client(local, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def client():
    with local_client(n_workers=2, memory_limit=LIMIT) as client:
        yield client


@pytest.fixture
def idle(client):
    """The client, once the engines of earlier tests have left its workers."""
    wait_until_released(client)
    return client


@pytest.fixture
def submitted(client, monkeypatch):
    """The function and arguments of each task."""
    calls, submit = [], client.submit
    monkeypatch.setattr(client, "submit", lambda *args, **kwargs: calls.append(args) or submit(*args, **kwargs))
    return calls


@pytest.fixture
def path(tmp_path):
    ek.save(ek.Engine([ek.Feature("f", TABLE, pooling="mean")]), tmp_path / "model")
    return tmp_path / "model"


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def held(client):
    return list(client.run(lambda: len(worker._held)).values())


def wait_until_released(client):
    def released():
        gc.collect()  # an error's traceback may hold an engine in a cycle
        return not any(held(client))

    wait_until(released)


def pids(client):
    return client.run(os.getpid)


def bytes_sent(submitted):
    return [sum(len(argument) for argument in call if isinstance(argument, bytes)) for call in submitted]


def table_of(nbytes):
    """Row r holds r in each of its 256 columns."""
    return ek.Table("t", np.repeat(np.arange(nbytes // 1024, dtype=np.float32)[:, None], 256, axis=1))


def frame_of(ids):
    return dd.from_dict({"f": ids}, npartitions=2)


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


def test_a_data_frame_is_looked_up_by_partition(client, path):
    bags = pd.arrays.ArrowExtensionArray(pa.array([[0, 2], None, [4], [9]]))
    frame = dd.from_pandas(pd.DataFrame({"f": bags, "y": [1, 0, 1, 0]}, index=[3, 5, 7, 9]), npartitions=2)
    result = lookup_partitions(frame, path, keep=["y"]).compute(scheduler=client)
    assert list(result) == ["y", "f_embedding"] and result["y"].tolist() == [1, 0, 1, 0]
    assert np.stack(result["f_embedding"]).tolist() == [[value] * 4 for value in (2, 0, 5, 10)]
    assert result.index.tolist() == [3, 5, 7, 9]
    with pytest.raises(ValueError, match="reads key 'f', which the batch lacks"):
        lookup_partitions(frame[["y"]], path)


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


def test_raw_text_and_numbers_are_looked_up_by_partition(client, tmp_path):
    features = [
        ek.Feature("title", TABLE, processors=[ek.processors.Remap(["Heat", "Alien"])]),
        ek.Feature("price", TABLE, processors=[ek.processors.Bucketize([1, 10])]),
    ]
    ek.save(ek.Engine(features), tmp_path / "raw")
    columns = {"title": ["Alien", None, "Up", "Heat"], "price": [0.5, 10, np.nan, 2]}
    result = lookup_partitions(dd.from_pandas(pd.DataFrame(columns), npartitions=2), tmp_path / "raw")
    result = result.compute(scheduler=client)
    assert np.stack(result["title_embedding"])[:, 0].tolist() == [2, 0, 0, 1]
    assert np.stack(result["price_embedding"])[:, 0].tolist() == [1, 3, 0, 2]


def test_a_model_that_a_worker_cannot_map_whole_is_refused(client, path, tmp_path):
    large, before = tmp_path / "large", pids(client)
    ek.save(ek.Engine([ek.Feature("f", ek.Table("t", np.zeros((int(0.75 * LIMIT) // 1024, 256), np.float32)))]), large)
    message = "large is too large for each worker to map whole.*has room for"
    with client.as_current(), pytest.raises(MemoryError, match=message):
        lookup_partitions(frame_of([1, 2]), large)
    made_without_a_client = lookup_partitions(frame_of([1, 2]), large)
    with pytest.raises(MemoryError, match=message):
        made_without_a_client.compute(scheduler=client)
    assert pids(client) == before
    large.unlink()


def test_a_mapped_model_is_counted_once_and_makes_way_for_the_next(idle, tmp_path):
    idle.run(lambda: importlib.import_module("embedkit_dask.columns").__name__)  # pandas takes some of the room
    table = table_of(int(0.8 * min(idle.run(memory.plannable_bytes).values())))
    ids = np.arange(0, table.rows, 16)  # the system maps the pages around each one that is read
    for pooling in ("sum", "mean"):
        ek.save(ek.Engine([ek.Feature("f", table, pooling=pooling)]), tmp_path / "model")
        for _ in range(2):
            with idle.as_current():
                lazy = lookup_partitions(frame_of(np.tile(ids, 2)), tmp_path / "model")
            assert (np.stack(lazy.compute(scheduler=idle)["f_embedding"])[:, 0] == np.tile(ids, 2)).all()
    idle.run(lambda: models._engines.clear())
    (tmp_path / "model").unlink()


def test_a_model_is_known_by_its_contents(client, path, tmp_path):
    lazy = lookup_partitions(frame_of([1, 2]), path)
    os.replace(shutil.copyfile(path, tmp_path / "copy"), path)
    os.utime(path, (1, 1))
    client.run(lambda: models._engines.clear())
    assert np.stack(lazy.compute(scheduler=client)["f_embedding"])[:, 0].tolist() == [2, 3]

    lazy = lookup_partitions(frame_of([3, 4]), path)
    ek.save(ek.Engine([ek.Feature("f", ek.Table("t", -TABLE.data), pooling="mean")]), path)
    os.utime(path, (1, 1))
    client.run(lambda: models._engines.clear())
    with pytest.raises(ValueError, match="not the model that was there when the frame was made"):
        lazy.compute(scheduler=client)


@pytest.mark.parametrize(
    "then",
    [lambda f: f, lambda f: f[f.y > 0], lambda f: f.repartition(npartitions=1), lambda f: f.shuffle("y")],
    ids=["at once", "filtered", "joined", "shuffled"],
)
def test_the_result_reads_back_from_parquet(client, path, tmp_path, then):
    columns = {"f": pa.array([[0, 2], [], [4], [9]]), "y": pa.array([1, 2, 3, 4])}
    frame = dd.from_pandas(pa.table(columns).to_pandas(types_mapper=pd.ArrowDtype), npartitions=2)
    result = lookup_partitions(frame, path, keep=["y", "f"])
    assert result.dtypes.tolist() == [
        pd.ArrowDtype(t) for t in (pa.int64(), columns["f"].type, pa.list_(pa.float32(), 4))
    ]
    with dask.config.set(scheduler=client):
        then(result).to_parquet(tmp_path / "out")
        by_dask = dd.read_parquet(tmp_path / "out").compute()
    for read in (pd.read_parquet(tmp_path / "out"), by_dask):
        read = read.sort_values("y")
        assert np.stack(read["f_embedding"]).tolist() == [[value] * 4 for value in (2, 0, 5, 10)]
        assert [list(bag) for bag in read["f"]] == columns["f"].to_pylist()


def test_the_public_signatures():
    def parameters(function):
        return [str(p.replace(annotation=p.empty)) for p in inspect.signature(function).parameters.values()]

    assert parameters(DaskBackend) == ["client", "plan=None", "timeout=60.0"]
    assert parameters(lookup_partitions) == ["frame", "path", "keep=()", "weights=None", "bad_ids='raise'"]


def save_shop(path, names):
    """Vectors of small whole numbers, so that every score is exact. Item i is `names[i]`."""
    rng = np.random.default_rng(0)
    users, items = rng.integers(-9, 10, (4, 4)).astype(float), rng.integers(-9, 10, (len(names), 4)).astype(float)
    table, remap = ek.Table("items", items), ek.processors.Remap(names)
    features = [
        ek.Feature("user", ek.Table("users", users)),
        *(ek.Feature(name, table, processors=[remap]) for name in ("seen", "item")),
        ek.Feature("hashed", table, processors=[ek.processors.Hash(len(names))]),
        ek.Feature("sequence", table, pooling=None, length=1),
        ek.Feature("narrow", ek.Table("narrow", [[1.0]])),
    ]
    ek.save(ek.Engine(features), path)
    return users, items


@pytest.mark.parametrize(
    ("names", "kind"),
    [
        ([-5, 0, 7, 2**40], pa.int64()),
        ([2**64 - 1, 2**63, 1, 2], pa.uint64()),
        (["007", "é", "", "d"], pa.string()),
        ([b"\xff", b"\0", b"c", b"d"], pa.binary()),
    ],
)
def test_recommendations_by_partition(client, tmp_path, names, kind):
    users, items = save_shop(tmp_path / "shop", names)
    seen = [[0, 1, 2, 3], [1], [], [3, 0]]
    bags = pd.arrays.ArrowExtensionArray(pa.array([[names[i] for i in bag] for bag in seen], pa.list_(kind)))
    frame = dd.from_pandas(pd.DataFrame({"user": range(4), "seen": bags}, index=[3, 5, 7, 9]), npartitions=4)
    frame = frame[frame["user"] != 2]  # which leaves an empty partition
    options = {"query": ["user", "seen"], "items": "item", "k": 3, "exclude": "seen", "keep": "user"}
    lazy = recommend_partitions(frame, tmp_path / "shop", **options)
    result = lazy.compute(scheduler=client)
    assert list(result) == ["user", "items", "scores"] and result.index.tolist() == [3, 5, 9]
    assert result["items"].dtype == lazy["items"].dtype == pd.ArrowDtype(pa.list_(kind))
    for user, found, scores in result.itertuples(index=False):
        expected = items @ (users[user] + items[seen[user]].sum(axis=0))
        best = [i for i in np.argsort(-expected, kind="stable") if i not in seen[user]][:3]
        assert list(found) == [names[i] for i in best] and list(scores) == expected[best].tolist()
    lazy.to_parquet(tmp_path / "out", compute_kwargs={"scheduler": client})
    assert list(map(list, pd.read_parquet(tmp_path / "out")["items"])) == list(map(list, result["items"]))


def test_a_large_k_is_searched_in_pieces(client, tmp_path):
    users, items = save_shop(tmp_path / "shop", range(3000))
    frame = dd.from_dict({"user": np.arange(200) % 4}, npartitions=1)
    result = recommend_partitions(frame, tmp_path / "shop", query="user", items="item", k=10**12, metric="l2")
    distances = np.square(users[:, None] - items).sum(axis=2)
    expected = np.tile(np.argsort(distances, kind="stable"), (50, 1))
    assert np.array_equal(np.stack(result.compute(scheduler=client)["items"]), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"query": "narrow"}, "width 4, but feature 'narrow' has width 1"),
        ({"query": "sequence"}, "is a sequence"),
        ({"query": "usr"}, "no feature 'usr'"),
        ({"items": "hashed"}, "cannot be recovered"),
        ({"metric": "l1"}, "metric"),
        ({"k": 0}, "k must be at least 1"),
        ({"exclude": "bought"}, "bought"),
    ],
)
def test_a_bad_search_is_refused_by_the_call(tmp_path, options, message):
    save_shop(tmp_path / "shop", [1, 2])
    frame = dd.from_dict({"user": [0], "narrow": [0], "sequence": [0]}, npartitions=1)
    with pytest.raises(ValueError, match=message):
        recommend_partitions(frame, tmp_path / "shop", **{"query": "user", "items": "item"} | options)


@pytest.mark.parametrize("names", [["a", "b"], [1, 2]])
def test_exclusions_that_dask_turned_into_strings_are_refused(client, tmp_path, names):
    save_shop(tmp_path / "shop", names)
    frame = dd.from_pandas(pd.DataFrame({"user": [0], "bought": [names]}), npartitions=1)
    with pytest.raises(TypeError, match="list that Dask has turned into a string"):
        lazy = recommend_partitions(frame, tmp_path / "shop", query="user", items="item", exclude="bought")
        lazy.compute(scheduler=client)

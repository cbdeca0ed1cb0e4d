import gc
import inspect
import os
import signal
import time

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from distributed import Client, LocalCluster
from embedkit_dask import DaskBackend, lookup_partitions, worker

import embedkit as ek
from embedkit.sharding import Worker, plan
from embedkit.testing import check_backend

TABLE = ek.Table("t", np.repeat(np.arange(1.0, 1001)[:, None], 4, axis=1))
BATCH, MEANS = ek.Batch.from_lists({"f": [[0, 999, 1], [], [600]]}), [1003 / 3, 0, 601]
BY_ROWS = plan([TABLE.spec], [Worker("x", "1MB"), Worker("y", "1MB")], strategies=["row_wise"])


@pytest.fixture(scope="module")
def client():
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, memory_limit="1GiB", **loopback) as cluster,
        Client(cluster) as client,
    ):
        yield client


@pytest.fixture
def path(tmp_path):
    ek.save(ek.Engine([ek.Feature("f", TABLE, pooling="mean")]), tmp_path / "model")
    return tmp_path / "model"


def assert_answers(engine):
    np.testing.assert_allclose(engine.lookup(BATCH)[:, 0], MEANS, rtol=1e-6)


@pytest.mark.parametrize("strategy", [None, "row_wise"])
def test_it_conforms(client, strategy):
    class Planned:
        def compile(self, features, **options):
            chosen = strategy and plan(
                {f.table.spec for f in features}, BY_ROWS.workers, strategies=[strategy], batch_size=8
            )
            return DaskBackend(client, chosen).compile(features, **options)

    check_backend(Planned())


def test_workers_read_their_own_shards_once_and_a_batch_is_one_task_each(client, path, monkeypatch):
    submitted, submit = [], client.submit
    monkeypatch.setattr(client, "submit", lambda *args, **kwargs: submitted.append(args) or submit(*args, **kwargs))
    gc.collect()
    engine = ek.load(path, backend=DaskBackend(client, BY_ROWS))
    assert max(len(args[-1] or b"") for args in submitted if args[0] is worker.serve) < TABLE.nbytes / 4
    path.unlink()
    submitted.clear()
    assert_answers(engine)
    assert sorted(args[2] for args in submitted) == ["x", "y"]


def test_it_plans_from_the_memory_limits(client, path):
    backend = DaskBackend(client)
    assert_answers(ek.load(path, backend=backend))
    assert [(w.name, 2**28 < w.memory < 0.7 * 2**30) for w in backend.plan.workers] == [("0", True), ("1", True)]


def test_cached_shards_report_their_hit_rate(client, path):
    backend = DaskBackend(client, plan([TABLE.spec], [Worker("x", "2kB", disk="1MB")], batch_size=4))
    engine = ek.load(path, backend=backend)
    assert_answers(engine)
    assert_answers(engine)
    assert backend.hit_rates == {"t": 0.5}


def test_shards_are_released_with_their_engine(client, path):
    ek.load(path, backend=DaskBackend(client, BY_ROWS))
    gc.collect()
    for _ in range(100):
        if not any((held := client.run(lambda: len(worker._servers))).values()):
            break
        time.sleep(0.1)
    assert list(held.values()) == [0, 0]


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


def test_too_few_workers_is_an_error(client, path):
    three = plan([TABLE.spec], [Worker(name, "1MB") for name in "xyz"], strategies=["row_wise"])
    with pytest.raises(TimeoutError, match=r"no live Dask worker can take .* worker 'z'"):
        ek.load(path, backend=DaskBackend(client, three, timeout=1))


def test_a_replaced_model_is_never_mixed_in(client, path):
    engine = ek.load(path, backend=DaskBackend(client, BY_ROWS))
    ek.save(ek.Engine([ek.Feature("f", ek.Table("t", -TABLE.data), pooling="mean")]), path)
    client.run(lambda: worker._servers.clear())
    with pytest.raises(ValueError, match="no longer the file"):
        engine.lookup(BATCH)


def test_a_data_frame_is_looked_up_by_partition(client, path):
    bags = pd.arrays.ArrowExtensionArray(pa.array([[0, 2], None, [4], [9]]))
    frame = dd.from_pandas(pd.DataFrame({"f": bags, "y": [1, 0, 1, 0]}, index=[3, 5, 7, 9]), npartitions=2)
    result = lookup_partitions(frame, path, keep=["y"]).compute()
    assert list(result) == ["y", "f_embedding"] and result["y"].tolist() == [1, 0, 1, 0]
    assert np.stack(result["f_embedding"]).tolist() == [[value] * 4 for value in (2, 0, 5, 10)]
    assert result.index.tolist() == [3, 5, 7, 9]
    with pytest.raises(ValueError, match="no column 'f'"):
        lookup_partitions(frame[["y"]], path)


def test_the_public_signatures():
    def parameters(function):
        return [str(p.replace(annotation=p.empty)) for p in inspect.signature(function).parameters.values()]

    assert parameters(DaskBackend) == ["client", "plan=None", "timeout=60.0"]
    assert parameters(lookup_partitions) == ["frame", "path", "keep=()", "weights=None", "bad_ids='raise'"]

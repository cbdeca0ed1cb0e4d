"""Local Dask clusters, ways to watch their workers, and tables to put on them."""

import gc
import os
import time
from contextlib import contextmanager

import numpy as np
from distributed import Client, LocalCluster
from embedkit_dask import worker

import embedkit as ek

TABLE = ek.Table("t", np.repeat(np.arange(1.0, 1001)[:, None], 4, axis=1))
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


def table_of(nbytes):
    """Row r holds r in each of its 256 columns."""
    return ek.Table("t", np.repeat(np.arange(nbytes // 1024, dtype=np.float32)[:, None], 256, axis=1))

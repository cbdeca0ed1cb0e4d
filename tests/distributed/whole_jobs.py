"""Functions that each need a job of their own, because they limit its memory or kill one of its ranks."""

import os
import re
import resource
import signal
from pathlib import Path

import numpy as np
import pytest
from random_plans import plan_of

import embedkit as ek
from embedkit.distributed import DistributedBackend
from embedkit.training import Adam, RowwiseAdagrad, Trainer

LARGE_ROWS, MEMORY_CAP = 2_000_000, 400 << 20
LARGE_IDS = [0, LARGE_ROWS // 2, LARGE_ROWS - 1]


def large_table():
    return ek.Table.random("large", LARGE_ROWS, 64)


def _train_large(job, make_trainer):
    """Returns the peak resident memory. Rank 0 alone has samples, so the result does not depend on the job's size."""
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
    with pytest.raises(MemoryError):
        np.empty(large_table().nbytes, np.uint8)
    trainer, ids = make_trainer(DistributedBackend(job.group)), [] if job.rank else LARGE_IDS
    trainer.step({"id": ids}, trainer.engine.lookup({"id": ids}))
    trainer.save("large.model")
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def create_large(job):
    features = [ek.Feature("id", large_table())]
    return _train_large(job, lambda backend: Trainer(ek.Engine(features, backend=backend), RowwiseAdagrad(0.1)))


def resume_large(job):
    return _train_large(job, lambda backend: Trainer.load("large.model", backend=backend))


def _train(job, path, killed_at=None):
    table = ek.Table.random("t", 100, 8, format="bfloat16")
    backend = DistributedBackend(job.group, plan_of([table], job.size, "row_wise"))
    if os.path.exists(path):
        trainer = Trainer.load(path, backend=backend)
    else:
        trainer = Trainer(ek.Engine([ek.Feature("f", table, pooling="mean")], backend=backend), Adam(0.1))
    first = trainer.steps
    for step in range(first, 10):
        batch = {"f": np.random.default_rng([step, job.rank]).integers(100, size=(8, 3))}
        pooled = trainer.engine.lookup(batch)
        if step == killed_at and job.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        trainer.step(batch, pooled - 1)
        if trainer.steps % 5 == 0:
            trainer.save(path)
    return first


def unbroken(job):
    return _train(job, "unbroken.model")


def killed(job):
    return _train(job, "broken.model", killed_at=7)


def resumed(job):
    return _train(job, "broken.model")

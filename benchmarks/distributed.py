"""A whole step on two ranks with one thread each, on gloo, against TorchRec's DistributedModelParallel."""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

import embedkit as ek
from embedkit.distributed import DistributedBackend

from .timing import SHARES, race, versus
from .workloads import DLRM_ROWS, KEYS, MULTI_HOT, engine_of, random_table, requests

RANKS, DIM, RATE = 2, 64, 0.01
SIZES = 128, 1024  # samples for each rank


def _torchrec(tables, size):
    """Its step, sharded by its own planner and with its fused optimizer. The step returns the pooled vectors."""
    import torch
    import torchrec
    from torch.distributed.optim import _apply_optimizer_in_backward
    from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
    from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology

    configs = [
        torchrec.EmbeddingBagConfig(name=t.name, num_embeddings=t.rows, embedding_dim=t.dim, feature_names=[key])
        for key, t in zip(KEYS, tables, strict=True)
    ]
    bags = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
    _apply_optimizer_in_backward(torchrec.optim.RowWiseAdagrad, bags.parameters(), {"lr": RATE, "eps": 1e-8})
    sharders = [EmbeddingBagCollectionSharder()]
    lengths = {t.name: ParameterConstraints(pooling_factors=[n]) for t, n in zip(tables, MULTI_HOT, strict=True)}
    planner = EmbeddingShardingPlanner(Topology(RANKS, "cpu"), batch_size=size, constraints=lengths)
    plan = planner.collective_plan(bags, sharders, torch.distributed.group.WORLD)
    model = torchrec.distributed.DistributedModelParallel(
        bags, device=torch.device("cpu"), plan=plan, sharders=sharders
    )
    with torch.no_grad():
        for table in tables:
            weight = model.state_dict()[f"embedding_bags.{table.name}.weight"]
            for shard in weight.local_shards() if hasattr(weight, "local_shards") else ():
                (row, column), (rows, columns) = shard.metadata.shard_offsets, shard.metadata.shard_sizes
                shard.tensor.copy_(torch.from_numpy(table.data[row : row + rows, column : column + columns]))
            if not hasattr(weight, "local_shards"):
                weight.copy_(torch.from_numpy(table.data))

    def step(grad, ids, lengths):
        pooled = model(torchrec.KeyedJaggedTensor(KEYS, ids, lengths=lengths))
        pooled.values().backward(grad)
        return pooled

    return step


def _step(trainer, grad, out, batch):
    trainer.engine.lookup(batch, out=out)
    trainer.step(batch, grad)
    return out


def _measure(rank, size, most_rows, samples, rounds):
    import torch

    tables = [random_table(f"t{i}", min(rows, most_rows), DIM, "float32", i) for i, rows in enumerate(DLRM_ROWS)]
    arrays = requests(tables, MULTI_HOT, size, RANKS * SHARES * max(1, samples // size), np.int64)[rank::RANKS]
    grad = np.random.default_rng(rank).standard_normal((size, DIM * len(tables)), np.float32)
    specs = [replace(table.spec, ids_per_sample=count) for table, count in zip(tables, MULTI_HOT, strict=True)]
    plan = ek.sharding.plan(specs, [ek.sharding.Worker(f"rank {r}", "4GiB") for r in range(RANKS)], batch_size=size)
    backend, peer = DistributedBackend(plan=plan), _torchrec(tables, size)
    trainer = ek.training.Trainer(engine_of(tables, backend=backend), ek.training.RowwiseAdagrad(RATE))
    out = np.empty_like(grad)
    contenders = {
        "embedkit": [partial(_step, trainer, grad, out, ek.Batch(KEYS, *request)) for request in arrays],
        "TorchRec": [partial(peer, *map(torch.from_numpy, (grad, ids, np.diff(offsets)))) for ids, offsets in arrays],
    }
    before = backend.traffic
    ours, by_key = contenders["embedkit"][0](), contenders["TorchRec"][0]().to_dict()  # its columns go by shard
    np.testing.assert_allclose(ours, np.hstack([by_key[key].detach() for key in KEYS]), atol=1e-3)
    calls, sent = (backend.traffic[name] - before[name] for name in ("calls", "bytes"))
    times = race(contenders, rounds=rounds)
    if rank == 0:
        row = versus(f"{size} samples for each rank", times, ["TorchRec"])
        return row | {"Collective calls": calls, "Sent by rank 0": f"{sent / 1e6:.2f} MB"}
    return None


def _rank(rank, store, *options):
    import torch

    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{store}", world_size=RANKS, rank=int(rank))
    rows = [_measure(int(rank), size, *map(int, options)) for size in SIZES]
    Path(f"{store}.{rank}.json").write_text(json.dumps(rows, default=str))
    torch.distributed.destroy_process_group()


def several_ranks(most_rows=250_000, samples=4096, rounds=7):
    """`samples` is how many each rank takes in one turn."""
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as folder:
        command, options = (
            [sys.executable, "-W", "ignore", "-m", __name__],
            (f"{folder}/store", most_rows, samples, rounds),
        )
        ranks = [
            subprocess.Popen([*command, str(rank), *map(str, options)], env=environment, stdout=sys.stderr)
            for rank in range(RANKS)
        ]
        codes = [process.wait() for process in ranks]
        if any(codes):
            raise RuntimeError("a rank failed")
        return json.loads(Path(folder, "store.0.json").read_text())


if __name__ == "__main__":
    _rank(*sys.argv[1:])

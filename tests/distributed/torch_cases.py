"""Functions that run on every gloo rank, with `to_torch` inside `DistributedDataParallel`."""

import numpy as np
import pytest
import torch
from backend_cases import assert_close
from random_plans import plan_of

import embedkit as ek
from embedkit.distributed import DistributedBackend
from embedkit.processors import PositionWeighted
from embedkit.training import SGD, Trainer

EVERY_ROW = {"f": np.arange(30)[:, None]}


def _network(job, fused, spread):
    table = ek.Table.random("t", 30, 8, std=1)
    backend = DistributedBackend(job.group, plan_of([table], job.size, "row_wise")) if spread else "cpu"
    engine = ek.Engine([ek.Feature("f", table, processors=[PositionWeighted([1.0, 0.5])])], backend=backend)
    torch.manual_seed(0)
    tables, dense = (
        ek.interop.to_torch(Trainer(engine, SGD(0.05), processors=SGD(0.01)), fused=fused),
        torch.nn.Linear(8, 1),
    )
    network = torch.nn.Sequential(tables, dense)
    optimizers = [torch.optim.SGD(dense.parameters(), 0.01), *([] if fused else [tables.optimizer])]
    return torch.nn.parallel.DistributedDataParallel(network) if spread else network, optimizers, engine, dense


def gradients_are_averaged_like_the_dense_ones(job):
    for fused in (True, False):
        rng, twins = np.random.default_rng(0), [_network(job, fused, spread) for spread in (True, False)]
        for step in range(5):
            batches = [rng.integers(30, size=((step + rank) % 3 * 2, 2)) for rank in range(job.size)]
            norms = []
            for (network, optimizers, *_), ids, share in zip(
                twins, (batches[job.rank], np.concatenate(batches)), (1, 1 / job.size), strict=True
            ):
                (network({"f": ids}).square().sum() * share).backward()
                if not fused:
                    norms.append(float(torch.nn.utils.clip_grad_norm_(network.parameters(), 2.0)))
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.zero_grad()
            assert fused or norms[0] == pytest.approx(norms[1], rel=1e-4)
        assert_close(*(engine.lookup(EVERY_ROW) for _, _, engine, _ in twins))
        assert_close(*(dense.weight.detach().numpy() for *_, dense in twins))
        assert np.abs(twins[0][2].lookup(EVERY_ROW) - ek.Table.random("t", 30, 8, std=1).data).max() > 0.01


def one_ranks_overflow_skips_the_step_on_all(job):
    network, optimizers, engine, _ = _network(job, False, True)
    before, scaler = engine.lookup(EVERY_ROW), torch.amp.GradScaler("cpu")
    scaler.scale(network({"f": [[1, 29]]}).sum() * (np.inf if job.rank == job.size - 1 else 1)).backward()
    for optimizer in optimizers:
        scaler.step(optimizer)
    np.testing.assert_array_equal(engine.lookup(EVERY_ROW), before)


def the_state_dict_has_only_the_dense_half(job):
    network = _network(job, False, True)[0]
    with pytest.warns(UserWarning, match="trainer.save"):
        state = network.state_dict()
    assert list(state) == ["module.1.weight", "module.1.bias"]
    network.load_state_dict(state)


CASES = [
    gradients_are_averaged_like_the_dense_ones,
    one_ranks_overflow_skips_the_step_on_all,
    the_state_dict_has_only_the_dense_half,
]

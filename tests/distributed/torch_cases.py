"""Functions that run on every gloo rank, with `to_torch` inside `DistributedDataParallel`."""

import numpy as np
import pytest
import torch
from backend_cases import assert_close
from random_plans import plan_of
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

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
    return DistributedDataParallel(network) if spread else network, optimizers, engine, dense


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


def _trained(job, loop, *, wrapped=True):
    """The rows and the dense weights after three rounds. `loop(network)` gives the function that steps."""
    ddp, _, engine, dense = _network(job, False, True)
    network = ddp if wrapped else ddp.module
    step = loop(network)
    for round in range(3):
        network({"f": [[job.rank, round], [29, 7]]}).square().sum().backward()
        step()
        network.zero_grad()
    return np.append(engine.lookup(EVERY_ROW), dense.weight.detach())


def other_loops_give_the_same_result(job):
    def plain(network):
        return torch.optim.SGD(network.parameters(), 0.01).step

    def reducing_by_hand(network):
        def step():
            for parameter in network.parameters():
                torch.distributed.all_reduce(parameter.grad)
                parameter.grad /= job.size
            plain(network)()

        return step

    def logging_on_one_rank(network):
        return lambda: (job.rank or [p.grad.norm().item() for p in network.parameters()], plain(network)())

    def sharing_the_optimizer(network):
        return ZeroRedundancyOptimizer(network.parameters(), torch.optim.SGD, lr=0.01).step

    expected = _trained(job, plain)
    assert np.abs(expected[:-8] - ek.Table.random("t", 30, 8, std=1).data.ravel()).max() > 0.01
    assert_close(_trained(job, reducing_by_hand, wrapped=False), expected)
    for loop in (logging_on_one_rank, sharing_the_optimizer):
        assert_close(_trained(job, loop), expected)


def join_is_refused_unless_it_throws(job):
    network = _network(job, True, True)[0]
    with pytest.raises(RuntimeError, match="empty batches"), network.join():
        network({"f": [[1]]})
    network = _network(job, True, True)[0]
    with pytest.raises(RuntimeError, match="exhausted"), network.join(throw_on_early_termination=True):
        for _ in range(1 + job.rank):
            network({"f": [[1]]}).sum().backward()
    assert network.module[0].trainer.steps == 1


def tables_that_would_drift_apart_are_refused(job):
    alone = [torch.distributed.new_group([rank]) for rank in range(job.size)][job.rank]
    for fused in (True, False):
        for backend in ("cpu", DistributedBackend(alone)):
            engine = ek.Engine([ek.Feature("f", ek.Table.random("t", 30, 8))], backend=backend)
            module = ek.interop.to_torch(Trainer(engine, SGD(1)), fused=fused)
            dense_alone = torch.nn.Sequential(module, DistributedDataParallel(torch.nn.Linear(8, 1)))
            for network in (dense_alone, DistributedDataParallel(module)):
                with pytest.raises(RuntimeError, match="2 ranks train together, but the tables span 1"):
                    network({"f": [1]})
            DistributedDataParallel(module, process_group=alone)({"f": [1]}).sum().backward()
            unwrapped = module({"f": [1]})
            dense_alone[1](torch.ones(8)), unwrapped.sum().backward()
            assert module.trainer.steps == 2 * fused
            with pytest.raises(RuntimeError, match="drift apart"):
                torch.distributed.all_reduce(next(module.parameters()).grad)


def a_state_dict_is_refused(job):
    network = _network(job, False, True)[0]
    for call in (network.state_dict, lambda: network.load_state_dict({}, strict=False)):
        with pytest.raises(RuntimeError, match=r"Trainer\.save"):
            call()


CASES = [
    gradients_are_averaged_like_the_dense_ones,
    one_ranks_overflow_skips_the_step_on_all,
    other_loops_give_the_same_result,
    join_is_refused_unless_it_throws,
    tables_that_would_drift_apart_are_refused,
    a_state_dict_is_refused,
]

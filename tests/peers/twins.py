"""One small model twice: with embedkit's module, and in plain PyTorch."""

import numpy as np
import pytest
import torch
from torch import nn

import embedkit as ek
from embedkit.training import SGD, Trainer

ROWS = np.random.default_rng(0).normal(size=(6, 3)).astype(np.float32)


@pytest.fixture
def with_gradients():
    with torch.enable_grad():  # importing the benchmark's peers turns them off
        yield


class Plain(nn.EmbeddingBag):
    def forward(self, batch):
        return super().forward(torch.tensor(batch["k"]))


def ours(optimizer=None, *, fused=True, format="float32"):
    engine = ek.Engine([ek.Feature("k", ek.Table("t", ROWS).astype(format))])
    return ek.interop.to_torch(Trainer(engine, optimizer or SGD(0.1)), fused=fused)


def theirs(sparse=False):
    return Plain.from_pretrained(torch.tensor(ROWS), freeze=False, mode="sum", sparse=sparse)


def with_top(module):
    torch.manual_seed(0)
    return nn.Sequential(module, nn.Linear(3, 1))


def rows_of(module):
    return module.weight.detach().float().numpy() if isinstance(module, Plain) else module.engine.tables["t"].data


def batches(count):
    return [{"k": ids.tolist()} for ids in np.random.default_rng(1).integers(0, 6, (count, 4, 2))]


def assert_alike(mine, plain, atol=2e-6):
    np.testing.assert_allclose(rows_of(mine[0]), rows_of(plain[0]), atol=atol, rtol=1e-5)
    torch.testing.assert_close(mine[1].state_dict(), plain[1].state_dict(), atol=atol, rtol=1e-5)

"""The softmax loss against PyTorch's cross-entropy."""

import numpy as np
import pytest
import torch
from twins import with_gradients  # noqa: F401

from embedkit.training.losses import softmax_loss

pytestmark = pytest.mark.usefixtures("with_gradients")


@pytest.mark.parametrize(("query_count", "item_count", "dim"), [(256, 256, 64), (100, 700, 20)])
def test_softmax_loss_equals_cross_entropy(query_count, item_count, dim):
    torch.manual_seed(0)
    queries, items = (torch.randn(count, dim, requires_grad=True) for count in (query_count, item_count))
    ids, log_q = torch.randint(90, (item_count,)), torch.rand(item_count).log()
    repeats = (ids[:query_count, None] == ids) & ~torch.eye(query_count, item_count, dtype=torch.bool)
    logits = (queries.double() @ items.double().T / 1.5 - log_q).masked_fill(repeats, -torch.inf)
    expected = torch.nn.functional.cross_entropy(logits, torch.arange(query_count), reduction="sum")
    expected.backward()

    loss, to_queries, to_items = softmax_loss(queries, items, ids=ids, log_q=log_q, temperature=1.5)
    assert loss == pytest.approx(expected.item(), rel=1e-6)
    np.testing.assert_allclose(to_queries, queries.grad, atol=5e-5)
    np.testing.assert_allclose(to_items, items.grad, atol=5e-5)

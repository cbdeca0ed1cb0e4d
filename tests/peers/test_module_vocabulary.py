"""A `Vocabulary` behind the PyTorch module."""

import copy
import io

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from twins import with_gradients  # noqa: F401

import embedkit as ek
from embedkit.processors import Vocabulary
from embedkit.training import Adagrad, Trainer

pytestmark = pytest.mark.usefixtures("with_gradients")


def module_of(capacity=4, *, fused=True, **options):
    users = Vocabulary(capacity, **options)
    features = [
        ek.Feature("user", ek.Table.random("users", users.table_rows, 2), processors=[users]),
        ek.Feature("item", ek.Table.random("items", 3, 2)),
    ]
    return ek.interop.to_torch(Trainer(ek.Engine(features), Adagrad(0.1)), fused=fused), users


def request(*users):
    return {"user": list(users), "item": [0] * len(users)}


def state_of(module):
    return {name: tensor.tolist() for name, tensor in module.state_dict().items()}


@pytest.mark.parametrize("fused", [True, False])
def test_ids_are_admitted_only_while_training(fused):
    module, users = module_of(fused=fused)
    with torch.no_grad():
        module(request("ann"))
    module.eval()(request("ann")).sum().backward()
    module.train().requires_grad_(False)(request("ann"))
    assert users.count == 0
    (before := module.requires_grad_()(request("ann"))).sum().backward()
    if not fused:
        module.optimizer.step()
    assert users.count == 1
    torch.testing.assert_close(module(request("ann"))[:, :2], before[:, :2] - 0.1)


def test_a_selection_that_the_trainer_prepared():
    module, _ = module_of()
    prepared = module.trainer.prepare({"user": ["ann"]}, features=["user"])
    (before := module(prepared)).sum().backward()
    torch.testing.assert_close(module(prepared), before - 0.1)


def test_activation_checkpointing_counts_an_id_once():
    module, users = module_of(min_count=2)
    for count in (0, 1):
        checkpoint(lambda: module(request("ann")).square(), use_reentrant=False).sum().backward()
        assert users.count == count


def test_a_gradient_never_reaches_a_row_that_has_gone_to_another_id():
    module, _ = module_of(1, fused=False)
    module(request("ann")).sum().backward()
    before = module(request("bob"))
    with pytest.raises(ValueError, match="has been freed"):
        module.optimizer.step()
    torch.testing.assert_close(module(request("bob")), before)


@pytest.mark.parametrize("ids", [["ann", "a longer name", "c", "d", "e"], [-1, 2**62, 5, 6, 7]])
def test_the_state_dict_carries_the_vocabulary(ids):
    (module, _), (fresh, _), (served, _) = (module_of(3, min_count=2) for _ in range(3))
    module(request(*ids[:2], *ids[:3])).sum().backward()
    fresh(request(ids[4], ids[4])).sum().backward()
    torch.save(torch.nn.Sequential(module).state_dict(), file := io.BytesIO())
    for other in (fresh, served := ek.interop.to_torch(served.engine)):
        torch.nn.Sequential(other).load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert served(request(*ids)).tolist() == module.engine.lookup(request(*ids)).tolist()
    modules = [module, fresh, copy.deepcopy(module)]
    for each in modules:
        each(request(ids[2])).sum().backward()  # its second sighting
        each(request(ids[3], ids[3])).sum().backward()  # which takes another id's row
    for each in modules:
        assert each.engine.lookup(request(*ids)).tolist() == module.engine.lookup(request(*ids)).tolist()
        assert state_of(each) == state_of(module)


@pytest.mark.parametrize(
    ("part", "damage"),
    [("text", lambda text: text[:1]), ("text", None), ("ids", lambda ids: ids.float()), ("ids", lambda ids: ids[:2])],
)
def test_a_damaged_vocabulary_changes_nothing(part, damage):
    (module, _), (fresh, _) = module_of(), module_of()
    module(request("ann", "bob")).sum().backward()
    state, before = module.state_dict(), state_of(fresh)
    tensor = state.pop(name := f"vocabularies.user.{part}")
    with pytest.raises(RuntimeError, match="vocabularies"):
        fresh.load_state_dict(state if damage is None else state | {name: damage(tensor)}, strict=False)
    assert state_of(fresh) == before


def test_a_used_vocabulary_takes_an_empty_state_but_no_other_kind_of_id():
    (module, users), (numbered, _), (empty, _) = module_of(), module_of(), module_of()
    module(request("ann")), numbered(request(7))
    with pytest.raises(RuntimeError, match="of strings cannot take integers"):
        module.load_state_dict(numbered.state_dict())
    module.load_state_dict(empty.state_dict())
    assert users.count == 0

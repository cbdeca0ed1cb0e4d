"""A `Vocabulary` behind the PyTorch module."""

import copy
import io

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from twins import with_gradients  # noqa: F401

import embedkit as ek
from embedkit.processors import Bucketize, Hash, Remap, Vocabulary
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


@pytest.mark.parametrize("reentrant", [True, False])
def test_activation_checkpointing_never_repeats_a_lookup_with_other_rows(reentrant):
    def gradient(checkpointed, prepared):
        module, _ = module_of(min_count=2, fused=False)
        weight, total = torch.ones(4, requires_grad=True), 0
        for _ in range(2):  # the second sighting admits the id
            batch = module.trainer.prepare(request("ann")) if prepared else request("ann")

            def block(weight, batch=batch):
                return (module(batch) * weight).sum()

            total = total + (checkpoint(block, weight, use_reentrant=reentrant) if checkpointed else block(weight))
        total.backward()
        return weight.grad.tolist(), module.trainer.gradient_norm()

    with pytest.raises(RuntimeError, match=r"trainer\.prepare\(batch\) outside the checkpoint"):
        gradient(True, False)
    assert gradient(True, True) == gradient(False, False)


def test_a_gradient_never_reaches_a_row_that_has_gone_to_another_id():
    module, _ = module_of(1, fused=False)
    module(request("ann")).sum().backward()
    before = module(request("bob"))
    with pytest.raises(ValueError, match="has been freed"):
        module.optimizer.step()
    torch.testing.assert_close(module(request("bob")), before)
    module.zero_grad()
    assert module.trainer.gradient_norm() == 0


@pytest.mark.parametrize("capacity", [2, None])
def test_a_state_dict_that_is_kept_while_rows_change_hands(capacity):
    module, _ = module_of(capacity)
    module(request("ann", "bob")).sum().backward()
    kept, before, everyone = module.state_dict(), state_of(module), request("ann", "bob", "cy", "di")
    vectors = module.engine.lookup(everyone).tolist()
    module.trainer.forget("user", ["ann"])
    module(request("cy", "di")).sum().backward()
    module.load_state_dict(kept)
    assert module.engine.lookup(everyone).tolist() == vectors
    assert capacity is None or state_of(module) == before


def behind(processor):
    engine = ek.Engine([ek.Feature("user", ek.Table.random("users", 3, 2), processors=[processor])])
    return ek.interop.to_torch(Trainer(engine, Adagrad(0.1)), fused=True)


@pytest.mark.parametrize(
    ("saved", "same", "other"),
    [
        (Remap.fit(["ann", "bob"]), Remap({"bob": 1, "ann": 0}), Remap.fit(["bob", "ann"])),
        (Remap([7, 8]), Remap([7, 8], unknown="raise"), Remap([7, 9])),
        (Bucketize([1, 2]), Bucketize([1, 2]), Bucketize([1, 3])),
        (Hash(3), Hash(3), Remap([0, 1, 2])),
    ],
)
def test_a_state_dict_loads_only_where_ids_have_the_same_rows(saved, same, other):
    state = {name: tensor + tensor.is_floating_point() for name, tensor in behind(saved).state_dict().items()}
    before = state_of(wrong := behind(other))
    with pytest.raises(RuntimeError, match=r"processors\.user\.0 gives ids other rows"):
        wrong.load_state_dict(state, strict=False)
    assert state_of(wrong) == before
    as_released = {name: tensor for name, tensor in state.items() if not name.endswith("checksum")}
    for its in (state, as_released):
        (right := behind(same)).load_state_dict(its)
        assert state_of(right)["tables.users"] == state["tables.users"].tolist()


def test_a_state_dict_from_before_a_remap_changed_is_refused():
    kept = (module := behind(Remap(["ann", "bob"]))).state_dict()
    module.trainer.forget("user", ["ann"])
    with pytest.raises(RuntimeError, match="gives ids other rows"):
        module.load_state_dict(kept)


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

import copy
import io
import os
import runpy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import reference
import torch
import torch.nn.functional as F
import torchrec
from reference import POOLINGS, ROOT
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection

import embedkit as ek
from benchmarks import peers
from embedkit.interop import to_torch
from embedkit.processors import PositionWeighted, Remap, Truncate
from embedkit.training import SGD, Adagrad, Adam, Trainer

ratings = runpy.run_path(str(ROOT / "examples/ratings.py"))


@pytest.fixture(autouse=True)
def with_gradients():
    with torch.enable_grad():  # importing the benchmark's peers turns them off
        yield


@pytest.mark.parametrize(("pooling", "weighted"), [*((pooling, False) for pooling in POOLINGS), ("sum", True)])
def test_gradients_match_autograd_in_float64(rng, pooling, weighted):
    table, (ids, offsets) = rng.standard_normal((50, 19), np.float32), reference.bags(rng, 50, rng.integers(0, 9, 40))
    grad, weights = rng.standard_normal((40, 19), np.float32), rng.standard_normal(len(ids), np.float32)
    rows, per_id = (torch.tensor(values, dtype=torch.float64, requires_grad=True) for values in (table, weights))
    options = {"mode": pooling, "per_sample_weights": per_id if weighted else None, "padding_idx": 3}
    F.embedding_bag(torch.tensor(ids), rows, torch.tensor(offsets[:-1]), **options).backward(
        torch.tensor(grad).double()
    )
    touched, grads, weight_grads = ek.embedding_bag_backward(
        table, ids, offsets, grad, pooling=pooling, weights=weights if weighted else None, padding_id=3
    )
    dense = np.zeros_like(table)
    dense[touched] = grads
    np.testing.assert_allclose(dense, rows.grad, atol=1e-5)
    if weighted:
        np.testing.assert_allclose(weight_grads, per_id.grad, atol=1e-5)


@pytest.mark.parametrize("optimizer", ["SGD", "Adagrad", "RowwiseAdagrad", "Adam"])
@pytest.mark.parametrize("weighted", [False, True])
def test_twenty_steps_match_the_peer(rng, optimizer, weighted):
    tables = [reference.table(rng, rows, dim, "float32", f"t{dim}") for rows, dim in [(9, 8), (300, 64), (50, 20)]]
    _, peer_step, peer_tables = peers.training_peer(tables, optimizer, 0.05)
    features = [ek.Feature(table.name, table) for table in tables]
    trainer = Trainer(ek.Engine(features), getattr(ek.training, optimizer)(0.05))
    for _ in range(20):
        lengths = rng.integers(0, 6, (3, 16))
        ids = np.concatenate([rng.integers(0, t.rows, n) for t, n in zip(tables, lengths.sum(axis=1), strict=True)])
        weights = rng.random(len(ids), np.float32) if weighted else None
        batch, grad = (
            ek.Batch.from_lengths(trainer.engine.columns, ids, lengths, weights),
            rng.standard_normal((16, 92), "f4"),
        )
        trainer.step(batch, grad)
        peer_step(*map(peers.tensor, (grad, batch.ids, batch.offsets, weights)))
    for table, theirs in zip(tables, peer_tables, strict=True):
        np.testing.assert_allclose(table.data, theirs.detach(), atol=2e-5)


@pytest.mark.parametrize("source", ["synthetic", "RATINGS"])
def test_learned_position_weights_follow_torchrecs(rng, source):
    if source == "RATINGS" and not os.environ.get(source):
        pytest.skip("set RATINGS to MovieLens' ratings.csv")
    rows = ratings["read_ratings"](os.environ[source]) if source == "RATINGS" else ratings["synthetic_ratings"](200)
    rows = np.sort(rows, order=["user", "time"])
    items, dense = np.unique(rows["item"], return_inverse=True)
    histories = np.split(dense, np.flatnonzero(np.diff(rows["user"])) + 1)
    start, targets = (
        rng.standard_normal((len(items), 16), np.float32) / 4,
        torch.tensor(rng.normal(size=(len(items), 16))),
    )

    config = torchrec.EmbeddingBagConfig(name="t", num_embeddings=len(items), embedding_dim=16, feature_names=["h"])
    collection, positions = (
        torchrec.EmbeddingBagCollection([config], is_weighted=True),
        PositionWeightedModuleCollection({"h": 20}),
    )
    collection.embedding_bags["t"].weight.data.copy_(torch.tensor(start))
    theirs = FeatureProcessedEmbeddingBagCollection(collection, positions)
    optimizer = torch.optim.SGD(theirs.parameters(), 0.5)
    learner = PositionWeighted(np.ones(20), replace=True)
    ours = to_torch(
        Trainer(
            ek.Engine([ek.Feature("h", ek.Table("t", start), processors=[learner])]), SGD(0.5), processors=SGD(0.5)
        ),
        fused=True,
    )

    for _ in range(30):
        chosen = [histories[user] for user in rng.choice(len(histories), 64)]
        bags, wanted = [history[:-1][-20:] for history in chosen], targets[[history[-1] for history in chosen]]
        request = torchrec.KeyedJaggedTensor(
            ["h"], torch.tensor(np.concatenate(bags)), lengths=torch.tensor(list(map(len, bags)))
        )
        optimizer.zero_grad()
        for pooled in (theirs(request).values(), ours(request)):
            (pooled - wanted).square().mean().backward()
        optimizer.step()
    learned = learner.parameters()["weights"]
    assert np.abs(learned - 1).max() > 0.1
    np.testing.assert_allclose(learned, positions.position_weights["h"].detach(), atol=1e-5)
    np.testing.assert_allclose(start, collection.embedding_bags["t"].weight.detach(), atol=1e-5)


def module_of(optimizer, format="float32"):
    table = ek.Table("t", np.random.default_rng(0).normal(size=(4, 3))).astype(format)
    chain = [Remap(list("abcd")), Truncate(3), PositionWeighted([1, 2, 3])]
    return to_torch(
        Trainer(ek.Engine([ek.Feature("k", table, processors=chain)]), optimizer, processors=optimizer), fused=True
    )


def state_of(module):
    return {name: tensor.tolist() for name, tensor in module.state_dict().items()}


LIKED, DISLIKED = {"k": [["a", "b"], ["c"]]}, {"k": [["b"], ["c", "a"]]}


def test_two_forwards_make_one_step_with_the_summed_gradients():
    module, twin = module_of(Adagrad(0.1)), module_of(Adagrad(0.1)).trainer
    liked, disliked, unused = module(LIKED), module(DISLIKED), module(LIKED)
    (liked * disliked).sum().backward()
    twin.step({"k": LIKED["k"] + DISLIKED["k"]}, torch.cat([disliked, liked]))
    assert unused.requires_grad and module.trainer.steps == 1
    for name, values in to_torch(twin, fused=True).state_dict().items():
        np.testing.assert_allclose(module.state_dict()[name], values, rtol=1e-6)


def test_no_grad_a_frozen_module_and_a_failed_backward_change_nothing():
    module, twin = module_of(SGD(0.1)), module_of(SGD(0.1))
    before = state_of(module)
    with torch.no_grad():
        assert not module(LIKED).requires_grad
    assert not (frozen := to_torch(module.engine))(LIKED).requires_grad and not list(frozen.parameters())
    with pytest.raises(ValueError, match="must be finite"):
        (module(LIKED) / 0).sum().backward()
    never_reached = module(DISLIKED).sum()
    never_reached.register_hook(lambda grad: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        (never_reached + module(LIKED).sum()).backward()
    assert state_of(module) == before
    for its in (module, twin):
        its(LIKED).sum().backward()
    assert state_of(module) == state_of(twin) != before


def test_the_output_is_not_copied(monkeypatch):
    module, results = module_of(SGD(1)), []
    lookup = module.engine.lookup
    monkeypatch.setattr(module.engine, "lookup", lambda batch: results.append(lookup(batch)) or results[0])
    assert module(LIKED).data_ptr() == results[0].ctypes.data


@pytest.mark.parametrize("format", ["float32", "bfloat16"])
def test_state_dict_and_deepcopy_resume_to_the_same_bits(format):
    model, fresh = (torch.nn.Sequential(module_of(Adam(0.1), format), torch.nn.Linear(3, 1)) for _ in range(2))
    model(LIKED).sum().backward()
    torch.save(model.state_dict(), file := io.BytesIO())
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    models = [model, fresh, copy.deepcopy(model)]
    for its in models:
        its(DISLIKED).sum().backward()
    assert state_of(models[0]) == state_of(models[1]) == state_of(models[2]) and model[0].trainer.steps == 2


def test_a_state_dict_that_does_not_fit_changes_nothing():
    module = module_of(Adam(0.1))
    before, state = (
        state_of(module),
        {name: tensor + tensor.is_floating_point() for name, tensor in module.state_dict().items()},
    )
    with pytest.raises(RuntimeError, match=r"tables.t is float32\[2, 3\], not float32\[4, 3\]"):
        module.load_state_dict(state | {"tables.t": state["tables.t"][:2]})
    assert state_of(module) == before
    to_torch(module.engine).load_state_dict(state)  # a frozen module has no use for the optimizer's state
    assert module.engine.tables["t"].data.tolist() == state["tables.t"].tolist()


def test_threads_and_refilled_arrays_lose_no_update():
    table, ids = ek.Table("t", np.zeros((4, 1))), np.array([0])
    module = to_torch(Trainer(ek.Engine([ek.Feature("k", table)]), SGD(1)), fused=True)
    first = module(batch := ek.Batch(["k"], ids, [0, 1]))
    ids[0] = 1
    (first + module(batch)).sum().backward()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda row: [module({"k": [row]}).sum().backward() for _ in range(200)], range(4)))
    assert table.data[:, 0].tolist() == [-201, -201, -200, -200]

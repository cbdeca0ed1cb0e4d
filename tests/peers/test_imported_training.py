"""An imported table is trained as PyTorch would have trained its module."""

import inspect

import numpy as np
import pytest
import torch
import torchrec
from torch import nn
from twins import with_gradients  # noqa: F401

import embedkit as ek
from embedkit.interop import from_torch
from embedkit.training import SGD, Trainer

pytestmark = pytest.mark.usefixtures("with_gradients")
IDS = torch.tensor([[0, 1], [4, 0], [1, 1]])


@pytest.fixture(params=["as imported", "saved and loaded"])
def imported(request, tmp_path):
    def build(model, **options):
        engine = from_torch(model, **options)
        if request.param == "as imported":
            return engine
        ek.save(engine, tmp_path / "model")
        return ek.load(tmp_path / "model", mmap=False)

    return build


def step(engine, optimizer=None):
    """One SGD step in which every feature looks up IDS, and every output's gradient is 1."""
    batch = engine.prepare({feature.key: IDS.numpy() for feature in engine.features})
    Trainer(engine, optimizer or SGD(1)).step(batch, np.ones((len(IDS), engine.width)))


def step_in_pytorch(*modules):
    (sum(module(IDS).sum() for module in modules) * torch.ones(1, requires_grad=True)).backward()
    torch.optim.SGD(nn.ModuleList(modules).parameters(), 1).step()


SAME_AS_IN_PYTORCH = [
    {"padding_idx": 0},
    {"padding_idx": -1},
    {"norm_type": 1.0},  # which matters only with max_norm
    {"sparse": True, "padding_idx": 1},
    {"_weight": torch.arange(20.0).reshape(5, 4), "padding_idx": 1},
    {"_freeze": True},
    {"device": "cpu", "dtype": torch.float64},
    {"mode": "sum", "padding_idx": 0},
    {"mode": "max", "padding_idx": 0},
    {"include_last_offset": True},
]
CASES = [
    (kind, options)
    for kind in (nn.Embedding, nn.EmbeddingBag)
    for options in SAME_AS_IN_PYTORCH
    if options.keys() <= inspect.signature(kind).parameters.keys()
]


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_no_option_is_left_out(kind):
    tested = {"num_embeddings", "embedding_dim", "max_norm", "scale_grad_by_freq"}.union(*SAME_AS_IN_PYTORCH)
    assert inspect.signature(kind).parameters.keys() <= tested


@pytest.mark.parametrize(("kind", "options"), CASES)
def test_an_option_trains_as_in_pytorch(kind, options, imported):
    module = kind(5, 4, **options)
    engine = imported(module, length=2 if kind is nn.Embedding else None)
    np.testing.assert_allclose(engine.lookup({"embedding": IDS.numpy()}), module(IDS).detach().flatten(1), atol=1e-6)
    step(engine), step_in_pytorch(module)
    np.testing.assert_allclose(engine.tables["embedding"].data, module.weight.detach(), atol=1e-6)


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_max_norm_is_refused(kind, imported):
    with pytest.raises(ValueError, match="max_norm"):
        imported(kind(5, 4, max_norm=1))


@pytest.mark.parametrize("option", ["_freeze", "scale_grad_by_freq"])
@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_a_frozen_table_or_one_scaled_by_frequency_is_trained_only_when_it_is_named(kind, option, imported):
    fixed = kind.from_pretrained(torch.zeros(5, 4), freeze=option == "_freeze", scale_grad_by_freq=option != "_freeze")
    model = nn.ModuleDict({"fixed": fixed, "free": kind(5, 4, _weight=torch.zeros(5, 4))})
    with torch.no_grad():
        engine = imported(model)
    step(engine)
    assert engine.tables["free"].data.any() and not engine.tables["fixed"].data.any()
    step(engine, {"fixed": SGD(1)})
    assert engine.tables["fixed"].data.any()


def test_a_parametrized_weight_that_is_imported_under_no_grad_is_not_frozen():
    module = nn.utils.parametrize.register_parametrization(nn.Embedding(5, 4), "weight", nn.Tanh())
    with torch.no_grad():
        engine = from_torch(module)
    step(engine)
    np.testing.assert_allclose(engine.tables["embedding"].data[4], module.weight[4].detach() - 1, atol=1e-6)


@pytest.mark.parametrize(
    "members",
    [
        [(nn.Embedding, 0), (nn.Embedding, 0)],
        [(nn.EmbeddingBag, 0), (nn.Embedding, 0)],
        [(nn.EmbeddingBag, 0), (nn.Embedding, None)],
        [(nn.EmbeddingBag, 0), (nn.EmbeddingBag, 1)],
    ],
)
def test_tied_weights_with_padding_train_as_in_pytorch(members, imported):
    first, second = (kind(5, 4, padding_idx=padding) for kind, padding in members)
    second.weight = first.weight
    engine = imported(nn.ModuleDict({"tower": nn.ModuleList([first, second])}))
    step(engine), step_in_pytorch(first, second)
    np.testing.assert_allclose(engine.tables["tower.0"].data, first.weight.detach(), atol=1e-6)


def test_a_row_that_one_of_two_tied_embeddings_pads_stays_fixed(imported):
    model = nn.ModuleList([nn.Embedding(5, 4), nn.Embedding(5, 4, padding_idx=0)])
    model[0].weight = model[1].weight
    step(engine := imported(model))
    assert not engine.tables["0"].data[0].any()


def test_torchrec_collections_keep_their_padding_and_frozen_tables(imported):
    def configs(kind, *names):
        return [kind(name=name, num_embeddings=5, embedding_dim=4, feature_names=[name]) for name in names]

    sequences = torchrec.EmbeddingCollection(configs(torchrec.EmbeddingConfig, "padded", "still"))
    bags = torchrec.EmbeddingBagCollection(configs(torchrec.EmbeddingBagConfig, "free", "fixed"))
    sequences.embeddings["padded"].padding_idx = 0
    sequences.embeddings["still"].requires_grad_(False), bags.embedding_bags["fixed"].requires_grad_(False)
    engine = imported(nn.ModuleDict({"s": sequences, "b": bags}), length=2)
    before = {name: table.data.copy() for name, table in engine.tables.items()}
    step(engine)
    changed = {name: np.flatnonzero((t.data != before[name]).any(axis=1)).tolist() for name, t in engine.tables.items()}
    assert changed == {"s.padded": [1, 4], "s.still": [], "b.free": [0, 1, 4], "b.fixed": []}


def test_a_search_leaves_out_an_embeddings_padding_row():
    module = nn.Embedding.from_pretrained(torch.tensor([[0.0], [-1], [-2]]), padding_idx=0)
    assert from_torch(module).top_k("embedding", [1.0], 3)[0].tolist() == [1, 2, None]

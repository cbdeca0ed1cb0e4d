from itertools import product

import numpy as np
import pytest
import torch
import torchrec
from safetensors.torch import save_file
from torch import nn
from torch.ao import quantization
from torch.ao.nn import quantized
from torchrec import DataType, EmbeddingBagConfig, PoolingType
from torchrec.modules import feature_processor_ as fp
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.quant import embedding_modules as quant

import embedkit as ek

IDS, OFFSETS = torch.tensor([1, 2, 2, 9, 0, 4]), torch.tensor([0, 3, 3, 4, 6])
QCONFIGS = [quantization.float_qparams_weight_only_qconfig, quantization.float_qparams_weight_only_qconfig_4bit]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_same(module, expected, offsets=OFFSETS):
    result = ek.interop.from_torch(module, name="f").lookup(ek.Batch(["f"], IDS, offsets))
    np.testing.assert_allclose(result, expected.detach().float(), atol=2e-6)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("padding_idx", [None, 2, -1])
def test_float_modules(mode, padding_idx):
    bag = nn.EmbeddingBag(10, 6, mode=mode, padding_idx=padding_idx)
    assert_same(bag, bag(IDS, OFFSETS[:-1]))
    plain = nn.Embedding.from_pretrained(torch.randn(10, 6).bfloat16(), padding_idx=padding_idx)
    assert_same(plain, plain(IDS), range(7))


@pytest.mark.parametrize("qconfig", QCONFIGS)
def test_quantized_modules(qconfig):
    bag, plain = nn.EmbeddingBag(10, 8, include_last_offset=True), nn.Embedding(10, 8)
    bag.weight.data[2], bag.weight.data[4] = 0.25, 0
    bag.qconfig = plain.qconfig = qconfig
    bag, plain = quantized.EmbeddingBag.from_float(bag), quantized.Embedding.from_float(plain)
    assert_same(bag, bag(IDS, OFFSETS)[:4])
    if qconfig is QCONFIGS[0]:  # PyTorch's own 4-bit Embedding returns nothing
        assert_same(plain, plain(IDS), range(7))


def collection(kind):
    """Tables with two features, and a feature with two tables."""
    mean = PoolingType.MEAN if kind == "unweighted" else PoolingType.SUM
    configs = [
        EmbeddingBagConfig(name="t", num_embeddings=10, embedding_dim=8, feature_names=["b", "a"]),
        EmbeddingBagConfig(name="u", num_embeddings=10, embedding_dim=24, feature_names=["c"], pooling=mean),
        EmbeddingBagConfig(name="v", num_embeddings=10, embedding_dim=32, feature_names=["a"]),
    ]
    module = torchrec.EmbeddingBagCollection(configs, is_weighted=kind != "unweighted")
    if kind == "positions":
        module = FeatureProcessedEmbeddingBagCollection(module, fp.PositionWeightedModuleCollection({"a": 5, "c": 4}))
    if kind == "position dict":
        module = FeatureProcessedEmbeddingBagCollection(module, {key: fp.PositionWeightedModule(4) for key in "abc"})
    for parameter in module.parameters():
        parameter.data.normal_()
    return module


def quantize(module, dtype):
    observer = quantization.PlaceholderObserver.with_args
    module.qconfig = quantization.QConfig(activation=observer(dtype=torch.float), weight=observer(dtype=dtype))
    processed = isinstance(module, FeatureProcessedEmbeddingBagCollection)
    return (quant.FeatureProcessedEmbeddingBagCollection if processed else quant.EmbeddingBagCollection).from_float(
        module
    )


def features(weighted=True):
    lengths = torch.randint(0, 5, (18,))
    count = int(lengths.sum())
    return torchrec.KeyedJaggedTensor(
        list("cab"), torch.randint(0, 10, (count,)), torch.rand(count) if weighted else None, lengths
    )


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        *product(
            ["unweighted", "weighted", "positions"], [None, torch.half, torch.qint8, torch.quint4x2, torch.quint2x4]
        ),
        ("position dict", None),
    ],
)
def test_collections_keep_their_names_and_values(kind, dtype):
    module = quantize(collection(kind), dtype) if dtype else collection(kind)
    engine = ek.interop.from_torch(module)
    for batch in [features(), features(weighted=kind == "weighted")]:
        expected = module(batch)
        assert list(engine.columns) == expected.keys() and "a@v" in engine.columns
        np.testing.assert_allclose(engine.lookup(ek.Batch.from_torchrec(batch)), expected.values().detach(), atol=1e-5)


def test_a_quantized_state_dict_gives_the_modules_rows(tmp_path):
    module = quantize(collection("unweighted"), torch.qint8)
    save_file({name: value.clone() for name, value in module.state_dict().items()}, tmp_path / "c")
    config = {"features": {"c": {"table": "u", "pooling": "mean"}}, "tables": {"u": {"format": "int8", "dim": 24}}}
    batch = features(weighted=False)
    result = ek.interop.from_checkpoint(tmp_path / "c", config).lookup(ek.Batch.from_torchrec(batch))
    np.testing.assert_allclose(result, module(batch)["c"], atol=1e-5)


def test_an_int4_state_dict_points_to_from_torch():
    state = quantize(collection("unweighted"), torch.quint4x2).state_dict()
    with pytest.raises(ValueError, match=r"UInt4Tensor.*use from_torch"):
        ek.interop.from_checkpoint(state, {"features": {"c": {"table": "u", "pooling": "mean"}}})


def test_the_engine_does_not_follow_further_training():
    module = nn.Embedding.from_pretrained(torch.ones(3, 2))
    engine = ek.interop.from_torch(module)
    module.weight.data += 1
    assert (engine.tables["embedding"].data == 1).all()


class Scaled(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids) * 2


class Custom(fp.FeatureProcessorsCollection):
    def forward(self, features):
        return features


def hooked():
    module = nn.Embedding(3, 2)
    module.register_forward_hook(lambda module, given, result: result * 2)
    return module


def changed(change):
    module = collection("weighted")
    change(module.embedding_bags["t"])
    return module


def pruned():
    config = EmbeddingBagConfig(
        name="t",
        num_embeddings=9,
        embedding_dim=8,
        feature_names=["a"],
        data_type=DataType.INT8,
        num_embeddings_post_pruning=4,
    )
    return quant.EmbeddingBagCollection([config], False, torch.device("cpu"))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nn.Linear(2, 2), "Linear"),
        (lambda: Scaled(3, 2), "Scaled"),
        (lambda: nn.Embedding(3, 2, max_norm=1), "max_norm"),
        (lambda: nn.Embedding(3, 2, device="meta"), "meta device"),
        (lambda: FeatureProcessedEmbeddingBagCollection(collection("weighted"), Custom()), "processor Custom"),
        (lambda: changed(lambda bag: setattr(bag, "padding_idx", 1)), "table 't' is no longer"),
        (lambda: changed(lambda bag: setattr(bag, "forward", print)), "has been replaced"),
        (hooked, "forward hooks"),
        (pruned, "num_embeddings_post_pruning"),
    ],
)
def test_what_cannot_be_represented_is_refused_by_name(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ek.interop.from_torch(build())


def test_a_variable_stride_is_refused():
    batch = torchrec.KeyedJaggedTensor(
        ["a", "b"], IDS[:4], lengths=torch.ones(4).int(), stride_per_key_per_rank=[[1], [3]]
    )
    with pytest.raises(ValueError, match="variable stride"):
        ek.Batch.from_torchrec(batch)

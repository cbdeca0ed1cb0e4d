import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torchrec
from safetensors.torch import save_model
from torch import nn
from torch.ao import quantization
from torchrec.models.dlrm import DLRM
from torchrec.modules import feature_processor_, mc_embedding_modules, mc_modules
from torchrec.quant import embedding_modules as quant

import embedkit as ek
from embedkit.interop import from_checkpoint, from_torch

IDS = torch.tensor([[1, 2], [9, 0]])
DATA = {"user.seen": IDS.tolist(), "fields.0": [3, 4], "item": [5, 6]}
CONFIG = {
    "features": {
        "user.seen": {"table": "user.seen", "pooling": "mean"},
        "fields.0": {"table": "fields.0", "pooling": "sum"},
        "item": {"table": "item", "pooling": "sum"},
    }
}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.user = nn.ModuleDict({"seen": nn.EmbeddingBag(10, 4), "embed_projection": nn.Linear(4, 4)})
        self.fields = nn.ModuleList([nn.Embedding(10, 6, dtype=torch.bfloat16)])
        self.item = nn.Embedding(10, 4)
        self.item.weight = self.user["seen"].weight
        self.members = nn.Parameter(torch.ones(2, 2))
        self.loss = nn.CosineEmbeddingLoss()

    def forward(self):
        parts = self.user["seen"](IDS), self.fields[0](torch.tensor([3, 4])), self.item(torch.tensor([5, 6]))
        return torch.cat(parts, 1).detach()


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    return Model()


@pytest.fixture
def one_rank():
    dist.init_process_group("fake", rank=0, world_size=1, store=dist.HashStore())
    yield
    dist.destroy_process_group()


def assert_imported(engine, model):
    assert list(engine.columns) == list(DATA) and list(engine.tables) == ["user.seen", "fields.0"]
    np.testing.assert_allclose(engine.lookup(DATA), model(), atol=1e-6)


def compiled_inside(model):
    model.item = torch.compile(model.item, backend="eager")
    return nn.DataParallel(model)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: model,
        torch.compile,
        nn.DataParallel,
        lambda model: torch.compile(nn.parallel.DistributedDataParallel(model, init_sync=False)),
        torch.optim.swa_utils.AveragedModel,
        compiled_inside,
    ],
)
def test_a_model_imports_wrapped_or_not_and_live_or_saved(model, wrap, one_rank):
    wrapped = wrap(model)
    torch.save({"epoch": 1, "state_dict": wrapped.state_dict()}, "c.pt")
    assert_imported(from_torch(wrapped), model)
    assert_imported(from_checkpoint(wrapped.state_dict(), CONFIG), model)
    assert_imported(from_checkpoint("c.pt", CONFIG), model)


def test_a_wrapped_module_is_like_a_bare_one():
    assert list(from_torch(torch.compile(nn.EmbeddingBag(3, 2)), name="f").columns) == ["f"]


def test_a_module_under_two_names_is_two_features_of_one_table(model):
    model.again = model.fields[0]
    model.user["owner"] = nn.ModuleList([model])
    engine = from_torch(model)
    assert engine.features[-1].name == "again" and engine.features[-1].table is engine.tables["fields.0"]


def test_computed_weights_are_not_taken_for_tied():
    model = nn.ModuleList(nn.utils.parametrizations.weight_norm(nn.Embedding(5, 4)) for _ in range(6))
    result = from_torch(model).lookup({str(i): [2] for i in range(6)})
    np.testing.assert_array_equal(result[0], torch.cat([module.weight[2] for module in model]).detach())


def bags():
    config = torchrec.EmbeddingBagConfig(name="t", num_embeddings=10, embedding_dim=8, feature_names=["a", "b"])
    return torchrec.EmbeddingBagCollection([config])


def sequences():
    keys = {"t": ["a", "b"], "u": ["a"]}
    return torchrec.EmbeddingCollection(
        [torchrec.EmbeddingConfig(name=n, num_embeddings=10, embedding_dim=8, feature_names=keys[n]) for n in keys]
    )


def jagged():
    return torchrec.KeyedJaggedTensor(["a", "b"], torch.arange(6), torch.rand(6), torch.tensor([3, 0, 1, 2]))


def test_a_dlrm_reads_torchrecs_batches():
    model, batch = DLRM(bags(), 4, [8], [4, 1]), jagged()
    engine = from_torch(model)
    assert list(engine.columns) == [f"sparse_arch.embedding_bag_collection.{key}" for key in "ab"]
    expected = model.sparse_arch(batch).flatten(1).detach()
    np.testing.assert_allclose(engine.lookup(ek.Batch.from_torchrec(batch)), expected, atol=1e-6)


@pytest.mark.parametrize("dtype", [None, torch.qint8, torch.quint4x2])
@pytest.mark.parametrize("length", [3, {"s.a@t": 3, "s.b": 2, "s.a@u": 4}])
def test_an_embedding_collection_gives_sequences(dtype, length):
    module, batch = sequences(), jagged()
    if dtype:
        observer = quantization.PlaceholderObserver.with_args
        module.qconfig = quantization.QConfig(activation=observer(dtype=torch.float), weight=observer(dtype=dtype))
        module = quant.EmbeddingCollection.from_float(module)
    engine = from_torch(nn.ModuleDict({"s": module}), length=length)
    result, expected = engine.lookup(ek.Batch.from_torchrec(batch)), module(batch)
    assert list(engine.columns) == [f"s.{name}" for name in expected]
    for name, rows in expected.items():
        padded = rows.to_padded_dense(length if length == 3 else length[f"s.{name}"]).detach()
        np.testing.assert_allclose(result[:, engine.columns[f"s.{name}"]], padded.flatten(1), atol=1e-6)


def test_an_embedding_may_be_a_sequence(model):
    expected = model.item(IDS).flatten(1).detach()
    np.testing.assert_array_equal(from_torch(model.item, length=2).lookup({"embedding": IDS.tolist()}), expected)
    result = from_torch(model, length={"item": 2}).lookup(DATA | {"item": IDS.tolist()})
    np.testing.assert_array_equal(result[:, -8:], expected)


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (sequences, {}, "'a@t' is a sequence"),
        (sequences, {"length": {"a@t": 2}}, "'b' is a sequence"),
        (Model, {"length": 2}, "no EmbeddingCollection"),
        (Model, {"length": {"user.seen": 2}}, "is pooled"),
        (Model, {"length": {"items": 2}}, "is not among the features"),
        (Model, {"skip": ["items"]}, "did you mean 'item'"),
        (lambda: Model().state_dict(), {}, "use from_checkpoint"),
    ],
)
def test_bad_arguments(build, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        from_torch(build(), **options)


class Scaled(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids) * 2


class HashEmbedding(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(3, 2))


def pruned(module):
    configs = module.embedding_configs() if hasattr(module, "embedding_configs") else module.embedding_bag_configs()
    configs[0].pruning_indices_remapping = torch.tensor([0, -1, 1])  # where TorchRec 0.8 keeps it
    return module


def managed():
    collection = bags()
    mapping = mc_modules.MCHManagedCollisionModule(10, torch.device("cpu"), mc_modules.LFU_EvictionPolicy(), 2)
    mappings = mc_modules.ManagedCollisionCollection({"t": mapping}, collection.embedding_bag_configs())
    return mc_embedding_modules.ManagedCollisionEmbeddingBagCollection(collection, mappings)


def hooked_wrapper():
    wrapper = nn.DataParallel(nn.Embedding(3, 2))
    wrapper.register_forward_hook(lambda module, given, result: result * 2)
    return wrapper


def distributed():
    module = nn.Embedding(4, 2)
    tensor = dist.tensor.DTensor.from_local(
        module.weight.data, dist.init_device_mesh("cpu", (1,)), [dist.tensor.Shard(0)]
    )
    module.weight = nn.Parameter(tensor)
    return module


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Scaled(3, 2), "Scaled"),
        (lambda: nn.Embedding(3, 2, max_norm=1), "max_norm"),
        (lambda: torch.jit.script(nn.Embedding(3, 2)), "TorchScript"),
        (HashEmbedding, "bare tensor"),
        (lambda: nn.ParameterDict({"item_emb": torch.ones(3, 2)}), "bare tensor"),
        (lambda: pruned(bags()), "table 't' has pruning_indices_remapping"),
        (lambda: pruned(sequences()), "table 't' has pruning_indices_remapping"),
        (
            lambda: pruned(quant.EmbeddingBagCollection(bags().embedding_bag_configs(), False, torch.device("cpu"))),
            "prun",
        ),
        (managed, "ManagedCollision"),
        (lambda: feature_processor_.PositionWeightedModuleCollection({"a": 2}), "PositionWeighted"),
        (hooked_wrapper, "forward hooks"),
        (distributed, "each rank has a part"),
    ],
)
def test_what_cannot_be_imported_is_refused_by_path_or_skipped(model, build, message, one_rank):
    model.user["odd"] = build()
    with pytest.raises((TypeError, ValueError), match=rf"'user\.odd.*{message}"):
        from_torch(model)
    assert_imported(from_torch(model, skip=["user.odd"]), model)


def test_a_state_dict_whose_rows_are_not_its_ids_is_refused(one_rank):
    config = {"features": {"a": {"table": "t", "pooling": "sum"}}}
    with pytest.raises(ValueError, match="pruned or remapped"):
        from_checkpoint(managed().state_dict(), config)
    with pytest.raises(ValueError, match="each rank has a part"):
        from_checkpoint({"t.weight": distributed().weight}, config)


def test_the_end_of_a_name_that_save_model_dropped_is_refused():
    whole = nn.Embedding(5, 4)
    towers = {"a": whole, "b": nn.Embedding.from_pretrained(whole.weight[2:])}
    save_model(nn.ModuleDict({name: nn.ModuleDict({"t": its}) for name, its in towers.items()}), "c.safetensors")
    with pytest.raises(ValueError, match=r"dropped 'b\.t\.weight'"):
        from_checkpoint("c.safetensors", {"features": {"f": {"table": "t", "pooling": "sum"}}})


def test_a_config_states_a_tie_that_save_model_dropped(model):
    save_model(model, "c.safetensors")
    features = CONFIG["features"] | {"item": {"table": "user.seen", "pooling": "sum"}}
    config = {"features": features, "tables": {"user.seen": {"tensor": "item.weight"}}}
    assert_imported(from_checkpoint("c.safetensors", config), model)


@pytest.mark.parametrize("zipped", [True, False])
def test_the_engine_outlives_its_torch_file(model, zipped):
    torch.save(model.state_dict(), "c.pth", _use_new_zipfile_serialization=zipped)
    engine = from_checkpoint("c.pth", CONFIG)
    torch.save(Model().state_dict(), "c.pth")
    assert_imported(engine, model)


def test_distributed_checkpoints_are_read_only_when_whole(model):
    def save(folder, **options):
        untied = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        dcp.save(untied, storage_writer=dcp.HuggingFaceStorageWriter(folder, **options), no_dist=True)

    save("single")
    save("joined", save_distributed=True, enable_consolidation=True)
    for source in ["single", *Path("single").glob("*.safetensors"), "joined"]:
        np.testing.assert_allclose(from_checkpoint(source, CONFIG).lookup(DATA), model(), atol=1e-6)
    dcp.save(model.state_dict(), checkpoint_id="parts", no_dist=True)
    for source in ["parts", "joined/sharded", *Path("joined/sharded").glob("*.safetensors")]:
        with pytest.raises(ValueError, match="consolidate"):
            from_checkpoint(source, CONFIG)


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: torch.save({"x": Trap()}, path), "more than tensors"),
        (lambda path: torch.save({"x": Trap()}, path, _use_new_zipfile_serialization=False), "more than tensors"),
        (lambda path: torch.save(nn.Embedding(3, 2), path), r"sparse\.Embedding.*state_dict\(\)"),
        (lambda path: torch.save(torch.ones(3, 2), path), "a Tensor, not a state dict"),
        (lambda path: torch.jit.script(nn.Embedding(3, 2)).save(path), "TorchScript"),
        (lambda path: Path(path).write_bytes(b"\x80\2"), "cannot read it"),
    ],
)
def test_only_tensors_are_unpickled(write, message):
    write("c.pt")
    with pytest.raises(ValueError, match=rf"^c\.pt: .*{message}"):
        from_checkpoint("c.pt", CONFIG)
    assert not os.path.exists("sprung")


def test_a_model_with_string_ids_goes_from_torch_save_to_vectors_by_the_command_line():
    users, films = ["007", "7", "ann"], ["Heat", "Alien", "Amélie", "1917"]
    model = nn.ModuleDict(
        {
            "user": nn.Embedding(4, 8),
            "seen": nn.EmbeddingBag(4, 8),
            "recent": nn.Embedding(4, 8),
            "top": nn.Linear(8, 1),
        }
    )
    model["recent"].weight = model["seen"].weight
    torch.save(model.state_dict(), "model.pt")
    Path("users.txt").write_text("\n".join(users), "utf-8")
    Path("films.txt").write_text("\n".join(films), "utf-8")
    Path("model.toml").write_text("""
        [features.user]
        table = "user"
        pooling = "sum"
        processors = [{ name = "remap", ids = { file = "users.txt", first_row = 1 }, unknown = 0 }]

        [features.seen]
        table = "seen"
        pooling = "mean"
        processors = [{ name = "remap", ids = { file = "films.txt" } }]

        [features.recent]
        table = "recent"
        key = "seen"
        length = 2
        processors = [
            { name = "truncate", length = 2, keep = "last" },
            { name = "remap", ids = { file = "films.txt" } },
        ]
    """)
    samples = {"user": ["7", "007", "new"], "seen": [["1917", "Heat", "Amélie"], [], ["Alien"]]}
    pq.write_table(pa.table(samples), "samples.parquet")
    Path("parts").mkdir()
    Path("parts/_SUCCESS").touch()
    for number, part in enumerate([pa.table(samples)[:2], pa.table(samples)[2:]]):
        pq.write_table(part, f"parts/part-0000{number}.snappy.parquet")
    Path("samples.csv").write_text("user,seen\n7,1917|Heat|Amélie\n007,\nnew,Alien\n", "utf-8")
    for line in [
        "convert model.pt m.safetensors --config model.toml",
        "lookup m.safetensors samples.parquet out.npy",
        "lookup m.safetensors parts from_parts.npy",
        "lookup m.safetensors samples.csv from_csv.npy --list seen=|",
    ]:
        subprocess.run([sys.executable, "-m", "embedkit", *line.split()], check=True)

    seen = [torch.tensor([films.index(film) for film in bag], dtype=torch.long) for bag in samples["seen"]]
    recent = nn.utils.rnn.pad_sequence([model["recent"](bag[-2:]) for bag in seen], batch_first=True)
    parts = (
        model["user"](torch.tensor([2, 1, 0])),
        model["seen"](torch.cat(seen), torch.tensor([0, 3, 3])),
        recent.flatten(1),
    )
    for output in ("out.npy", "from_parts.npy", "from_csv.npy"):
        np.testing.assert_allclose(np.load(output), torch.cat(parts, 1).detach(), atol=1e-6)
    assert list(ek.load("m.safetensors").tables) == ["user", "seen"]

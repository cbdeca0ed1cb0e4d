import os
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import reference
from reference import ROOT, T
from safetensors.numpy import load_file, save_file

import embedkit as ek

FEATURE = {"table": "t", "pooling": "sum"}
TOML = '[features]\nf = { table = "t", pooling = "sum" }  # é\n'


@pytest.fixture
def checkpoint(tmp_path):
    tensors = {"m.embedding_bags.t.weight": T, "m.p": np.float32([1, 0.5]), "a.u.weight": T, "b.u.weight": T}
    packed = np.full((2, 16), 255, np.uint8)
    save_file(
        tensors
        | {
            "embedding_bags.q.weight": packed,
            "packed": packed,
            "m.position_weights.h": T[0],
            "d.weight": T.astype(float),
        },
        tmp_path / "c",
    )
    return tmp_path / "c"


def test_features_come_from_the_config(checkpoint):
    features = {
        "a": FEATURE | {"position_weights": "p"},
        "b": {"table": "d", "pooling": "mean", "key": "a", "weighted": False},
        "c": {"table": "x", "pooling": "max", "key": "a", "padding_id": 3},
    }
    engine = ek.interop.from_checkpoint(checkpoint, {"features": features, "tables": {"x": {"tensor": "a.u.weight"}}})
    assert engine.lookup(ek.Batch.from_lists({"a": [[1, 3]]}, {"a": [[10, 10]]}))[0, ::4].tolist() == [4, 3, 20]


@pytest.mark.parametrize("format", reference.RELEASED_FORMATS)
@pytest.mark.parametrize("alignment", [1, 16])
def test_torchrec_rows_are_relaid_not_requantized(rng, tmp_path, format, alignment):
    table = reference.table(rng, 7, 20, format)
    rows = table.data.view(np.uint8)
    if format == "int8":
        halves = rows[:, 20:].view(np.float32).astype(np.float16)
        rows[:, 20:] = halves.astype(np.float32).view(np.uint8)
        rows = np.hstack([halves.view(np.uint8), rows[:, :20]])
    elif format in reference.BITS:
        rows = np.roll(rows, 4, axis=1)
    save_file(
        {
            "embedding_bags.t.weight": np.pad(rows, [(0, 0), (0, -rows.shape[1] % alignment)]),
            "own": table.data.view("u1"),
        },
        tmp_path / "c",
    )
    entries = [{}, {"tensor": "own", "layout": "torch"}][: 2 if format in reference.BITS else 1]
    for entry in entries:
        config = {"features": {"f": FEATURE}, "tables": {"t": {"format": format, "dim": 20} | entry}}
        assert ek.interop.from_checkpoint(tmp_path / "c", config).tables["t"].data.tobytes() == table.data.tobytes()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_toml_as_editors_save_it(checkpoint, encoding):
    checkpoint.with_name("c.toml").write_text(TOML, encoding, newline="\r\n")
    assert ek.interop.from_checkpoint(checkpoint, checkpoint.with_name("c.toml")).width == 4


@pytest.mark.parametrize(
    ("feature", "tables", "message"),
    [
        ({"table": "t"}, {}, "features.f: the entry 'pooling' is missing"),
        (FEATURE | {"poling": "sum"}, {}, "unknown entry 'poling' .did you mean 'pooling'"),
        (FEATURE | {"pooling": "avg"}, {}, "not 'avg'"),
        (FEATURE | {"padding_id": 0.5}, {}, "'padding_id' of a feature must be of type int"),
        (FEATURE | {"table": "tt"}, {}, "tables.tt: there is no tensor 'tt.weight'"),
        (FEATURE | {"table": "u"}, {}, "could be any of"),
        (FEATURE | {"position_weights": "z"}, {}, "no tensor 'z'"),
        (FEATURE | {"key": "h"}, {}, "looks like its position weights"),
        (FEATURE, {"t": {"tensor": "packed", "format": "int4", "dim": 24}}, "the entry 'layout' is missing"),
        (FEATURE, {"tt": {}}, "no feature uses tables.tt"),
        (FEATURE, {"t": {"dim": 8}}, "dim is 8"),
        (FEATURE, {"t": {"format": "int8"}}, "holds float32"),
        (FEATURE | {"table": "q"}, {}, "tables.q: the entry 'format' is missing"),
        (FEATURE | {"table": "q"}, {"q": {"format": "int8", "dim": 16}}, "take 20 bytes, or 32 when padded"),
        (FEATURE | {"table": "q"}, {"q": {"format": "int8", "dim": 8}}, "row 0 has the scale nan"),
    ],
)
def test_a_bad_config_lists_the_tensors(checkpoint, feature, tables, message):
    with pytest.raises(ValueError, match=rf"{message}.*The tensors are: .*m\.embedding_bags\.t\.weight F32\[5, 4\]"):
        ek.interop.from_checkpoint(checkpoint, {"features": {"f": feature}, "tables": tables})


@pytest.mark.skipif(not os.environ.get("TWO_TOWER"), reason="set TWO_TOWER to a folder with the trained model")
@pytest.mark.parametrize(("name", "config"), [("fp32", "two_tower.toml"), ("int8", "two_tower_int8.toml")])
def test_a_trained_model_gives_torchrecs_scores_without_torch(python, tmp_path, name, config):
    folder = Path(os.environ["TWO_TOWER"])
    weights, samples = str(folder / f"{name}.safetensors"), str(folder / "test.parquet")
    python(f"""
        import runpy, sys
        sys.modules["torch"] = None
        from embedkit.cli.main import main
        assert main(["convert", {weights!r}, "model.safetensors", "--config", {str(ROOT / "examples" / config)!r}]) == 0
        assert main(["lookup", "model.safetensors", {samples!r}, "pooled.npy"]) == 0
        sys.argv[1:] = {weights!r}, "pooled.npy", "scores.npy"
        runpy.run_path({str(ROOT / "examples/two_tower.py")!r})
    """)
    np.testing.assert_allclose(
        np.load(tmp_path / "scores.npy"), np.load(folder / f"{name}_scores.npy"), rtol=0, atol=1e-5
    )


@pytest.mark.skipif(not os.environ.get("TWO_TOWER"), reason="set TWO_TOWER to a folder with the trained model")
def test_a_trained_model_keeps_its_auc_in_int8_compact():
    folder = Path(os.environ["TWO_TOWER"])
    engine = ek.interop.from_checkpoint(folder / "fp32.safetensors", ROOT / "examples/two_tower.toml")
    dense, samples = load_file(folder / "fp32.safetensors"), pq.read_table(folder / "test.parquet")
    batch, liked = ek.Batch.from_arrow(samples, list(engine.columns)), samples["y"].to_numpy() > 0

    def auc(format):
        user, item = np.hsplit(engine.astype(format).lookup(batch), [80])
        scores = ((user @ dense["u.weight"].T + dense["u.bias"]) * (item @ dense["i.weight"].T + dense["i.bias"])).sum(
            1
        )
        return (scores[liked, None] > scores[~liked]).mean()

    assert auc("float32") == pytest.approx(0.873, abs=0.001) and abs(auc("int8_compact") - auc("float32")) < 0.001


def test_a_config_can_state_a_vocabulary_that_its_features_share():
    stated = {"pooling": "sum", "key": "k", "processors": [{"name": "vocabulary", "capacity": 5, "min_count": 1}]}
    state = {"t.weight": np.zeros((5, 2), np.float32), "u.weight": np.zeros((5, 1), np.float32)}
    engine = ek.interop.from_checkpoint(state, {"features": {name: stated | {"table": name} for name in "tu"}})
    ek.training.Trainer(engine, ek.training.SGD(1)).prepare({"k": ["a"]}, features=["t"])
    assert engine.lookup({"k": ["a", "b"]}).astype(bool).tolist() == [[True] * 3, [False] * 3]

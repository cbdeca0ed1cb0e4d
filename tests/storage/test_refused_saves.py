"""A good file is never lost to a bad model, or to a mistyped path."""

import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import safetensors
from models import with_header, with_manifest

import embedkit as ek
from embedkit.cli.main import main
from embedkit.processors import PositionWeighted, Vocabulary
from embedkit.training import SGD, Trainer

PAIR = {"a": [0], "b": [1]}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def engine_of(rows, format=None, **options):
    table = ek.Table("t", rows, format)
    return ek.Engine([ek.Feature(name, table, **options) for name in "ab"])


def saved_trainer(rate=0.1, value=1.0):
    """A trainer with a file of each kind, and the version at which it started."""
    trainer = Trainer(engine_of(np.full((3, 4), value)), SGD(rate), track_changes=True)
    trainer.save("checkpoint")
    ek.save(trainer.engine, "model")
    trainer.save_delta("delta", trainer.engine.version)
    return trainer, trainer.engine.version


def contents():
    return {name: Path(name).read_bytes() for name in os.listdir()}


def assert_refused(match, *saves):
    before = contents()
    for save in saves:
        with pytest.raises(ValueError, match=match):
            save()
    assert contents() == before


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("format", ["float32", "float16", "bfloat16", "int8", "int4"])
def test_a_row_that_is_not_finite(format, value):
    ek.save(engine := engine_of(np.ones((3, 4))).astype(format), "model")
    data = engine.tables["t"].data
    data[2:].view({"int8": np.float32, "int4": np.float16}.get(format, data.dtype))[0, -1] = value
    assert_refused(
        "row 2 of table 't' is not finite",
        lambda: ek.save(engine, "model"),
        lambda: Trainer(engine, None).save("model"),
    )


@pytest.mark.parametrize(("value", "fault"), [(-np.inf, "is not finite"), (1e14, "has grown")])
def test_a_parameter_that_has_diverged_whether_or_not_it_is_trained(value, fault):
    engine = engine_of(np.ones((3, 4)), processors=[weighted := PositionWeighted([1.0, 2.0])])
    trainer = Trainer(engine, SGD(1), track_changes=True)
    ek.save(engine, "model")
    weighted.parameters()["weights"][1] = value
    assert_refused(
        f"'weights' {fault}",
        lambda: ek.save(engine, "model"),
        lambda: trainer.save("model"),
        lambda: trainer.save_delta("delta", engine.version),
    )


def squared_error(pooled):
    return pooled


def squared_dot(pooled):
    return (pooled[:, :4] * pooled[:, 4:]).sum() * np.roll(pooled, 4, axis=1)


@pytest.mark.parametrize("rate", [3, 10, 100, 1000])
@pytest.mark.parametrize("gradient", [squared_error, squared_dot])
def test_a_run_that_the_gradient_bound_has_stopped(gradient, rate):
    trainer, since = saved_trainer(rate)
    with pytest.raises(ValueError, match="grad"), np.errstate(over="ignore"):
        for _ in range(100):
            trainer.step(PAIR, gradient(trainer.engine.lookup(PAIR)))
    assert_refused(
        "row 0 of table 't' has grown to .*diverged",
        lambda: trainer.save("checkpoint"),
        lambda: trainer.save_delta("delta", since),
        lambda: trainer.save_delta("delta", since, format="int8"),
        lambda: ek.save(trainer.engine, "model"),
        lambda: ek.save(trainer.engine.astype("int8"), "model"),
        lambda: ek.save(pickle.loads(pickle.dumps(trainer.engine)), "model"),
    )


def test_steps_on_other_rows_do_not_hide_rows_that_have_diverged():
    trainer, _ = saved_trainer(1)
    trainer.step(PAIR, np.full((1, 8), 1e14))
    trainer.step({"a": [2], "b": [2]}, np.ones((1, 8)))
    assert_refused(r"has grown to 1e\+14", lambda: trainer.save("checkpoint"))


@pytest.mark.parametrize("bad", [1e30, np.nan])
def test_a_healthy_model_is_saved_after_a_bad_gradient(bad):
    trainer, since = saved_trainer(value=1000.0)
    trainer.step(PAIR, np.ones((1, 8)))
    with pytest.raises(ValueError, match="grad"):
        trainer.step(PAIR, np.full((1, 8), bad))
    trainer.save("checkpoint")
    assert trainer.save_delta("delta", since) == ek.load("checkpoint").version != since


def test_large_values_that_training_did_not_make_are_saved():
    ek.save(engine_of(np.full((3, 4), 2.0**100)), "model")
    assert (ek.load("model").lookup(PAIR) == 2.0**100).all()


def test_a_file_replaces_only_its_own_kind():
    trainer, since = saved_trainer()
    Path("notes.txt").write_text("keep me")
    Path("weights").write_bytes(safetensors.serialize({}))
    for save, own in [
        (lambda path: ek.save(trainer.engine, path), ["model"]),
        (lambda path: trainer.save_delta(path, since), ["delta"]),
        (trainer.save, ["checkpoint", "model"]),
    ]:
        for path in set(contents()) - set(own):
            assert_refused(f"cannot write a {own[0]} to '{path}': the file there is", lambda: save(path))  # noqa: B023
        for path in own:
            os.truncate(path, 100)
            save(path)
            save(path)
            os.truncate(path, 0)
            save(path)
            assert not main(["inspect", path, "--verify"])


@pytest.mark.parametrize("command", ["convert model", "apply model delta --output"])
def test_a_command_needs_force_to_replace_another_kind(command, capsys):
    saved_trainer()
    Path("notes.txt").write_text("keep me")
    for output in ("notes.txt", "checkpoint"):
        before, arguments = contents(), [*command.split(), output]
        assert main(arguments) == 1 and "--force" in capsys.readouterr().err and contents() == before
        assert not main([*arguments, "--force"]) and not main(arguments)
        assert Path(output).read_bytes() == before["model"]


def test_a_tensors_name_must_be_valid_unicode():
    name = "caf\udce9"
    feature = ek.Feature(name, ek.Table.random("t", 3, 4), processors=[Vocabulary(3)])
    assert_refused(
        r"caf\\udce9.* is not valid Unicode",
        lambda: ek.save(ek.Engine([ek.Feature("f", ek.Table.random(name, 3, 4))]), "model"),
        lambda: Trainer(ek.Engine([feature]), SGD(1)).save("model"),
    )
    ek.save(ek.Engine([feature]), "model", metadata={name: name})  # these are escaped inside the manifest
    assert "tables.t" in dict(safetensors.deserialize(Path("model").read_bytes()))
    assert ek.load("model").metadata == {name: name}


def test_a_stored_model_with_such_a_name_still_opens():
    def rename(tree):
        tree["tables.caf\udce9"] = tree.pop("tables.t")

    def rename_everywhere(manifest):
        rename(manifest["tensors"])
        manifest["tables"][0]["name"] = manifest["features"][0]["table"] = "caf\udce9"

    ek.save(engine_of(np.ones((3, 4))).select("a"), path := Path("model"))
    path.write_bytes(with_manifest(with_header(path.read_bytes(), rename), rename_everywhere))
    assert ek.load(path).tables["caf\udce9"].data.sum() == 12

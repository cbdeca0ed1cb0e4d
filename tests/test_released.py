"""The two promises of docs/architecture.md. Each folder in data/ was written by a release: never regenerate it."""

import json
import pickle
import pkgutil
import re

import numpy as np
import pytest
import surface
from models import (
    BATCH,
    FIRST_COLUMNS,
    METADATA,
    RAW_FIRST_COLUMNS,
    RAW_REQUEST,
    TRAINING_REQUEST,
    small_model,
    small_raw_model,
    train,
)
from reference import ROOT, T, as_lists

import embedkit as ek
from embedkit.sharding import Plan, ShardedBackend
from embedkit.training import Trainer

FIRST, SECOND, THIRD = (ROOT / "tests/data" / name for name in ("0.1.0", "c06c524", "d16679a"))


def unpickled(name, release=FIRST):
    if release != FIRST and np.__version__ == "1.26.0":
        pytest.skip("NumPy reads the pickles of NumPy 2 from 1.26.1 on")
    return pickle.loads((release / f"{name}.pickle").read_bytes())


@pytest.mark.parametrize("release", [FIRST, SECOND, THIRD], ids=lambda release: release.name)
def test_the_changelog_has_an_upgrade_step_for_each_break(release):
    steps = "".join(re.findall(r"(?ms)^### Upgrading$.*?(?=^## |\Z)", (ROOT / "CHANGELOG.md").read_text()))
    breaks = surface.breaks(json.loads((release / "surface.json").read_text()), surface.describe())
    assert [text for text in breaks if not re.search(rf"`[^`]*\b{surface.short_name(text)}\b[^`]*`", steps)] == []


@pytest.mark.parametrize(
    ("changed", "complaint"),
    [
        (lambda a, *, c=2: None, "lost b"),
        (lambda b, a=1, *, c=2: None, "by position"),
        (lambda a, new=0, b=1, *, c=2: None, "by position"),
        (lambda a, *, b=1, c=2: None, "changed b"),
        (lambda a, b=5, *, c=2: None, "changed b"),
        (lambda a, b=1, *, c=2, new: None, "now requires new"),
        (lambda a=0, b=1, new=0, *, c=2, other=0: None, None),
    ],
)
def test_what_counts_as_a_break(changed, complaint):
    released = {"f": surface.parameters(lambda a, b=1, *, c=2: None)}
    found = "; ".join(surface.breaks(released, {"f": surface.parameters(changed)}))
    assert complaint in found if complaint else not found
    assert list(surface.breaks(released, {})) == ["f is gone"]


def test_the_compiled_constructor_keeps_its_parameters():
    """Python cannot read this signature, so surface.json lacks it."""
    for batch in ek.Batch(["k"], [7], [0, 1], [2]), ek.Batch(keys=["k"], ids=[7], offsets=[0, 1], weights=[2]):
        assert (batch.keys, as_lists(batch), batch.weights.tolist()) == (("k",), [[7]], [2])


def test_a_pickled_table():
    table = unpickled("table")
    assert table.spec == ek.TableSpec("t", 5, 4, "int4")
    assert ek.embedding(table, range(5)).tolist() == T.tolist()


def test_a_pickled_batch():
    batch = unpickled("batch")
    assert type(batch) is ek.Batch and batch.keys == ("k",)
    assert (as_lists(batch), as_lists(batch, batch.weights)) == ([[0, 1, 2], []], [[1, 2, 4], []])


def test_a_pickled_engine_with_processors():
    engine = unpickled("engine")
    assert engine.lookup(BATCH).tolist() == [np.repeat(FIRST_COLUMNS, 4).tolist(), [0] * 24]
    assert repr(engine) == repr(ek.Engine(small_model().features, bad_ids="skip", threads=2))
    assert engine.features[1].processors[0] is engine.features[3].processors[0]


def test_a_pickled_sharded_engine():
    engine = unpickled("sharded_engine")
    assert "ShardedBackend(<12 shards on 2 workers>)" in repr(engine)
    assert engine.lookup(BATCH).tolist() == [np.repeat(FIRST_COLUMNS, 4).tolist(), [0] * 24]


def test_a_plan():
    text = (FIRST / "plan.json").read_text()
    plan = Plan.from_json(text)
    assert json.loads(plan.to_json()) == json.loads(text)
    assert [(shard.table, shard.cached) for shard in plan.shards] == [("large", True), ("t", False), ("t", False)]
    engine = ek.Engine([ek.Feature("k", ek.Table("t", T))], backend=ShardedBackend(plan))
    assert engine.lookup(BATCH).tolist() == [[17] * 4, [0] * 4]


def test_pickled_classes_and_functions():
    """They are pickled by their module's name, for example as the task of a process pool."""
    for name, thing in unpickled("names", SECOND).items():
        assert thing is pkgutil.resolve_name(name)


def test_pickled_values():
    spec, feature, state, worker, block, plan, backend, *optimizers = unpickled("values", SECOND)
    assert spec == ek.TableSpec("t", 3, 16, "float32") and repr(feature) == repr(small_raw_model().features[1])
    assert state == ek.ProcessorState("n", {"o": 1}) and block == ek.sharding.Block(range(2), range(4), "a")
    assert worker == plan.workers[1] == ek.sharding.Worker("b", "1MB", host="h", disk="1MB")
    assert type(backend) is ek.backends.CpuBackend
    assert [optimizer.l2 for optimizer in optimizers] == [0] * 4
    assert list(map(repr, optimizers)) == [
        "SGD(lr=0.5, weight_decay=0.0)",
        "Adagrad(lr=0.5, eps=0.25, weight_decay=0.0)",
        "RowwiseAdagrad(lr=0.5, eps=1e-08, weight_decay=0.125)",
        "Adam(lr=0.5, betas=(0.25, 0.75), eps=1e-08, weight_decay=0.0)",
    ]


@pytest.mark.parametrize("source", ["file", "engine", "sharded_engine"])
def test_a_model_of_raw_values(source):
    engine = ek.load(SECOND / "model.safetensors", verify=True) if source == "file" else unpickled(source, SECOND)
    for request in RAW_REQUEST, unpickled("batch", SECOND):
        assert engine.lookup(request)[0, ::16].tolist() == RAW_FIRST_COLUMNS
    assert engine.metadata == ({} if source == "sharded_engine" else METADATA)


def test_a_pickled_prepared_batch_is_still_its_engines_own():
    prepared = unpickled("prepared", SECOND)
    assert unpickled("engine", SECOND).lookup(prepared)[0, ::16].tolist() == RAW_FIRST_COLUMNS
    with pytest.raises(ValueError, match="prepare it again"):
        small_raw_model().lookup(prepared)


@pytest.mark.parametrize("source", ["checkpoint", "pickle"])
def test_training_resumes_as_the_release_would(source):
    trainer = (
        Trainer.load(SECOND / "checkpoint.safetensors") if source == "checkpoint" else unpickled("trainer", SECOND)
    )
    if source == "pickle":
        prepared = unpickled("trainer_prepared", SECOND)
        np.testing.assert_array_equal(trainer.engine.lookup(prepared), trainer.engine.lookup(TRAINING_REQUEST))
    train(trainer)
    expected = json.loads((SECOND / "trained.json").read_text())
    np.testing.assert_allclose(trainer.engine.lookup(TRAINING_REQUEST), expected, rtol=2e-6)
    assert trainer.steps == 3 and trainer.processors is trainer.optimizer["d"]


LIVE_REQUEST = {"word": ["old", "gone", "é", "new"], "id": [7, 2**64 - 1, 7, 7]}
LIVE_ANSWERS = np.repeat([[0.5, 0.5], [0, 0.5], [0.5, 0.5], [np.float32(0.91421354), 0.5]], 2, axis=1).tolist()


def test_a_live_engine_and_the_batch_that_it_prepared():
    engine = unpickled("live_engine", THIRD)
    assert engine.lookup(unpickled("live_prepared", THIRD))[0, 0] == LIVE_ANSWERS[3][0]
    for its in (engine, ek.load(THIRD / "base.safetensors", verify=True)):
        assert its.lookup(LIVE_REQUEST).tolist() == LIVE_ANSWERS and its.version == engine.version
        assert its.features[1].processors[0].ids_of([0, 1]).tolist() == [7, 2**64 - 1]
    assert unpickled("engine", THIRD).lookup(RAW_REQUEST)[0, ::16].tolist() == RAW_FIRST_COLUMNS


@pytest.mark.parametrize("source", ["checkpoint", "pickle"])
@pytest.mark.parametrize(("clock", "start", "now"), [("steps", 0, 5), ("user", 1000, 1004)])
def test_a_live_run_keeps_its_clock_its_counts_and_its_deltas(source, clock, start, now, tmp_path):
    checkpoint = THIRD / f"{clock}-clock-checkpoint.safetensors"
    trainer = Trainer.load(checkpoint) if source == "checkpoint" else unpickled(f"{clock}_clock_trainer", THIRD)
    served, (words, ids) = ek.load(checkpoint), (feature.processors[0] for feature in trainer.engine.features)
    assert trainer.engine.lookup(LIVE_REQUEST).tolist() == LIVE_ANSWERS and words.now == ids.now == now
    assert (trainer.gradient_norm() > 0) == ((source, clock) == ("pickle", "steps"))
    assert trainer.expire(start + 1, features="word") == 1 and words.count == 2
    assert trainer.prepare({"id": [9]}, features="id").ids.tolist() == [2], "its first sighting was before the release"
    trainer.save_delta(tmp_path / "delta", served.version)
    assert served.apply(tmp_path / "delta")
    assert served.lookup(LIVE_REQUEST).tolist() == trainer.engine.lookup(LIVE_REQUEST).tolist()


def test_a_trainer_that_stepped_while_it_was_pickled():
    trainer = unpickled("overtaken_trainer", THIRD)
    assert trainer.steps == 6 and trainer.engine.lookup({"word": ["late"], "id": [7]})[0, ::2].tolist() == [
        0.5,
        LIVE_ANSWERS[3][0],
    ]


def test_engines_from_updated():
    request, expected = {"k": ["p", "b"], "small": [4, -5]}, [[10, 0, 6], [2, 2, 5]]
    old, new = unpickled("related_engines", THIRD)
    Trainer(old, ek.training.SGD(1)).step(request, np.ones((2, 3)))
    for engine in (new, ek.load(THIRD / "updated.safetensors", verify=True)):
        assert engine.lookup(request).tolist() == expected
        assert engine.updated("biases", ["p"], [[3]]).lookup(request)[0].tolist() == [10, 3, 6]


def test_a_model_with_options_that_are_now_refused():
    (vocabulary,) = ek.load(THIRD / "never-admits.safetensors").features[0].processors
    assert repr(pickle.loads(pickle.dumps(vocabulary))) == "Vocabulary(2, min_count=2, unknown='raise')"

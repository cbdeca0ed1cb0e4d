"""A `Vocabulary` in a trainer: admitting, evicting, expiring and forgetting."""

import copy
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from example_plugins import Momentum

import embedkit as ek
from embedkit.pipeline import Call, Pipeline, record
from embedkit.processors import Cross, Hash, Modulo, PositionWeighted, Truncate, Vocabulary
from embedkit.training import SGD, Adagrad, Adam, Trainer
from embedkit.training.run_arrays import all_arrays
from embedkit.training.trainer import run_of


def trainer_of(capacity=8, optimizer=None, after=(), format="float32", options=None, **vocabulary):
    """Two features and two tables behind one vocabulary."""
    ids = Vocabulary(capacity, **vocabulary)
    vectors, biases = (
        ek.Table.random("vectors", ids.table_rows, 4, format=format),
        ek.Table.random("biases", ids.table_rows, 1),
    )
    features = [
        ek.Feature("k", vectors, processors=[ids, *after]),
        ek.Feature("bias", biases, key="k", processors=[ids]),
    ]
    return Trainer(ek.Engine(features), optimizer or Adagrad(0.1), **options or {})


def vocabulary_of(trainer):
    return trainer.engine.features[0].processors[0]


def known(trainer):
    vocabulary = vocabulary_of(trainer)
    return set(vocabulary.ids_of(np.flatnonzero(vocabulary.row_mask())).tolist())


def learn(trainer, ids, **options):
    prepared = trainer.prepare({"k": ids}, **options)
    trainer.step(prepared, trainer.engine.lookup(prepared) - 1)
    return prepared


def everything(trainer):
    arrays = {name: array.tobytes() for name, array in all_arrays(run_of(trainer)).items()}
    return arrays | {"version": trainer.engine.version, "stats": trainer.engine.stats()}


def test_only_the_trainer_admits():
    trainer = trainer_of()
    engine = trainer.engine
    assert not engine.lookup({"k": ["a"]}).any() and not len(engine.prepare({"k": ["a"]}).ids) and not known(trainer)
    with pytest.raises(ValueError, match=r"takes only a prepared batch; pass trainer\.prepare"):
        trainer.step({"k": ["a"]}, np.ones((1, 5)))
    prepared = trainer.prepare({"k": [["a", "b"], None]})
    assert engine.lookup(prepared).tobytes() == engine.lookup({"k": [["a", "b"], None]}).tobytes()
    assert engine.stats()["k"] == {"ids": 6, "unknown": 2, "admitted": 2, "evicted": 0}
    assert set(engine.top_k("k", np.ones(4), 5)[0].compressed()) == {"a", "b"}


def test_features_that_read_one_key_count_a_sighting_once():
    trainer = trainer_of(min_count=2)
    assert not len(trainer.prepare({"k": [7]}).ids) and trainer.engine.stats()["bias"]["unknown"] == 1
    assert len(trainer.prepare({"k": [7]}).ids) == 2


@pytest.mark.parametrize("optimizer", [Adam(0.1), Momentum(0.1)], ids=["fused", "plugin"])
@pytest.mark.parametrize("format", ["float32", "bfloat16"])
def test_a_recycled_row_keeps_nothing_of_its_last_owner(optimizer, format):
    used, new = (
        trainer_of(capacity, optimizer, format=format, options={"init": 0.5, "seed": 3}) for capacity in (1, 5)
    )
    second = Trainer(used.engine, {"biases": Adagrad(0.1)})
    second.step(learn(used, ["old"]), np.ones((1, 5)))
    for trainer in (used, new):
        trainer.prepare({"k": ["new"]})
    row = vocabulary_of(new).row_mask().argmax()
    assert known(used) == {"new"} and used.engine.stats()["k"]["evicted"] == 1
    for name, array in all_arrays(run_of(used)).items():
        if "tables." in name:
            assert array[0].tobytes() == all_arrays(run_of(new))[name][row].tobytes(), name
    assert not run_of(second).training.state["biases"]["squares"].any()


def test_a_fresh_row_has_the_deviation_init_and_depends_on_the_seed():
    rows = []
    for seed in (0, 1):
        trainer = trainer_of(2000, options={"init": 0.25, "seed": seed})
        rows.append(trainer.engine.lookup(trainer.prepare({"k": np.arange(2000)})))
    assert rows[0].std() == pytest.approx(0.25, rel=0.03) and not (rows[0] == rows[1]).any()


@pytest.mark.parametrize("form", [dict, pa.table, pd.DataFrame, pl.DataFrame, lambda d: pa.table(d).to_reader()])
def test_text_is_stored_from_any_frame_and_from_the_shared_sample(form):
    ids = Vocabulary(8)
    table = ek.Table.random("t", 8, 2)
    features = [
        ek.Feature(
            "recent",
            table,
            key="seen",
            pooling=None,
            length=2,
            padding_id="",
            processors=[Truncate(2, keep="last"), ids],
        ),
        ek.Feature("item", table, processors=[ids]),
    ]
    trainer = Trainer(ek.Engine(features), SGD(1))
    request, shared = {"item": ["é", None, "b"]}, {"seen": [["cut", "a\0", "b", ""]]}
    prepared = trainer.prepare(form(request), shared=form(shared))
    assert sorted(ids.ids_of(np.flatnonzero(ids.row_mask()))) == ["a\0", "b", "é"]
    assert trainer.engine.lookup(prepared).tobytes() == trainer.engine.lookup(request, shared=shared).tobytes()
    assert trainer.prepare({"item": ["z"]}, features="item").keys == ("item",) and ids.count == 4


def test_ids_from_an_earlier_processor_are_admitted():
    ids = Vocabulary(4)
    feature = ek.Feature("pair", ek.Table.random("t", 4, 2), key=("a", "b"), processors=[Cross(2**62), ids])
    trainer = Trainer(ek.Engine([feature]), SGD(1))
    rows = trainer.prepare({"a": ["x", "y", "x"], "b": [1, 1, 1]}).ids
    assert rows[0] == rows[2] != rows[1] and ids.count == 2


def test_a_processor_after_the_vocabulary_learns():
    trainer = trainer_of(after=[positions := PositionWeighted([1, 1])], options={"processors": SGD(1)})
    learn(trainer, [["a", "b"]])
    assert (positions.parameters()["weights"] != 1).all()


def shifted(batch):
    return batch.replace(ids=(batch.ids + 1) % 8)


@pytest.mark.parametrize(
    ("after", "request_", "options", "message"),
    [
        ([PositionWeighted([1])], {"k": [["x"], ["y", "z"]]}, {}, "only 1 position weights"),
        ([], {"k": [1, 2]}, {}, "holds integers"),
        ([], {"k": ["x", 2]}, {}, "one kind of value"),
        ([], ek.Batch.from_lists({"k": ["x"]}), {}, "a Batch has only its hashes"),
        ([], {"other": ["x"]}, {}, "which the batch lacks"),
        ([], {"k": ["x"]}, {"now": float("nan")}, "now must be finite"),
        ([], {"k": ["x"]}, {"now": "today"}, "now must be an int or a float"),
        ([], {"k": ["x"]}, {"features": ["kk"]}, "no feature 'kk'"),
        ([lambda batch: shifted(batch) if batch.size == 1 else batch], {"k": ["x"]}, {}, "changes the rows"),
    ],
)
def test_a_batch_that_fails_changes_nothing(after, request_, options, message):
    trainer = trainer_of(after=after, options={"track_changes": True})
    learn(trainer, list("abcdefgh"))
    before = everything(trainer)
    with pytest.raises((TypeError, ValueError), match=message):
        trainer.prepare(request_, **options)
    assert everything(trainer) == before


def test_a_bad_id_in_another_feature_admits_nothing():
    ids = Vocabulary(2)
    engine = ek.Engine(
        [ek.Feature("k", ek.Table.random("t", 2, 1), processors=[ids]), ek.Feature("n", ek.Table.random("u", 2, 1))]
    )
    with pytest.raises(IndexError, match="id 2 is outside"):
        Trainer(engine, SGD(1)).prepare({"k": ["a"], "n": [2]})
    assert ids.count == 0


def one_table(*chains, rows=4):
    table = ek.Table.random("t", rows, 1)
    return ek.Engine([ek.Feature(f"f{i}", table, processors=chain) for i, chain in enumerate(chains)])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: one_table([Vocabulary(5)]), "can give row 4, but table 't' has 4 rows"),
        (lambda: one_table([Vocabulary(4, unknown=4)]), "can give row 4"),
        (lambda: one_table([Vocabulary(4), Vocabulary(4)]), "more than one Vocabulary"),
        (lambda: Trainer(one_table([Vocabulary(4)], [Vocabulary(4)]), SGD(1)), "behind two Vocabularies"),
        (lambda: Trainer(one_table([Vocabulary(4), Modulo(2)]), SGD(1)), "a later processor changes its rows"),
        (lambda: Trainer(one_table([Vocabulary(4)]), SGD(1), fixed_rows={"t": [3]}), "has fixed rows among"),
        (lambda: Trainer(one_table([Vocabulary(4)]), SGD(1), init=-1), "init must be"),
        (
            lambda: Trainer(one_table([Hash(4)]), SGD(1)).forget("f0", ["a"]),
            "no Vocabulary or Remap holds the ids of the key 'f0'",
        ),
        (lambda: Trainer(one_table([Hash(4)]), SGD(1)).expire(0, features="f0"), "'f0' has no Vocabulary"),
        (lambda: Trainer(one_table([Vocabulary()], [Hash(4)]), SGD(1)), "that a Vocabulary gives out"),
    ],
)
def test_models_that_cannot_live(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_a_prepared_batch_is_good_until_one_of_its_own_rows_is_freed():
    trainer = trainer_of()
    engine, both = trainer.engine, learn(trainer, ["a", "b"])
    trainer.accumulate(both, np.ones((2, 5)))
    assert trainer.forget("k", ["a", "nobody"]) == 1
    later = trainer.prepare({"k": ["a"]})
    joined = ek.Batch.concat([both, later])
    for stale in (both, both.keep([True] * 4), pickle.loads(pickle.dumps(both)), joined, joined.take([0])):
        for use in (engine.lookup, lambda batch: trainer.step(batch, np.ones((batch.size, 5)))):
            with pytest.raises(ValueError, match="has been freed since this batch was prepared"):
                use(stale)
    with pytest.raises(ValueError, match=r"accumulated batch is out of date: .* has been freed .* discard\(\)"):
        trainer.step()
    trainer.discard()
    assert engine.lookup(joined.take([1, 2])).tobytes() == engine.lookup({"k": ["b", "a"]}).tobytes()
    assert engine.lookup(both.take([1])).any()


def test_a_copy_has_its_own_vocabulary():
    trainer = trainer_of(2)
    learn(trainer, ["a"])
    served, twin = trainer.engine.astype({}), copy.deepcopy(trainer)
    expected = served.lookup({"k": ["a", "b"]})
    theirs = learn(twin, ["z"])
    learn(trainer, ["b", "c"])
    assert (served.lookup({"k": ["a", "b"]}) == expected).all() and known(twin) == {"a", "z"}
    with pytest.raises(ValueError, match="prepare"):
        trainer.engine.lookup(theirs)


def test_expire_follows_the_users_clock_or_the_steps():
    trainer = trainer_of()
    for ids, now in [(["a", "b"], 10.5), (["b", "c"], 20), (["d"], 30)]:
        learn(trainer, ids, now=now)
    assert (trainer.expire(10.5), trainer.expire(20), known(trainer)) == (0, 1, {"b", "c", "d"})
    by_steps = trainer_of()
    for id in range(4):
        learn(by_steps, [id])
    assert (by_steps.expire(by_steps.steps - 1), known(by_steps)) == (3, {3})


def test_what_is_forgotten_is_in_no_later_file(tmp_path):
    trainer = trainer_of(options={"track_changes": True})
    start = trainer.engine.version
    learn(trainer, ["a secret name", "b"])
    traces = [
        b"a secret name",
        trainer.engine.lookup({"k": ["a secret name"]})[0, :4].tobytes(),
        ek.Batch.from_lists({"k": ["a secret name"]}).ids.tobytes(),
    ]
    trainer.save(tmp_path / "before")
    with pytest.raises(TypeError, match="holds integers"):
        trainer.forget("bias", [1])
    assert trainer.forget("bias", {"a secret name"}) == 1 and known(trainer) == {"b"}
    trainer.save(tmp_path / "after")
    trainer.save_delta(tmp_path / "delta", start)
    later = (tmp_path / "after").read_bytes() + (tmp_path / "delta").read_bytes() + pickle.dumps(trainer)
    assert all(trace in (tmp_path / "before").read_bytes() and trace not in later for trace in traces)


def test_updated_takes_ids_and_keeps_the_counts():
    old = trainer_of(min_count=2)
    learn(old, ["a", "a", "once"])
    new = old.updated("k", ["a"], np.ones((1, 4)))
    assert new.engine.lookup({"k": ["a"]})[0, :4].tolist() == [1] * 4
    learn(new, ["once"])
    assert (known(old), known(new)) == ({"a"}, {"a", "once"})
    assert known(old.updated("k", ["never"], np.ones((1, 4)))) == {"a", "never"} and known(old) == {"a"}


def test_a_pipeline_admits_ahead(rng):
    trainer = trainer_of(400)
    records = [{"k": rng.integers(10**9, size=10)} for _ in range(100)]
    for _, prepared in Pipeline(records, Call(trainer.prepare, record)):
        trainer.step(prepared, trainer.engine.lookup(prepared) - 1)
    assert vocabulary_of(trainer).count == 400 and set(records[-1]["k"].tolist()) <= known(trainer)


def test_a_vocabulary_in_two_engines_cannot_change(tmp_path):
    trainer = trainer_of(options={"track_changes": True})
    ek.save(trainer.engine, tmp_path / "base")
    served, other = ek.load(tmp_path / "base"), ek.Engine(trainer.engine.features, bad_ids="skip")
    with pytest.raises(ValueError, match="feature 'k' is also in another engine"):
        learn(trainer, [5])
    assert known(trainer) == set()
    other = ek.Engine(served.features)
    learn(trainer, [5])
    trainer.save_delta(tmp_path / "delta", served.version)
    with pytest.raises(ValueError, match="feature 'k' is also in another engine"):
        served.apply(tmp_path / "delta")
    assert not other.lookup({"k": [5]}).any()
    other = ek.Engine(copy.deepcopy(served.features))
    assert served.apply(tmp_path / "delta") and served.lookup({"k": [5]}).all() and not other.lookup({"k": [5]}).any()


@pytest.mark.parametrize(("part", "lacking"), [("bias", "table 'vectors'"), ("again", "the vocabulary of 'k'")])
def test_a_delta_from_a_part_of_the_model_is_refused(part, lacking, tmp_path):
    features = trainer_of().engine.features
    engine = ek.Engine([*features, ek.Feature("again", features[0].table, key="k", processors=features[0].processors)])
    ek.save(engine.select("k"), tmp_path / "base")
    served, trainer = ek.load(tmp_path / "base"), Trainer(engine.select(part).astype({}), SGD(1), track_changes=True)
    learn(trainer, [5])
    trainer.save_delta(tmp_path / "delta", served.version)
    with pytest.raises(ValueError, match=f"a trainer without {lacking}"):
        served.apply(tmp_path / "delta")


def test_a_row_that_a_delta_hands_to_another_id_starts_afresh_in_a_standby_trainer(tmp_path):
    trainer = trainer_of(1, options={"track_changes": True})
    learn(trainer, [4])
    trainer.save(tmp_path / "base")
    standby = Trainer(served := ek.load(tmp_path / "base", mmap=False), Adagrad(0.1))
    state = run_of(standby).states.of("vectors")["squares"]
    state[:] = 7
    learn(trainer, [5])
    trainer.save_delta(tmp_path / "delta", served.version)
    assert served.apply(tmp_path / "delta") and known(standby) == {5} and not state.any()


@pytest.mark.parametrize("part_of", [lambda engine: engine.select("a"), lambda engine: engine.select("a").astype({})])
def test_saving_a_part_does_not_give_different_models_one_version(part_of, tmp_path):
    versions = set()
    for seed in (1, 2):
        tables = ek.Table.random("a", 4, 2), ek.Table.random("b", 4, 2, seed=seed)
        engine = ek.Engine([ek.Feature(table.name, table) for table in tables])
        ek.save(part_of(engine), tmp_path / "part")
        versions.add(engine.version)
    assert len(versions) == 2


@pytest.mark.parametrize(
    ("bags", "min_count", "expected"),
    [([[1, 2, 3, 4]], 1, {1, 2, 3, 4}), ([[1, 2, 3]], 2, set()), ([[1, 1, 2, 2], [3, 4, 4]], 2, {1, 2, 4})],
)
def test_features_that_keep_different_ids_of_one_key_count_each_once(bags, min_count, expected):
    ids, table = Vocabulary(8, min_count=min_count), ek.Table.random("t", 8, 2)
    features = [ek.Feature(end, table, key="k", processors=[Truncate(2, keep=end), ids]) for end in ("first", "last")]
    Trainer(ek.Engine(features), SGD(1)).prepare({"k": bags})
    assert set(ids.ids_of(np.flatnonzero(ids.row_mask())).tolist()) == expected


@pytest.mark.parametrize("resumed", [False, True])
def test_a_new_trainer_goes_on_with_the_models_count_of_steps(resumed, tmp_path):
    first = trainer_of(4)
    for step in range(50):
        learn(first, [1, 2, 3] if step < 40 else [3])
    first.save(tmp_path / "run")
    second = Trainer(Trainer.load(tmp_path / "run").engine if resumed else first.engine, SGD(1))
    for ids in [7], [7], [8]:
        learn(second, ids)
    assert known(second) == {2, 3, 7, 8}
    assert (
        vocabulary_of(second).now == 53
        and second.expire(45) == 1
        and second.expire(50) == 1
        and known(second) == {7, 8}
    )


def test_forget_takes_raw_ids_behind_other_processors():
    chain = [Truncate(1), ek.processors.Remap([7, 0, 1]), Vocabulary(4)]
    trainer = Trainer(ek.Engine([ek.Feature("k", ek.Table.random("t", 4, 2), processors=chain)]), SGD(1))
    learn(trainer, [7, 0])
    assert trainer.forget("k", [0, 99]) == 1
    assert trainer.engine.lookup({"k": [7, 0]}).any(axis=1).tolist() == [True, False]


@pytest.mark.parametrize("other", [Hash(6), ek.processors.Remap(["a", "b"], [3, 4])])
def test_no_other_feature_may_claim_a_vocabularys_rows(other):
    def trainer_with(processor):
        table = ek.Table.random("t", 6, 2)
        features = [ek.Feature("k", table, processors=[Vocabulary(4)]), ek.Feature("o", table, processors=[processor])]
        return Trainer(ek.Engine(features), SGD(1))

    with pytest.raises(ValueError, match="feature 'o' maps its ids to rows of table 't' that a Vocabulary gives out"):
        trainer_with(other)
    assert trainer_with(ek.processors.Remap(["a"], [4])).prepare({"k": [9], "o": ["a"]}).ids.tolist() == [0, 4]

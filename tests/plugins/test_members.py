"""A plugin's processor gets all that a built-in gets, and is named when it gets the protocol wrong."""

import json

import numpy as np
import pytest
from example_plugins import Shifted, SortedIds
from reference import T

import embedkit as ek
from embedkit.cli.main import main
from embedkit.processors import Bucketize, Cross, Hash, Modulo, PositionWeighted, Remap, Truncate, Unweighted
from embedkit.testing import check_processor
from embedkit.training import SGD, Trainer

pytestmark = pytest.mark.usefixtures("example_plugins")
VOCABULARIES = pytest.mark.parametrize("vocabulary", [Remap, SortedIds])


def engine_with(*processors, table=None):
    return ek.Engine([ek.Feature("k", table or ek.Table("t", T[:, :1].copy()), processors=processors)])


@VOCABULARIES
def test_the_early_size_check(vocabulary):
    with pytest.raises(ValueError, match="can give row 5, but table 't' has 5 rows"):
        engine_with(vocabulary(range(6)), Truncate(2))
    assert engine_with(vocabulary(range(5)), Modulo(1000)).width == 1


@VOCABULARIES
def test_unknown_ids_are_counted_for_each_feature(vocabulary):
    table, ids = ek.Table("t", T), vocabulary([30, 10])
    engine = ek.Engine([ek.Feature(key, table, processors=[Truncate(2), ids]) for key in "abc"])
    engine.lookup({"a": [[10, 11, 12], []], "b": [[], [30]]}, shared={"c": [[7, 8]]})
    assert [tuple(counts.values()) for counts in engine.stats().values()] == [(3, 1), (1, 0), (2, 2)]


@VOCABULARIES
def test_updated_adds_ids(vocabulary):
    old = engine_with(vocabulary([30, 10]))
    new = old.updated("k", [20, 10], [[8], [9]])
    assert new.lookup({"k": [30, 10, 20]}).tolist() == [[1], [9], [8]] and new.tables["t"].rows == 6
    assert old.lookup({"k": [30, 10, 20]}).tolist() == [[1], [2], [0]]


@VOCABULARIES
def test_the_wrong_kind_is_refused(vocabulary):
    for call in (lambda e: e.lookup({"k": ["10"]}), lambda e: e.updated("k", ["10"], [[1]])):
        with pytest.raises(TypeError, match="'k' holds text, which"):
            call(engine_with(vocabulary([30, 10])))


def test_an_index_is_saved_and_mapped_and_the_command_line_knows_the_vocabulary(tmp_path, capsys):
    ek.save(engine_with(SortedIds(np.arange(140_000)[::-1] * 3, np.arange(140_000) % 5)), path := tmp_path / "m")
    built = SortedIds.indexes_built
    loaded = ek.load(path, mmap=True)
    assert SortedIds.indexes_built == built and not loaded.features[0].processors[0].order.flags.writeable
    assert loaded.lookup({"k": [0, 1]}).tolist() == [[5], [0]]
    assert not main(["inspect", str(path), "--json"])
    assert json.loads(capsys.readouterr().out)["vocabularies"] == [{"features": ["k"], "bytes": 3 * 8 * 140_000}]


def test_instances_that_merge_make_one_call():
    table = ek.Table("t", T[:, :1])
    engine = ek.Engine([ek.Feature(f"f{by}", table, key="k", processors=[Shifted(by)]) for by in range(4)])
    before = Shifted.calls
    assert engine.lookup({"k": [[0, 1], []]}).tolist() == [[3, 5, 7, 9], [0] * 4] and Shifted.calls == before + 1


def test_merged_instances_keep_their_keys_when_unsigned_ids_force_them_apart():
    table = ek.Table("t", T[:, :1])
    features = [ek.Feature(key, table, processors=[Shifted(by), Modulo(5)]) for key, by in [("a", 1), ("b", 2)]]
    assert ek.Engine(features).lookup({"a": [2**63 + 1], "b": [-1]}).tolist() == [[(2**63 + 2) % 5 + 1, 2]]


def test_a_merged_built_in_refuses_other_numbers_of_keys():
    both = Modulo.merged([Modulo(2), Modulo(3)])
    assert both(ek.Batch.from_lists({"a": [5], "b": [5]})).ids.tolist() == [1, 2]
    with pytest.raises(ValueError, match="2 merged processors cannot take 3 keys"):
        both(ek.Batch.from_lists({key: [5] for key in "abc"}))


def test_a_step_on_a_raw_batch_is_refused_unless_the_processors_are_pure():
    class Dropping(Truncate):
        def __call__(self, batch):
            return batch.keep(np.random.default_rng().random(len(batch.ids)) < 0.5)

    for impure in (Dropping(1), lambda batch: batch):
        trainer = Trainer(engine_with(impure), SGD(1))
        for method in (trainer.step, trainer.accumulate):
            with pytest.raises(ValueError, match=r"on feature 'k' does not say that it is pure.*\.prepare"):
                method({"k": [0]}, [[1]])
        trainer.step(trainer.prepare({"k": [0]}), [[1]])
        assert trainer.steps == 1
    Trainer(engine_with(Shifted(1), Truncate(1)), SGD(1)).step({"k": [0]}, [[1]])


@pytest.mark.parametrize(
    ("processor", "others"),
    [
        (SortedIds([30, 10, 4]), []),
        (Shifted(1), [Shifted(2)]),
        (Remap(["a", "b"], unknown="raise"), [Remap(["b"])]),
        (Remap([5, 6, 7], [3, 3, 1], unknown=0), [Remap([7])]),
        (Remap([]), []),
        (Modulo(3), [Modulo(5)]),
        (Hash(3), [Hash(5)]),
        (Bucketize([2, 5]), [Bucketize([1])]),
        (Truncate(1), [Truncate(2, keep="last")]),
        (PositionWeighted([1, 2, 3]), [PositionWeighted([4, 5, 6])]),
        (Unweighted(), []),
        (Cross(7), []),
    ],
    ids=lambda value: type(value).__name__,
)
def test_the_members_conform(processor, others):
    check_processor(processor, others=others)


def broken(base, *arguments, **members):
    return type("Broken", (base,), members)(*arguments)


def look_up(processor):
    engine_with(processor).lookup({"k": [[30, 1]]})


def update(processor):
    engine_with(processor).updated("k", [1], [[1]])


def save(processor):
    ek.save(engine_with(processor), "m")


@pytest.mark.parametrize(
    ("name", "value", "use"),
    [
        ("pure", "yes", look_up),
        ("takes_kinds", "id", look_up),
        ("takes_kinds", ("text",), None),
        ("table_rows", 2.5, look_up),
        ("table_rows", 1, None),
        ("keeps_ids", True, None),
        ("keeps_small_ids", True, None),
        ("known_mask", lambda self, batch: [True], look_up),
        ("ids_of", lambda self, rows: np.full(len(rows), 30), None),
        ("ids_of", 3, look_up),
        ("with_ids", lambda self, ids, rows: None, update),
        ("with_ids", lambda self, ids, rows: SortedIds.with_ids(self, ids, rows + 1), update),
        ("index_arrays", lambda self: {"ids": self.ids}, save),
        ("index_arrays", lambda self: {"order": self.order[::-1]}, None),
        ("merged", classmethod(lambda cls, processors: None), look_up),
        ("merged", lambda self, processors: self, look_up),
    ],
)
def test_a_wrong_member_is_named(name, value, use, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    processor = broken(SortedIds, [30, 10], **{name: value})
    if name == "known_mask":  # its __call__ must not trip over the member first
        processor = broken(
            SortedIds, [30, 10], __call__=lambda self, batch: SortedIds([30, 10])(batch), known_mask=value
        )
    with pytest.raises(AssertionError, match=f"processor Broken.*{name}"):
        check_processor(processor, ek.Batch.from_lists({"k": [[30, 10, 1]]}))
    if use is not None:
        with pytest.raises((TypeError, ValueError), match=f"processor Broken.*{name}"):
            use(processor)


@pytest.mark.parametrize(
    ("name", "value"),
    [("ids_of", {}), ("row_mask", np.ones(2, bool)), ("known_mask", [True]), ("table_rows", [1, 2]), ("pure", 1)],
)
def test_other_data_under_a_members_name_is_refused(name, value):
    processor = type("Plain", (), {"__call__": lambda self, batch: batch})()
    setattr(processor, name, value)
    with pytest.raises(TypeError, match=f"processor Plain on feature 'k': {name} must be"):
        engine_with(processor)


def test_a_merged_that_mixes_up_its_processors_is_caught():
    first_for_all = classmethod(lambda cls, processors: processors[0])
    one = broken(Shifted, 1, merged=first_for_all)
    with pytest.raises(AssertionError, match="merged: it gave ids"):
        check_processor(one, others=[type(one)(2)])

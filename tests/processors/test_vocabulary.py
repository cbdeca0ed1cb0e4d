"""A Vocabulary's options, kinds, changes and stamps."""

import copy
import os
import pickle

import numpy as np
import pytest
from vocabularies import arrays_of, batch_of, engine_of, free, holding, put, saved_bytes, see, seen_before

import embedkit as ek
import embedkit.testing
from embedkit.plugins.registry import make_processor
from embedkit.processors import Vocabulary
from embedkit.processors.id_mapping import entries_of
from embedkit.training import SGD, Trainer


@pytest.mark.parametrize("unknown", ["drop", 9, range(8, 11)])
@pytest.mark.parametrize("ids", [[], [4, -7, 9], ["a", "", "é"], [b"\xff", b"b"], [2**63 + 1, 3]])
def test_it_passes_the_conformance_check_and_gives_its_ids_back(ids, unknown):
    vocabulary = holding(ids, unknown=unknown)
    ek.testing.check_processor(vocabulary, others=[Vocabulary(3)])
    for same in (vocabulary, copy.deepcopy(vocabulary), pickle.loads(pickle.dumps(vocabulary))):
        assert same.ids_of(np.arange(len(ids))).tolist() == ids
        assert (repr(same), same.table_rows) == (repr(vocabulary), len(same.row_mask()))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"capacity": 0}, "capacity must be from 1"),
        ({"capacity": 4, "min_count": 0}, "min_count must be from 1"),
        ({"capacity": 4, "unknown": 3}, "rows below the capacity"),
        ({"capacity": 4, "unknown": range(3, 9)}, "rows below the capacity"),
        ({"capacity": 9, "min_count": 2, "unknown": "raise"}, "never reaches min_count=2"),
        ({"capacity": 4, "unknown": "skip"}, "must be one of"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        make_processor("vocabulary", **options)


def test_ids_of_keeps_the_shape_and_refuses_rows_without_an_id():
    vocabulary = holding(["a", "b"], unknown=8)
    assert (vocabulary.ids_of(1), vocabulary.ids_of([[1], [0]]).tolist()) == ("b", [["b"], ["a"]])
    for row in (-1, 2, 8):
        with pytest.raises(IndexError, match=rf"rows\[1\] is {row}, which is the row of no id"):
            vocabulary.ids_of([0, row])


def test_the_first_id_with_its_top_bit_set_decides_whether_integers_are_unsigned():
    vocabulary = holding([5])
    see(vocabulary, [2**64 - 2])
    assert vocabulary.ids_of([0, 1]).tolist() == [5, 2**64 - 2]
    assert vocabulary(batch_of([-2])).ids.tolist() == [1]
    free(vocabulary, [1])
    see(vocabulary, [-3])
    assert vocabulary.ids_of([0, 1]).tolist() == [5, -3]
    assert holding(np.array([7], np.uint64)).ids_of([0]).dtype == np.uint64


def test_an_engine_follows_admissions_and_the_kind_that_they_settle():
    vocabulary = Vocabulary(4)
    trainer = Trainer(engine := engine_of(vocabulary), SGD(1))
    assert engine.lookup(batch_of([1])).tolist() == engine.lookup(batch_of(["b"])).tolist() == [[0]]
    trainer.assign("k", ["a", "b"], [[1], [2]])
    assert engine.lookup(batch_of(["b"])).tolist() == [[2]]
    trainer.forget("k", ["a", "b"])
    assert vocabulary.takes_kinds == ("text",)
    for use in (engine.lookup, vocabulary, vocabulary.known_mask):
        with pytest.raises(TypeError, match="'k' holds integers"):
            use(batch_of([1]))


def test_a_bad_call_is_refused_and_changes_nothing():
    vocabulary, table = Vocabulary(2, unknown="raise"), ek.Table.random("t", 2, 1)
    trainer = Trainer(ek.Engine([ek.Feature(name, table, processors=[vocabulary]) for name in "ab"]), SGD(1))
    with pytest.raises(TypeError, match="'b' holds text and 'a' holds integers"):
        trainer.prepare({"a": [1], "b": ["x"]})
    with pytest.raises(TypeError, match="'a' holds numbers"):
        trainer.prepare(ek.Batch.from_lists({"a": [0.5]}, numbers="a"), features="a")
    with pytest.raises(IndexError, match="feature 'a', sample 1: id 30 is not in the map"):
        trainer.prepare({"a": [[10, 20, 10], [30]]}, features="a")
    assert saved_bytes(vocabulary) == saved_bytes(Vocabulary(2)) and vocabulary.now is None
    trainer.prepare({"a": ["x"]}, features="a")
    with pytest.raises(ValueError, match="is not utf-8"):
        trainer.prepare({"a": [b"\xff"]}, features="a")
    with pytest.raises(TypeError, match="'a' holds integers, which a Vocabulary of strings cannot take"):
        trainer.prepare({"a": [1]}, features="a")


def test_a_stale_edit_is_refused():
    entries = entries_of(Vocabulary(2))
    edit = entries.stage(entries_of(holding([1])).read([0])).edit
    edit()
    with pytest.raises(RuntimeError, match="has changed since"):
        edit()


def test_nanosecond_times_compare_exactly():
    vocabulary, start = Vocabulary(4), 1_800_000_000 * 10**9
    for id in (3, 1, 0, 2):
        see(vocabulary, [id], start + id)
    assert vocabulary.ids_of(seen_before(vocabulary, start + 2)).tolist() == [1, 0] and vocabulary.now == start + 3
    assert see(vocabulary, [9], start + 4) == [2]


def test_loaded_ids_count_as_seen_just_before_the_first_call():
    vocabulary = copy.deepcopy(holding([1, 2, 3, 4], 4))
    assert seen_before(vocabulary, 1000) == []
    assert see(vocabulary, [1, 5], 100) == [0, 1]
    assert (seen_before(vocabulary, 100), seen_before(vocabulary, 101)) == ([], [0, 1, 2, 3])
    assert see(vocabulary, [6], 100) == [2]


def test_a_direct_change_erases_the_count_of_an_id_that_it_gives_a_row():
    vocabulary = holding([7], min_count=2)
    put(vocabulary, entries_of(holding([7])).read([0]))
    free(vocabulary, [0])
    assert (see(vocabulary, [7]), see(vocabulary, [7])) == ([], [0])
    assert engine_of(vocabulary).stats()["k"].items() >= {"admitted": 2, "evicted": 1}.items()


def test_forgetting_leaves_no_trace_of_an_id():
    held, waiting = 0x1234567812345678, 0x1122334455667788
    vocabulary = holding([held, held, waiting], min_count=2)
    Trainer(engine_of(vocabulary), None).forget("k", [held, waiting])
    for array in (arrays_of(vocabulary) | entries_of(vocabulary).arrays()).values():
        assert not np.isin(array, [held, waiting]).any()


def test_counts_outlast_the_growth_of_their_table():
    vocabulary = holding([-1], None, min_count=2)
    buckets = len(entries_of(vocabulary).arrays()["counts"])
    see(vocabulary, np.tile(np.arange(2 * buckets), 2))
    assert len(entries_of(vocabulary).arrays()["counts"]) == 2 * buckets and see(vocabulary, [-1]) == [2 * buckets]


def test_a_flood_of_ids_seen_once_does_not_get_in_and_makes_counts_fade():
    vocabulary = holding([-1], 1000, min_count=2)
    for start in range(0, 300_000, 1000):
        see(vocabulary, np.append(np.arange(start, start + 1000), -2))
    see(vocabulary, [-1])
    assert (vocabulary.count, vocabulary.ids_of(0)) == (1, -2)


def test_a_resumed_policy_makes_the_same_choices():
    random, first = np.random.default_rng(0), Vocabulary(400, min_count=2)
    for call in range(50):
        see(first, random.integers(1500, size=60), call // 3)
    second = copy.deepcopy(first)
    for name, array in entries_of(second).arrays().items():
        array[...] = entries_of(first).arrays()[name]
    for call in range(50, 100):
        ids = random.integers(1500, size=60)
        assert see(first, ids, call // 3) == see(second, ids, call // 3)
    assert entries_of(first).history.evicted > entries_of(second).history.evicted > 100


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"places": np.array([0, 9])}, ValueError, "entry 9 is outside"),
        ({"places": np.array([0, -1])}, ValueError, "entry -1 is outside"),
        ({"places": np.array([1, 1])}, ValueError, "names entry 1 twice"),
        ({"places": np.array([0, 5]), "rows": np.array([0, 5])}, ValueError, "row 5 to the id that stays in row 1"),
        ({"rows": np.array([0, 5])}, ValueError, "not those of a Vocabulary of 8 rows"),
        ({"rows": np.array([0.0, 1.0])}, TypeError, "rows must be an array of int64"),
        ({"ids": np.array([4, 4])}, ValueError, "rows 0 and 1 to the same id"),
        ({"ids": np.array([4])}, ValueError, "ids must have the shape"),
        ({"text": np.frombuffer(b"ax", np.uint8)}, ValueError, "row 1, b'x', does not match"),
        ({"text_offsets": np.array([0, 9, 2])}, ValueError, "must rise from 0 to 2"),
        ({"occupied": np.array([True, False])}, ValueError, "does not match its id"),
        ({"form": "signed"}, TypeError, "of strings cannot take integers"),
        ({"form": ""}, ValueError, "must have a form"),
        ({"form": "words"}, ValueError, "form must be one of"),
    ],
)
def test_a_damaged_change_is_refused(fields, error, message):
    vocabulary = holding(["a", "b", "c"])
    before, entries = saved_bytes(vocabulary), entries_of(vocabulary)
    with pytest.raises(error, match=message):
        entries.stage(entries.read([0, 1])._replace(**fields))
    assert saved_bytes(vocabulary) == before


def test_a_stamp_tells_which_rows_were_freed_since():
    vocabulary = holding([1, 2, 3], 4)
    entries = entries_of(vocabulary)
    stamp = pickle.loads(pickle.dumps(entries.stamp()))
    see(vocabulary, [4], 1)
    put(vocabulary, entries.read(np.arange(4)))
    assert entries.freed_since(stamp, np.array([0, 1, 2, 3])) is None
    assert see(vocabulary, [1, 5], 2) == [0, 1]
    free(vocabulary, [2])
    assert [entries.freed_since(stamp, np.array(rows)) for rows in ([0, 9, 2, 1], [1], [0, 3, 4])] == [2, 1, None]
    assert entries.freed_since(entries.stamp(), np.array([1, 2])) is None


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda one: pickle.loads(pickle.dumps(one))])
def test_a_stamp_works_only_where_it_lies_in_the_past(duplicate):
    original = holding([1, 2], 2)
    earliest = entries_of(original).stamp()
    see(original, [1, 3])
    twin = duplicate(original)
    ours, theirs = entries_of(original), entries_of(twin)
    assert theirs.freed_since(earliest, np.array([0, 1])) == 1
    see(original, [3, 4])
    assert ours.freed_since(theirs.stamp(), np.array([1, 0])) == 0
    with pytest.raises(ValueError, match="changed on its own"):
        theirs.freed_since(ours.stamp(), np.array([0]))
    see(twin, [3, 5])
    for entries, other in [(ours, theirs), (theirs, ours)]:
        with pytest.raises(ValueError, match="changed on its own"):
            entries.freed_since(other.stamp(), np.array([0]))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_s_stamp_works_until_the_child_changes():
    vocabulary, (reading, writing) = holding([1]), os.pipe()
    entries = entries_of(vocabulary)
    if not (child := os.fork()):
        try:
            unchanged = entries.stamp()
            see(vocabulary, [2])
            os.write(writing, pickle.dumps((unchanged, entries.stamp())))
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading, "rb") as pipe:
        unchanged, changed = pickle.load(pipe)
    os.waitpid(child, 0)
    see(vocabulary, [3])
    assert entries.freed_since(unchanged, np.array([0])) is None
    with pytest.raises(ValueError, match="changed on its own"):
        entries.freed_since(changed, np.array([0]))

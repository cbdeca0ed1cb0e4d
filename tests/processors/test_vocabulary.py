"""A Vocabulary's options, kinds, changes and stamps."""

import copy
import os
import pickle
import sys

import numpy as np
import pytest
from vocabularies import arrays_of, batch_of, engine_of, holding, saved_bytes, see

import embedkit as ek
import embedkit.testing
from embedkit.plugins.registry import make_processor
from embedkit.processors import Vocabulary
from embedkit.processors.entries import Change
from embedkit.processors.known_ids import raw_ids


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
    vocabulary.__entries__.admissions.stage_free([1])()
    see(vocabulary, [-3])
    assert vocabulary.ids_of([0, 1]).tolist() == [5, -3]
    assert holding(np.array([7], np.uint64)).ids_of([0]).dtype == np.uint64


def test_an_engine_follows_admissions_and_the_kind_that_they_settle():
    vocabulary = Vocabulary(4)
    engine = engine_of(vocabulary)
    assert engine.lookup(batch_of([1])).tolist() == engine.lookup(batch_of(["b"])).tolist() == [[0]]
    see(vocabulary, ["a", "b"])
    assert engine.lookup(batch_of(["b"])).tolist() == [[2]]
    vocabulary.__entries__.admissions.stage_free([0, 1])()
    assert vocabulary.takes_kinds == ("text",)
    for use in (engine.lookup, vocabulary, vocabulary.known_mask):
        with pytest.raises(TypeError, match="'k' holds integers"):
            use(batch_of([1]))


def test_a_bad_call_is_refused_and_changes_nothing():
    vocabulary = Vocabulary(2, unknown="raise")
    admissions = vocabulary.__entries__.admissions
    with pytest.raises(TypeError, match="'b' holds text and 'a' holds integers"):
        admissions.plan([batch_of([1], "a"), batch_of(["x"], "b")], 0)
    with pytest.raises(TypeError, match="'k' holds numbers"):
        admissions.plan([ek.Batch.from_lists({"k": [0.5]}, numbers="k")], 0)
    with pytest.raises(IndexError, match="feature 'k', sample 1: id 30 is not in the map"):
        admissions.plan([ek.Batch.from_lists({"k": [[10, 20, 10], [30]]})], 0)
    with pytest.raises(ValueError, match="now must be finite"):
        admissions.plan([batch_of([1])], float("nan"))
    with pytest.raises(ValueError, match="does not match its id"):
        admissions.stage(admissions.plan([batch_of(["x"])], 0), raw_ids(["y"], "ids"))
    assert saved_bytes(vocabulary) == saved_bytes(Vocabulary(2))
    see(vocabulary, ["x"])
    with pytest.raises(ValueError, match="is not utf-8"):
        see(vocabulary, [b"\xff"])
    with pytest.raises(TypeError, match="'k' holds integers, which a Vocabulary of strings cannot take"):
        see(vocabulary, [1])


def test_a_stale_plan_or_action_is_refused():
    admissions = Vocabulary(2).__entries__.admissions
    plan = admissions.plan([batch_of([1])], 0)
    action = admissions.stage(plan, None)
    action()
    with pytest.raises(RuntimeError, match="has changed since"):
        action()
    with pytest.raises(ValueError, match="before this one last changed"):
        admissions.stage(plan, None)


def test_an_action_runs_no_python_code():
    admissions, calls = holding(["a", "b"], 2).__entries__.admissions, []
    action = admissions.stage(admissions.plan([batch_of(["c"])], 1), raw_ids(["c"], "ids"))
    sys.setprofile(lambda frame, event, _: calls.append(event))
    action()
    sys.setprofile(None)
    assert "call" not in calls


def test_nanosecond_times_compare_exactly():
    vocabulary, start = Vocabulary(4), 1_800_000_000 * 10**9
    for id in (3, 1, 0, 2):
        see(vocabulary, [id], start + id)
    assert vocabulary.ids_of(vocabulary.__entries__.admissions.seen_before(start + 2)).tolist() == [1, 0]
    assert see(vocabulary, [9], start + 4).new_rows.tolist() == [2]


def test_loaded_ids_count_as_seen_just_before_the_first_call():
    vocabulary = copy.deepcopy(holding([1, 2, 3, 4], 4))
    admissions = vocabulary.__entries__.admissions
    assert admissions.seen_before(1000).tolist() == []
    assert see(vocabulary, [1, 5], 100).new_rows.tolist() == [1]
    assert (admissions.seen_before(100).tolist(), admissions.seen_before(101).tolist()) == ([], [0, 1, 2, 3])
    assert see(vocabulary, [6], 100).new_rows.tolist() == [2]


def test_a_direct_change_erases_the_count_of_an_id_that_it_gives_a_row():
    vocabulary = holding([7], min_count=2)
    entries = vocabulary.__entries__
    entries.stage(holding([7]).__entries__.read([0]))()
    entries.stage(Change.freeing([0]))()
    assert (see(vocabulary, [7]).unknown, see(vocabulary, [7]).unknown) == ([1], [0])
    assert (entries.admitted, entries.evicted) == (2, 1)


def test_forgetting_leaves_no_trace_of_an_id():
    held, waiting = 0x1234567812345678, 0x1122334455667788
    vocabulary = holding([held, held, waiting], min_count=2)
    entries = vocabulary.__entries__
    entries.admissions.stage_free([0], [held, waiting])()
    for array in (arrays_of(vocabulary) | entries.admissions.arrays()).values():
        assert not np.isin(array, [held, waiting]).any()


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
    for name, array in second.__entries__.admissions.arrays().items():
        array[...] = first.__entries__.admissions.arrays()[name]
    for call in range(50, 100):
        ids = random.integers(1500, size=60)
        assert see(first, ids, call // 3).new_rows.tolist() == see(second, ids, call // 3).new_rows.tolist()
    assert first.__entries__.evicted > second.__entries__.evicted > 100


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"rows": np.array([0, 8])}, ValueError, "row 8 is outside"),
        ({"rows": np.array([0, -1])}, ValueError, "row -1 is outside"),
        ({"rows": np.array([1, 1])}, ValueError, "names row 1 twice"),
        ({"rows": np.array([0, 5])}, ValueError, "gives row 5 to the id that stays in row 1"),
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
    before, entries = saved_bytes(vocabulary), vocabulary.__entries__
    with pytest.raises(error, match=message):
        entries.stage(entries.read([0, 1])._replace(**fields))
    assert saved_bytes(vocabulary) == before


def test_a_stamp_tells_which_rows_were_freed_since():
    vocabulary = holding([1, 2, 3], 4)
    entries = vocabulary.__entries__
    stamp = pickle.loads(pickle.dumps(entries.stamp()))
    see(vocabulary, [4], 1)
    entries.stage_restore(entries.snapshot())()
    assert entries.freed_since(stamp, [0, 1, 2, 3]) is None
    assert see(vocabulary, [1, 5], 2).new_rows.tolist() == [1]
    entries.stage(Change.freeing([2]))()
    assert [entries.freed_since(stamp, rows) for rows in ([0, 9, 2, 1], [1], [0, 3, 4])] == [2, 1, None]
    assert entries.freed_since(entries.stamp(), [1, 2]) is None


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda one: pickle.loads(pickle.dumps(one))])
def test_a_stamp_works_only_where_it_lies_in_the_past(duplicate):
    original = holding([1, 2], 2)
    earliest = original.__entries__.stamp()
    see(original, [1, 3])
    twin = duplicate(original)
    ours, theirs = original.__entries__, twin.__entries__
    assert theirs.freed_since(earliest, [0, 1]) == 1
    see(original, [3, 4])
    assert ours.freed_since(theirs.stamp(), [1, 0]) == 0
    with pytest.raises(ValueError, match="changed on its own"):
        theirs.freed_since(ours.stamp(), [0])
    see(twin, [3, 5])
    for entries, other in [(ours, theirs), (theirs, ours)]:
        with pytest.raises(ValueError, match="changed on its own"):
            entries.freed_since(other.stamp(), [0])


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_s_stamp_works_until_the_child_changes():
    vocabulary, (reading, writing) = holding([1]), os.pipe()
    entries = vocabulary.__entries__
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
    assert entries.freed_since(unchanged, [0]) is None
    with pytest.raises(ValueError, match="changed on its own"):
        entries.freed_since(changed, [0])

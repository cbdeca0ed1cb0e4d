"""The rows that a Remap gives to ids that it knows, and to those that it does not."""

import copy
import pickle

import hashing
import numpy as np
import pytest
from reference import T, as_lists

import embedkit as ek
from embedkit.processors import Remap

STRANGERS = {"id": [-1, 2**40, *range(100, 160)], "text": [f"word {i}" for i in range(60)]}
KNOWN = {"id": [7, 8], "text": ["tea", "jam"]}


def rows(processor, bag):
    return as_lists(processor(ek.Batch.from_lists({"k": [bag]})))[0]


def hashed(bag, span):
    return [span[hashing.of_cross([id]) % len(span)] for id in bag]


@pytest.mark.parametrize("kind", KNOWN)
@pytest.mark.parametrize("span", [range(2, 3), range(2, 5), range(2**62, 2**63 - 1)])
def test_unknown_ids_are_hashed_over_a_range_of_rows(kind, span):
    remap = Remap(KNOWN[kind], unknown=span)
    assert remap.table_rows == span.stop
    for twin in remap, pickle.loads(pickle.dumps(remap)), copy.deepcopy(remap):
        assert rows(twin, KNOWN[kind] + STRANGERS[kind]) == [0, 1, *hashed(STRANGERS[kind], span)]


@pytest.mark.parametrize("kind", KNOWN)
def test_a_range_survives_merging_saving_and_new_ids(kind, tmp_path):
    spans, strangers = {"a": range(2, 5), "b": range(3, 5)}, STRANGERS[kind]
    table = ek.Table("t", T)
    engine = ek.Engine([ek.Feature(k, table, processors=[Remap(KNOWN[kind], unknown=spans[k])]) for k in spans])
    ek.save(engine, tmp_path / "m")
    for each in engine, ek.load(tmp_path / "m"):
        prepared = each.prepare(dict.fromkeys(spans, strangers))
        assert [prepared[key].ids.tolist() for key in spans] == [hashed(strangers, span) for span in spans.values()]
        assert each.stats()["a"]["unknown"] == len(strangers)
        grown = each.updated("a", strangers[:1], np.ones((1, 4))).prepare(dict.fromkeys(spans, strangers))
        assert grown["a"].ids.tolist() == [5, *hashed(strangers[1:], spans["a"])]


@pytest.mark.parametrize("span", [range(0), range(5, 2), range(-1, 2), range(0, 6, 2), range(2**63)])
def test_a_range_must_be_consecutive_rows(span):
    with pytest.raises(ValueError, match="one or more consecutive rows"):
        Remap([7], unknown=span)


@pytest.mark.parametrize(
    ("remap", "expected"),
    [
        (Remap([]), []),
        (Remap([], [], unknown=1), [0, 0]),
        (Remap(["a", "b"], unknown=range(2, 4)), [1, 1, 0, 0]),
        (Remap([7, 8, 9], np.array([3, 1, 3], np.uint64), unknown=0), [0, 1, 0, 1]),
        (Remap([7, 8], unknown=0), [0, 1]),
    ],
)
def test_row_mask_is_true_where_only_known_ids_have_the_row(remap, expected):
    mask = remap.row_mask()
    assert (mask.dtype, mask.tolist()) == (bool, expected)
    assert remap.row_mask() is mask and not mask.flags.writeable


def test_row_mask_follows_new_ids():
    remap = Remap([7], unknown=1)
    assert remap.row_mask().tolist() == [True, False]
    assert remap.with_ids([8], [3]).row_mask().tolist() == [True, False, False, True]

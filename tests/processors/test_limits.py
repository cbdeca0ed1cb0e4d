"""Weights and rows that a processor takes past what fits."""

import pickle
import warnings

import numpy as np
import pytest
from reference import T

import embedkit as ek
from embedkit.processors import Modulo, PositionWeighted, Remap, Truncate, Unweighted

TABLE = ek.Table("t", T)


@pytest.mark.parametrize("bags", [[[0], [1]], [[0, 1], [2, 3, 4]]])
@pytest.mark.parametrize("weight", [1e30, -1e30])
def test_a_product_of_weights_that_overflows_is_an_error(bags, weight):
    engine = ek.Engine([ek.Feature(key, TABLE, processors=[PositionWeighted([1e30] * 3)]) for key in "ab"])
    weights = [[1.0] * len(bag) for bag in bags]
    weights[1][-1] = weight
    with pytest.raises(ValueError, match=rf"feature 'b', sample 1: .*1e\+30 times that of position {len(bags[1]) - 1}"):
        engine.lookup(ek.Batch.from_lists({"a": bags, "b": bags}, {"b": weights}))


def test_two_position_weights_can_overflow_together_and_replaced_weights_cannot():
    large = PositionWeighted([1e30])
    batch = large(ek.Batch.from_lists({"a": [[0]]}))
    with pytest.raises(ValueError, match="too large for float32"):
        large(batch)
    assert PositionWeighted([1e30], replace=True)(batch).weights == np.float32(1e30)


@pytest.mark.parametrize(
    "chain",
    [
        [Remap([7, 8], unknown=5)],
        [Remap(range(6))],
        [Remap([7], [5], unknown="raise")],
        [Modulo(6)],
        [Modulo(2), Remap([1], [5]), Truncate(1), PositionWeighted([1]), Unweighted()],
        [Remap([1], [50]), Modulo(6)],
    ],
)
def test_a_chain_that_can_leave_its_table_is_refused_unless_it_was_stored(chain, tmp_path):
    features = [ek.Feature(name, TABLE, processors=chain) for name in "ab"]
    with pytest.raises(ValueError, match=r"feature 'a': .* can give row 5, but table 't' has 5 rows.*\['b'\]"):
        ek.Engine(features)
    ek.save(ek.Engine(pickle.loads(pickle.dumps(features))), tmp_path / "m")
    assert ek.load(tmp_path / "m").astype("float16").tables["t"].rows == 5


@pytest.mark.parametrize(
    "chain",
    [
        [Remap(range(4), unknown=4)],
        [Remap([])],
        [Modulo(5)],
        [Modulo(100), Remap([99])],
        [Remap([7]), Modulo(100)],
        [Modulo(100), lambda batch: batch.keep(batch.ids < 5)],
    ],
)
def test_a_chain_that_may_well_stay_within_its_table_does_not_warn(chain):
    with warnings.catch_warnings(record=True, action="always") as caught:
        ek.Engine([ek.Feature("a", TABLE, processors=chain)])
    assert not caught

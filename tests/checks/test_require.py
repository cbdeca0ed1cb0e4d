"""An argument of the wrong kind is refused by its name, not by whatever NumPy or Python makes of it."""

import numpy as np
import pyarrow as pa
import pytest

import embedkit as ek
from embedkit.processors import Hash
from embedkit.training import SGD, softmax_loss

ROWS = np.eye(4, dtype=np.float32)
TABLE = ek.Table("item", ROWS)


@pytest.mark.parametrize("array", [np.array([1, 2]), np.array([1]), np.array(1.5), np.array(["1"]), np.array(True)])
def test_an_array_is_not_an_integer(array):
    with pytest.raises(TypeError, match="buckets must be an integer, not array"):
        Hash(array)
    with pytest.raises(TypeError, match="threads must be a positive integer or None, not array"):
        ek.embedding(TABLE, [0], threads=array)


@pytest.mark.parametrize("two", [np.int8(2), np.uint64(2), np.array(2)])
def test_numpy_integers_are_integers(two):
    ids, scores = ek.top_k(TABLE, np.array([[1, 3, 2, 0]], np.float32), two, threads=two)
    assert ids.tolist() == [[1, 2]] and scores.tolist() == [[3, 2]]


@pytest.mark.parametrize("huge", [10**400, -(10**400)], ids=["positive", "negative"])
def test_an_integer_beyond_every_float_is_out_of_range(huge):
    with pytest.raises(ValueError, match="lr must be from 0"):
        SGD(huge)
    with pytest.raises(ValueError, match="std must be from 0"):
        ek.Table.random("item", 4, 4, std=huge)
    with pytest.raises(ValueError, match="temperature must be positive and finite"):
        softmax_loss(ROWS, ROWS, temperature=huge)


@pytest.mark.parametrize("weights", ["weight", ["weight"], np.ones(2), 1.5])
def test_weights_name_a_column_for_each_key(weights):
    frame = pa.table({"item": [0, 1], "weight": [1.0, 2.0]})
    for read in ek.Engine([ek.Feature("item", TABLE)]).read, ek.Batch.from_arrow:
        with pytest.raises(TypeError, match=r"weights must be \{key: the name of its weights' column"):
            read(frame, weights=weights)


@pytest.mark.parametrize("weights", [None, False, (), {}])
def test_anything_false_means_no_weights(weights):
    """As in `weights=weighted and {...}`."""
    for read in ek.Engine([ek.Feature("item", TABLE)]).read, ek.Batch.from_arrow:
        assert read(pa.table({"item": [0, 1]}), weights=weights).weights is None

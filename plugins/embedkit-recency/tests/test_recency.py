import pytest

import embedkit as ek
from embedkit.testing import check_processor


def test_it_conforms():
    check_processor(ek.make_processor("recency", half_life=2))


def test_weights_halve_with_age():
    batch = ek.Batch.from_lists({"seen": [[7, 8, 9], [], [4]]}, weights={"seen": [[1, 1, 3], [], [5]]})
    assert ek.make_processor("recency", half_life=1)(batch).weights.tolist() == [0.25, 0.5, 3, 5]


def test_half_life_must_be_positive():
    with pytest.raises(ValueError, match="half_life"):
        ek.make_processor("recency", half_life=0)

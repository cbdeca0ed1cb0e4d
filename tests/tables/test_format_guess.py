import warnings

import numpy as np
import pytest
from reference import T

import embedkit as ek


@pytest.mark.parametrize("format", ["int4", "int2"])
@pytest.mark.parametrize("shape", [(64,), (1, 64), (5, 32), (100, 128), (3, 4, 64)])
def test_unpacking_narrower_rows_with_no_format_warns(rng, format, shape):
    for values in (rng.standard_normal(shape), rng.random(shape), np.full(shape, 0.7), np.zeros(shape)):
        with pytest.warns(UserWarning, match="pass format=") as caught:
            ek.unpack(ek.prepack(values, format))
        assert caught[0].filename == __file__


def test_int8_rows_and_stated_formats_unpack_in_silence(rng):
    with warnings.catch_warnings(action="error"):
        for values in [T, np.zeros((2, 8)), np.ones((0, 8)), *rng.standard_normal((50, 16)), rng.random((9, 9, 9))]:
            packed = ek.prepack(values)
            np.testing.assert_array_equal(ek.unpack(packed), ek.unpack(packed, "int8"))
        assert ek.unpack(ek.prepack(rng.random((5, 64)), "int4"), "int8").shape == (5, 28)

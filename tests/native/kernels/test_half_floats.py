import numpy as np
import pytest
from ml_dtypes import bfloat16

import embedkit as ek


def assert_same_values(result, expected):
    with np.errstate(invalid="ignore"):
        nan = np.isnan(expected)
        np.testing.assert_array_equal(np.isnan(result), nan)
    assert result.dtype == expected.dtype
    assert result[~nan].tobytes() == expected[~nan].tobytes()


@pytest.fixture
def patterns():
    """Every top half of a float32, with low halves at and around the rounding ties of both formats."""
    low = np.array([0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)
    return (np.arange(65536, dtype=np.uint32)[:, None] << 16 | low).view(np.float32)


def test_to_bfloat16_rounds_ties_to_even(patterns):
    with np.errstate(invalid="ignore"):
        assert_same_values(ek.to_bfloat16(patterns), patterns.astype(bfloat16))
    assert ek.to_bfloat16(np.float32(1.00390625)) == 1


def test_float16_out_rounds_ties_to_even(patterns):
    with np.errstate(invalid="ignore"):
        patterns = np.where(np.isfinite(patterns) & (np.abs(patterns) >= 65520), 0, patterns)  # those are refused
    out = ek.embedding(patterns, np.arange(65536), out=np.empty(patterns.shape, np.float16))
    with np.errstate(over="ignore", invalid="ignore"):
        assert_same_values(out, patterns.astype(np.float16))


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_every_16_bit_value_widens_exactly(dtype):
    values = np.arange(65536, dtype=np.uint16).view(dtype).reshape(-1, 16)
    with np.errstate(invalid="ignore"):
        expected = values.astype(np.float32)
    assert_same_values(ek.embedding(values, np.arange(4096)), expected)
    if dtype is bfloat16:
        assert_same_values(ek.from_bfloat16(values), expected)


@pytest.mark.parametrize("size", [0, 1, 7, 8, 9, 4095, 4096, 4099, 400_001])
def test_any_size_and_stride(rng, size):
    values = rng.standard_normal(2 * size, np.float32)
    for form in (values[:size], values[::2], values[:size].astype(np.float64), values[:size].astype(">f4")):
        around = np.full(size + 2, 7, bfloat16)
        out = ek.to_bfloat16(form, out=around[1:-1], threads=2)
        assert_same_values(out, form.astype(np.float32).astype(bfloat16))
        assert around[0] == around[-1] == 7
        assert_same_values(ek.from_bfloat16(out), out.astype(np.float32))


def test_from_bfloat16_wants_bfloat16():
    with pytest.raises(TypeError, match=r"data\.view\(ml_dtypes\.bfloat16\)"):
        ek.from_bfloat16(np.zeros(3, np.uint16))
    with pytest.raises(TypeError, match="not float16"):
        ek.from_bfloat16(np.zeros(3, np.float16))

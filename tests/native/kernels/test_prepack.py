import numpy as np
import pytest
import reference
from reference import BITS, FLOATS, T

import embedkit as ek

pytestmark = pytest.mark.parametrize("format", BITS)


def awkward_rows(rng, dim):
    normal = rng.standard_normal((11, dim))
    ties = rng.integers(1, 32, (11, dim)) / 2
    return np.vstack([normal, rng.standard_t(2, (11, dim)), normal * 1e-6 + 1e-5, normal + 900, ties, normal * 0 + 0.3])


@pytest.mark.parametrize("dtype", [*FLOATS.values(), np.float64])
def test_bytes_follow_the_formulas(rng, format, dtype):
    for dim in {reference.fit_width(dim, format) for dim in [*range(1, 35), 64, 100, 264]}:
        values = awkward_rows(rng, dim).astype(dtype)
        packed = ek.prepack(values, format)
        np.testing.assert_array_equal(packed, reference.pack(values, format), strict=True)
        np.testing.assert_array_equal(ek.unpack(packed, format), reference.decode(packed, format).astype(np.float32))


@pytest.mark.parametrize("shape", [(16,), (0, 16), (2, 3, 16), (2, 1, 3, 16)])
def test_any_rank(rng, format, shape):
    values = rng.standard_normal(shape, np.float32)
    packed = ek.prepack(values, format)
    assert packed.shape[:-1] == shape[:-1]
    assert packed.tobytes() == ek.prepack(values.reshape(-1, 16), format).tobytes()
    assert ek.unpack(packed, format).shape == shape


def test_strided_input_and_out(rng, format):
    cube = rng.standard_normal((16, 8, 32), np.float32)
    for values in [
        cube[0, ::2],
        cube[0, ::-1],
        cube[::2, 1:4],
        cube[..., ::2],
        cube.T,
        cube.astype(">f4"),
        cube[0].tolist(),
    ]:
        expected = ek.prepack(np.array(values, np.float32, order="C"), format)
        around = np.full([length + 2 for length in expected.shape], 7, np.uint8)
        out = around[(slice(1, -1),) * expected.ndim]
        assert ek.prepack(values, format, out=out) is out
        np.testing.assert_array_equal(around, np.pad(expected, 1, constant_values=7))
        for packed in (out, np.asfortranarray(out)):
            np.testing.assert_array_equal(ek.unpack(packed, format), ek.unpack(expected, format))


@pytest.mark.parametrize("optimize", [False, True])
def test_same_bytes_at_any_thread_count(rng, format, optimize):
    values = rng.standard_normal((20_003, 24), np.float32)
    assert len({ek.prepack(values, format, optimize=optimize, threads=n).tobytes() for n in (1, 2, 5)}) == 1


@pytest.mark.parametrize("dim", [4, 16, 64, 100])
def test_optimize_lowers_the_error_and_never_raises_it(rng, format, dim):
    values = awkward_rows(rng, reference.fit_width(dim, format)).astype(np.float32)
    plain, searched = (
        np.linalg.norm(reference.decode(ek.prepack(values, format, optimize=optimize), format) - values, axis=1)
        for optimize in (False, True)
    )
    assert (searched <= plain + 3e-7 * np.linalg.norm(values, axis=1)).all()
    assert (
        searched[:11].sum()
        < {"int8": 0.995, "int4": 0.93, "int2": 0.85, "int8_compact": 0.995}[format] * plain[:11].sum()
    )


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize(("dim", "column"), [(4, 3), (20, 0), (20, 9), (20, 19)])
def test_the_first_row_that_is_not_finite_is_named(format, bad, dim, column):
    values = np.ones((60_000, dim := reference.fit_width(dim, format)), np.float32)
    values[[55_001, 59_000], column] = bad
    for form in (values, values.astype(np.float64)):
        with pytest.raises(ValueError, match=f"row 55001 holds {bad} in column {column}"):
            ek.prepack(form, format, threads=2)
    with pytest.raises(ValueError, match=r"row \(5, 5001\) holds"):
        ek.prepack(values.reshape(6, -1, dim), format)


def test_a_range_that_the_scale_or_bias_cannot_hold(format):
    rows = [[-3e38, 3e38], [0, 1e39]] if format == "int8" else [[-70_000, 0], [0, 1e6]]
    for row in rows:
        with pytest.raises(ValueError, match=r"row 1 ranges from .* cannot hold"):
            ek.prepack(np.array([range(16), row * 8], np.float64), format)


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize("value", [0, 0.3, 1e-42, -5])
def test_a_constant_row_comes_back(format, optimize, value):
    packed = ek.prepack(np.float32([[value] * 16, [1] * 16]), format, optimize=optimize)[:1]
    np.testing.assert_allclose(ek.unpack(packed, format), value, atol=1e-6, rtol=0.01 * (format == "int8_compact"))


def test_what_cannot_be_packed_or_unpacked(format):
    if format != "int8":
        wanted = "at least 16" if format == "int8_compact" else f"multiple of {8 // BITS[format]}"
        with pytest.raises(ValueError, match=f"{wanted}, not 3"):
            ek.prepack(T[:, :3], format)
    with pytest.raises(ValueError, match="not a scalar"):
        ek.prepack(1.0, format)
    with pytest.raises(ValueError, match="need at least"):
        ek.unpack(np.zeros((2, 4), np.uint8), format)
    with pytest.raises(TypeError, match="must be uint8"):
        ek.unpack(T, format)
    with pytest.raises(ValueError, match="'int8', 'int4', 'int2', 'int8_compact', not 'float16'"):
        ek.prepack(T, "float16")

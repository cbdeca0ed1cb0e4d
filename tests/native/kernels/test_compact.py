"""What int8_compact promises beyond the tests that every format passes."""

import numpy as np
import pytest
import reference

import embedkit as ek
from embedkit.backends import CpuBackend


def errors(values, format):
    return np.linalg.norm(ek.unpack(ek.prepack(values, format), format) - values.astype(np.float64), axis=1)


def test_the_error_at_width_64_is_at_most_one_and_a_half_times_int8s(rng):
    values = rng.standard_normal((5000, 64), np.float32)
    assert np.linalg.norm(errors(values, "int8_compact")) < 1.5 * np.linalg.norm(errors(values, "int8"))


@pytest.mark.parametrize("largest", [1e-4, 0.02, 1, 100, 30_480])
def test_precision_is_full_over_the_stated_range(rng, largest):
    values = rng.uniform(-1, 1, (200, 40))
    values = (values * largest / np.abs(values).max(axis=1, keepdims=True)).astype(np.float32)
    misses = np.abs(ek.unpack(ek.prepack(values, "int8_compact"), "int8_compact") - values) / largest
    step = 1.126 / 127  # scales lie at most an eighth apart
    assert misses[:, :8].max() <= step and misses[:, 8:].max() <= step / 2


def test_a_zero_row_is_exact_and_tiny_rows_fade():
    values = np.float32([0, -0.0, 1e-6, 1e-9, 1e-42, 1])[:, None].repeat(16, axis=1)
    restored = ek.unpack(ek.prepack(values, "int8_compact"), "int8_compact")
    assert not restored[[0, 1, 3, 4]].any()
    np.testing.assert_allclose(restored[2], 1e-6, rtol=0.1)


def test_a_row_that_is_too_large_is_refused_by_number():
    values = np.zeros((40, 16), np.float32)
    values[33, 5] = -30_481
    with pytest.raises(ValueError, match="row 33 ranges from -30481 to 0, which int8_compact cannot hold"):
        ek.prepack(values, "int8_compact")


def test_any_bytes_are_a_row_that_widens_exactly(rng):
    table = ek.Table("t", rng.integers(0, 256, (3000, 21), np.uint8), "int8_compact")
    expected = reference.decode(table.data, "int8_compact")
    for its in (table, table.astype("int8")):
        np.testing.assert_array_equal(ek.embedding(its, np.arange(3000)), expected)


class Spy:
    def compile(self, features, **options):
        self.tables = [feature.table for feature in features]
        return CpuBackend().compile(features, **options)


def test_a_backend_that_lists_only_int8_gets_a_copy(rng):
    table, backend = reference.table(rng, 9, 16, "int8_compact"), Spy()
    features, batch = [ek.Feature(name, table, key="k") for name in "ab"], ek.Batch.from_lists({"k": [[3], [8]]})
    backend.formats = ["int8"]
    engine = ek.Engine(features, backend=backend)
    assert backend.tables[0] is backend.tables[1] and backend.tables[0].format == "int8"
    assert engine.tables["t"] is table and (engine.lookup(batch) == ek.Engine(features).lookup(batch)).all()
    backend.formats = ["int8_compact"]
    ek.Engine(features, backend=backend)
    assert backend.tables == [table, table]
    with pytest.raises(ValueError, match="table 't' is int4, but the backend Spy takes only int8_compact"):
        ek.Engine([ek.Feature("a", table.astype("int4"))], backend=backend)

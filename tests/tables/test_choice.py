from itertools import product

import numpy as np
import pytest
import reference

import embedkit as ek
from embedkit.tables.knapsack import Option, least_error


def engine_of(**tables):
    return ek.Engine([ek.Feature(name, ek.Table(name, values)) for name, values in tables.items()])


def total(groups, choice):
    return np.sum([group[index] for group, index in zip(groups, choice, strict=True)], axis=0)


@pytest.mark.parametrize("seed", range(60))
def test_the_knapsack_equals_trying_everything(seed):
    rng = np.random.default_rng(seed)
    groups = [
        sorted(Option(int(10 ** rng.uniform(0, 4)), rng.choice([0, 10 ** rng.uniform(-9, 0)])) for _ in range(count))
        for count in rng.integers(1, 5, rng.integers(1, 6))
    ]
    totals = np.array([total(groups, choice) for choice in product(*(range(len(group)) for group in groups))])
    for budget in rng.choice(totals[:, 0], 5):
        size, error = total(groups, least_error(groups, int(budget)))
        assert size <= budget and error == pytest.approx(totals[totals[:, 0] <= budget, 1].min(), rel=1e-9, abs=0)


def test_thousands_of_equal_groups_fill_the_budget():
    groups = [[Option(10, 1.0), Option(20, 0.1)]] * 3000
    assert sum(least_error(groups, 45_005)) == 1500


def test_the_choice_has_the_least_error_of_all_that_fit(rng):
    engine = engine_of(a=rng.normal(size=(300, 64)), b=rng.random((50, 16)), c=rng.standard_t(2, (900, 6)))
    groups = []
    for table in engine.tables.values():
        copies = [table.astype(f) for f in reference.FORMATS if reference.fit_width(table.dim, f) == table.dim]
        misses = [
            ((reference.decode(c.data, c.format) - table.data) ** 2).sum() / (table.data**2).sum() for c in copies
        ]
        groups.append({c.format: (c.nbytes, miss) for c, miss in zip(copies, misses, strict=True)})
    totals = np.array([np.sum(options, axis=0) for options in product(*(group.values() for group in groups))])
    for budget in (13_000, 20_000, 33_000, 60_000, 10**6):
        chosen = ek.choose_formats(engine, budget)
        size, error = total(groups, chosen.values())
        assert size == sum(table.nbytes for table in engine.astype(chosen).tables.values()) <= budget
        assert error == pytest.approx(totals[totals[:, 0] <= budget, 1].min(), rel=1e-4)


@pytest.mark.parametrize(
    ("value", "smallest"), [(40_000, "int2"), (-1e6, "int8"), (np.nan, "float16"), (np.inf, "float16")]
)
def test_one_row_outside_the_sample_rules_formats_out(rng, value, smallest):
    values = rng.standard_normal((100_000, 16), np.float32)
    values[77_777, 3] = value
    engine, size = engine_of(t=values), ek.TableSpec("t", *values.shape, smallest).nbytes
    assert ek.choose_formats(engine, size) == {"t": smallest}
    with pytest.raises(ValueError, match=rf"need at least .* \({size} bytes\)"):
        ek.choose_formats(engine, size - 1)
    assert ek.choose_formats(engine, max(size, 1_600_000)) != {"t": "int8_compact"}


def test_a_larger_format_is_not_chosen_for_no_gain(rng):
    engine = engine_of(t=rng.normal(size=(50, 32)), empty=np.zeros((0, 4))).astype("int4")
    assert ek.choose_formats(engine, "1 GiB") == {"t": "int4", "empty": "int4"}

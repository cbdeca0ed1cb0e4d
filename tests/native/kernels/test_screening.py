"""Screening must give the very bits of the full scan, on any data, and must spare most of its work on ordinary data."""

import numpy as np
import pytest
import reference
from reference import FORMATS
from test_memory_safety import fenced
from test_scoring import METRICS, same_bits

import embedkit as ek
from embedkit._native.isa import selected as isa
from embedkit.search.probe import probing

BYTE_DOTS = [True, False] if isa.byte_dot else [False]


def screened_searches(table, queries, k, bound_factor=1, **options):
    """The name, the results and the number of full scores of each path that screens."""
    index = ek.Index(table, threads=options.get("threads"))
    for byte_dot in BYTE_DOTS:
        for name, path, search in [
            ("top_k", "screen", lambda: ek.top_k(table, queries, k, **options)),
            ("index", "codes", lambda: index.top_k(queries, k, **options)),
            ("index recoded", "screen", lambda: index.top_k(queries, k, **options)),
        ]:
            with probing(path, byte_dot=byte_dot, bound_factor=bound_factor) as probe:
                found = search()
            yield name, found, probe.scored


def scan(table, queries, k, **options):
    with probing("scan"):
        return ek.top_k(table, queries, k, **options | {"threads": 1})


def assert_as_scan(table, queries, k, bound_factor=1, **options):
    """Returns the largest share of all scores that a path worked out in full."""
    expected, most = scan(table, queries, k, **options), 0
    for name, found, scored in screened_searches(table, queries, k, bound_factor, **options):
        assert same_bits(found, expected), (name, k, options)
        most = max(most, scored)
    return most / (len(queries) * (table.rows if isinstance(table, ek.Table) else len(table)))


def gaussian(rng, rows, dim):
    return rng.standard_normal((rows, dim))


def near_ties(rng, rows, dim):
    """The best rows differ only in their last bits, among enough ordinary rows for screening to go on."""
    values = gaussian(rng, rows, dim)
    twins = rng.random(rows) < 0.1
    values[twins] = 3 * values[0] * (1 + 1e-7 * gaussian(rng, twins.sum(), dim))
    return values


def duplicates(rng, rows, dim):
    return gaussian(rng, 40, dim)[rng.integers(0, 40, rows)]


def one_huge_column(rng, rows, dim):
    values = gaussian(rng, rows, dim)
    values[:, rng.integers(dim)] *= 10 ** rng.uniform(1, 7)
    return values


def every_magnitude(rng, rows, dim):
    return gaussian(rng, rows, dim) * 10 ** rng.uniform(-30, 30, (rows, 1))


def one_magnitude(rng, rows, dim):
    """Near the limits of the screened range, and near those of float32."""
    return gaussian(rng, rows, dim) * 2.0 ** rng.choice([-140, -120, -75, -63, -50, -41, -39, 30, 33, 39, 62, 100])


def a_few_extremes(rng, rows, dim):
    sizes = rng.choice([1, 0, 1e-42, 1e-30, 1e-13, 1e12, 1e30], (rows, 1), p=[0.94] + [0.01] * 6)
    return gaussian(rng, rows, dim) * sizes


def log_normal_lengths(rng, rows, dim):
    return gaussian(rng, rows, dim) * rng.lognormal(0, 1, (rows, 1))


def mostly_zeros(rng, rows, dim):
    return gaussian(rng, rows, dim) * (rng.random((rows, dim)) < 0.2) * (rng.random((rows, 1)) < 0.8)


def not_finite(rng, rows, dim):
    values = gaussian(rng, rows, dim)
    values[rng.integers(0, rows, 30), rng.integers(0, dim, 30)] = rng.choice([np.nan, np.inf, -np.inf], 30)
    return values


def all_positive(rng, rows, dim):
    return rng.random((rows, dim))


def all_negative(rng, rows, dim):
    return -rng.random((rows, dim))


def far_from_the_origin(rng, rows, dim):
    return 10 ** rng.uniform(0, 4) + gaussian(rng, rows, dim)


def signs(rng, rows, dim):
    """Every code is at an end of its range, where a 16-bit sum of products would first saturate."""
    return np.where(rng.random((rows, dim)) < rng.choice([0.05, 0.5, 0.95], (rows, 1)), 1.0, -1.0)


def row_errors_along_the_query(rng, rows, dim):
    """The first row serves as a query. In the contenders, one large column sets the scale, and each other value lies
    just beside 0, half a step from its code in the query's direction. So Cauchy-Schwarz leaves almost no slack."""
    query = signs(rng, 1, dim) * (np.arange(dim) > 0)
    values = -query * np.where(rng.random((rows, 1)) < 0.1, rng.uniform(1e-6, 1e-5, (rows, 1)), 1)
    values[:, 0], values[0] = np.abs(values[:, -1]) < 1, query
    return values * 2 ** rng.uniform(-20, 20)


def query_errors_along_the_rows(rng, rows, dim):
    """The first row serves as a query. All but its first value round to code 0, and its error is along the rows."""
    pattern = signs(rng, 1, dim) * (np.arange(dim) > 0)
    values = pattern * np.where(rng.random((rows, 1)) < 0.1, rng.uniform(1, 1.001, (rows, 1)), -10)
    values[0] = pattern * 0.49 / 127 + (np.arange(dim) == 0)
    return values * 2 ** rng.uniform(-20, 20)


KINDS = [
    gaussian, near_ties, duplicates, one_huge_column, every_magnitude, one_magnitude, a_few_extremes,
    log_normal_lengths, mostly_zeros, not_finite, all_positive, all_negative, far_from_the_origin, signs,
    row_errors_along_the_query, query_errors_along_the_rows,
]  # fmt: skip
QUERY_KINDS = [kind for kind in KINDS if kind is not not_finite]


def attack(rng, kind, bound_factor=1):
    rows, dim = int(rng.integers(600, 1500)), int(rng.choice([1, 2, 7, 8, 17, 32, 33, 40, 64, 100]))
    values = kind(rng, rows, dim).astype(np.float32)
    own = np.nan_to_num(values[rng.integers(0, rows, 2)], posinf=1, neginf=-1)
    others = [QUERY_KINDS[i](rng, 1, dim) for i in rng.integers(0, len(QUERY_KINDS), 4)]
    queries = np.vstack([own, -own[:1], np.nan_to_num(values[:1], posinf=1, neginf=-1), *others])
    for metric in METRICS:
        k = int(rng.choice([1, 3, 10]))
        assert_as_scan(values, queries, k, bound_factor, metric=metric)
        # Alone, a query that prunes is not sent to the scan by others that do not.
        assert_as_scan(values, queries[rng.integers(len(queries))][None], k, bound_factor, metric=metric)


@pytest.mark.parametrize("kind", KINDS)
def test_hard_rows(rng, kind):
    for _ in range(2):
        attack(rng, kind)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_many_more_hard_rows(kind):
    for seed in range(1, 40):
        attack(np.random.default_rng(seed), kind)


@pytest.mark.parametrize(("kind", "factor"), [(row_errors_along_the_query, 0.95), (query_errors_along_the_rows, 0.7)])
def test_the_attacks_catch_a_bound_that_is_too_tight(rng, kind, factor):
    with pytest.raises(AssertionError):
        for _ in range(20):
            attack(rng, kind, factor)


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_at_any_width(rng, format):
    for dim, rows in [(3, 1), (16, 63), (20, 1000), (37, 705), (64, 1024), (130, 900)]:
        table = reference.table(rng, rows, dim, format)
        for metric in METRICS:
            assert_as_scan(table, gaussian(rng, 5, table.dim), 2, metric=metric)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("share", [0, 0.002, 0.3, 0.99])
def test_filters(rng, metric, share):
    values, queries = log_normal_lengths(rng, 3000, 32), gaussian(rng, 6, 32)
    best = ek.top_k(values, queries, 5, metric=metric)[0]
    for shape in [3000, (6, 3000)]:
        assert_as_scan(values, queries, 8, metric=metric, allow=rng.random(shape) < share, exclude=best)


@pytest.mark.parametrize("k", [199, 200, 201, 1000])
def test_k_beyond_the_table(rng, k):
    for metric in METRICS:
        assert_as_scan(not_finite(rng, 200, 32), gaussian(rng, 3, 32), k, metric=metric)


def test_cosines_at_minus_one(rng):
    query = gaussian(rng, 1, 40)
    assert_as_scan(-query * rng.uniform(1, 2, (500, 1)), query, 3, metric="cosine")


@pytest.mark.parametrize("dim", [2**15, 2**15 + 1])
def test_very_wide_rows(rng, dim):
    """The widest that are screened, with the largest sums of codes, and the narrowest that are not."""
    values = np.ones((128, dim), np.float32) * rng.uniform(-1, 1, (128, 1)).astype(np.float32)
    values[66], values[68] = 1.5, -1.5
    queries = np.float32([[1], [-1]]) * np.ones(dim, np.float32)
    assert (assert_as_scan(values, queries, 1, threads=1) < 1) == (dim == 2**15)


@pytest.mark.parametrize(("count", "threads"), [(1, 2), (3, 2), (70, 2), (600, 1), (600, 3)])
def test_threads_and_groups_of_queries(rng, count, threads):
    values = log_normal_lengths(rng, 70_000 if count < 70 else 2000, 8).astype(np.float32)
    for metric in ("dot", "l2"):
        assert_as_scan(values, gaussian(rng, count, 8), 5, metric=metric, threads=threads)


@pytest.mark.parametrize("metric", METRICS)
def test_most_rows_are_never_scored(rng, metric):
    values = gaussian(rng, 20_000, 64).astype(np.float32)
    assert assert_as_scan(values, gaussian(rng, 8, 64), 5, metric=metric) < 0.06


def test_rows_that_bounds_cannot_tell_apart_are_scored_once(rng):
    assert assert_as_scan(np.ones((3000, 32), np.float32), gaussian(rng, 4, 32), 5) == 1


@pytest.mark.parametrize("metric", ["dot", "l2"])
def test_a_bound_that_is_slightly_too_tight_is_caught(metric):
    """Each row's error is parallel to the query, so that Cauchy-Schwarz leaves no slack.

    One large column sets a row's scale, and its other values are all just below 0, half a step above their code.
    """
    values = np.full((1000, 1024), -2e-6, np.float32)
    values[:, 0], values[900, 1:] = 1, -1e-6
    queries = np.full((1, 1024), 1 / 32, np.float32)
    queries[0, 0] = 0
    expected = scan(values, queries, 1, metric=metric)
    assert expected[0].tolist() == [[900]]
    assert_as_scan(values, queries, 1, metric=metric)
    for name, found, _ in screened_searches(values, queries, 1, bound_factor=0.9, metric=metric):
        assert not same_bits(found, expected), name


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("at_end", [True, False])
def test_screening_beside_an_unreadable_page(rng, format, at_end):
    for dim, rows in [(1, 64), (9, 131), (33, 256), (64, 201)]:
        table = reference.table(rng, rows, dim, format)
        guarded = ek.Table("t", fenced(table.data, at_end), format)
        queries = fenced(rng.standard_normal((3, table.dim), np.float32), at_end)
        assert_as_scan(guarded, queries, 1, allow=fenced(rng.random((3, rows)) < 0.9, at_end))

"""Screening must give the very bits of the full scan, on any data, and must spare most of its work on ordinary data."""

import numpy as np
import pytest
import reference
from hard_searches import (
    KINDS,
    METRICS,
    assert_as_scan,
    attack,
    gaussian,
    log_normal_lengths,
    not_finite,
    query_errors_along_the_rows,
    row_errors_along_the_query,
    same_bits,
    scan,
    screened_searches,
)
from reference import FORMATS
from test_memory_safety import fenced

import embedkit as ek


@pytest.mark.parametrize("kind", KINDS)
def test_hard_rows(kind):
    attack(np.random.default_rng(KINDS.index(kind)), kind)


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
    # A second thread could begin at row 900's block, with no floor yet that the bound could fall short of.
    for name, found, _ in screened_searches(values, queries, 1, bound_factor=0.9, metric=metric, threads=1):
        assert not same_bits(found, expected), name


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("at_end", [True, False])
def test_screening_beside_an_unreadable_page(rng, format, at_end):
    for dim, rows in [(1, 64), (9, 131), (33, 256), (64, 201)]:
        table = reference.table(rng, rows, dim, format)
        guarded = ek.Table("t", fenced(table.data, at_end), format)
        queries = fenced(rng.standard_normal((3, table.dim), np.float32), at_end)
        assert_as_scan(guarded, queries, 1, allow=fenced(rng.random((3, rows)) < 0.9, at_end))

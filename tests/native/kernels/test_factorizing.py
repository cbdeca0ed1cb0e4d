"""The ready models' kernels against float64 NumPy."""

from itertools import combinations

import numpy as np
import pytest

from embedkit._native.drivers import factorizing
from embedkit._native.drivers.factorizing import padded

WIDTHS = [1, 3, 8, 16, 17, 40, 64, 100, 130]
RIDGE = 2.0


def problem(rng, dim, count=12, others=60):
    """Rows with no pair, with one, and with more than a block of them."""
    lengths = np.append([0, 1, 16, 17, 50], rng.integers(others, size=count - 5))
    rows = np.concatenate([np.sort(rng.choice(others, length, replace=False)) for length in lengths]).astype(np.int32)
    fixed = rng.normal(size=(others, dim)).astype(np.float32)
    return np.append(0, lengths.cumsum()), rows, rng.uniform(0, 9, len(rows)).astype(np.float32), fixed


def systems(offsets, rows, extras, fixed, priors):
    fixed = fixed.astype(np.float64)
    for start, stop, prior in zip(offsets, offsets[1:], priors, strict=False):
        own, extra = fixed[rows[start:stop]], extras[start:stop]
        matrix = fixed.T @ fixed + RIDGE * np.eye(fixed.shape[1]) + (own.T * extra) @ own
        yield matrix, RIDGE * prior + (1 + extra) @ own


def solved(start, offsets, rows, extras, fixed, gram, **options):
    arrays = (result := padded(start)), offsets, rows, extras, padded(fixed), gram
    factorizing.solve(*arrays, population=len(fixed), regularization=RIDGE, **options)
    assert not result[:, start.shape[1] :].any()
    return result[:, : start.shape[1]]


@pytest.mark.parametrize("dim", WIDTHS)
@pytest.mark.parametrize("in_eigenbasis", [False, True])
@pytest.mark.parametrize("has_priors", [False, True])
def test_enough_steps_reach_the_exact_solve(rng, dim, in_eigenbasis, has_priors):
    offsets, rows, extras, fixed = problem(rng, dim)
    gram = fixed.T.astype(np.float64) @ fixed
    if in_eigenbasis:
        gram, rotation = np.linalg.eigh(gram)
        fixed = (fixed @ rotation).astype(np.float32)
    start, priors = rng.normal(size=(2, len(offsets) - 1, dim)) * [[[1]], [[has_priors]]]
    options = {"steps": 200, "tolerance": 1e-15, "priors": padded(priors) if has_priors else None}
    found = solved(start, offsets, rows, extras, fixed, gram, **options)
    wanted = np.array([np.linalg.solve(*its) for its in systems(offsets, rows, extras, fixed, priors)])
    np.testing.assert_allclose(found[1:], wanted[1:], atol=2e-3 * np.abs(wanted).max())
    assert not found[0].any()


@pytest.mark.parametrize("dim", [8, 40])
def test_each_step_lowers_each_rows_loss(rng, dim):
    offsets, rows, extras, fixed = arrays = problem(rng, dim)
    start, gram = rng.normal(size=(len(offsets) - 1, dim)), fixed.T.astype(np.float64) @ fixed
    equations = list(systems(offsets, rows, extras, fixed, 0 * start))

    def losses(found):
        return np.array([x @ a @ x / 2 - b @ x for x, (a, b) in zip(found, equations, strict=True)])[1:]

    curve = [losses(start), *(losses(solved(start, *arrays, gram, steps=steps)) for steps in (1, 2, 3))]
    assert (np.diff(curve, axis=0) < 0).all()


@pytest.mark.parametrize("dim", WIDTHS)
@pytest.mark.parametrize("count", [0, 1, 7, 300])
def test_gram_and_rotate(rng, dim, count):
    rows, square = rng.normal(size=(count, dim)).astype(np.float32), rng.normal(size=(dim, dim))
    np.testing.assert_allclose(factorizing.gram(padded(rows), dim), rows.T.astype(np.float64) @ rows, atol=1e-3)
    factorizing.rotate(turned := padded(rows), square)
    np.testing.assert_allclose(turned[:, :dim], rows @ square, atol=1e-4)
    assert not turned[:, dim:].any()


def test_the_same_bits_at_any_thread_count(rng):
    offsets, rows, extras, fixed = problem(rng, 24, count=3000)
    start, square = rng.normal(size=(3000, 24)), rng.normal(size=(24, 24))
    many, pooled = rng.normal(size=(20_000, 24)), rng.normal(size=(4000, 170)).astype(np.float32)

    def results(threads):
        factorizing.rotate(turned := padded(many), square, threads)
        gram = factorizing.gram(padded(fixed), 24)
        found = solved(start, offsets, rows, extras, fixed, gram, steps=2, threads=threads)
        arrays = turned, factorizing.gram(turned, 24, threads), found, factorizing.logits(pooled, 16, threads)
        return [its.tobytes() for its in arrays]

    assert results(1) == results(2) == results(5)


@pytest.mark.parametrize("row", [-1, 60, 2**31 - 1])
def test_a_pair_outside_the_table_is_refused(rng, row):
    offsets, rows, extras, fixed = problem(rng, 8)
    rows[-1] = row
    with pytest.raises(IndexError):
        solved(np.zeros((12, 8)), offsets, rows, extras, fixed, np.ones(8), steps=2)


def plain_logits(pooled, dim):
    """Each feature is its factors, and then its weight."""
    features = np.hsplit(pooled.astype(np.float64), pooled.shape[1] // (dim + 1))
    pairs = sum((first[:, :dim] * second[:, :dim]).sum(axis=1) for first, second in combinations(features, 2))
    return pairs + sum(its[:, dim] for its in features)


@pytest.mark.parametrize("dim", [1, 4, 15, 16, 33])
@pytest.mark.parametrize("features", [1, 2, 7])
def test_logits_and_their_gradients_by_finite_differences(rng, dim, features):
    pooled = rng.normal(size=(9, features * (dim + 1))).astype(np.float32)
    slopes = rng.normal(size=9).astype(np.float32)
    np.testing.assert_allclose(factorizing.logits(pooled, dim), plain_logits(pooled, dim), atol=2e-4)
    nudges = 1e-4 * np.eye(pooled.shape[1])
    wanted = [(plain_logits(pooled + its, dim) - plain_logits(pooled - its, dim)) / 2e-4 * slopes for its in nudges]
    np.testing.assert_allclose(factorizing.logit_gradients(pooled, dim, slopes), np.transpose(wanted), atol=1e-4)

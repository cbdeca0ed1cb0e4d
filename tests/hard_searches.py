"""Rows and queries that are hard for screening, and a comparison of every path with the full scan."""

import numpy as np

import embedkit as ek
from embedkit._native.isa import selected as isa
from embedkit.search.probe import probing

METRICS = ["dot", "cosine", "l2"]
BYTE_DOTS = [True, False] if isa.byte_dot else [False]


def same_bits(first, second):
    return all(a.tobytes() == b.tobytes() for a, b in zip(first, second, strict=True))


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

"""Draws whole models at random, and compares their lookups with a float64 reference that uses no code of embedkit's.

A failure's note has the seed; `check(seed, folder)` repeats it. To cover a new feature, add to one of these:

    STEPS        a processor, with what it does to one bag in plain Python (random_models.py)
    BATCH_FORMS  a way to hand over the same bags (random_requests.py)
    REQUESTS     a way to ask for their lookup (random_requests.py)
    JOURNEYS     something that happens to an engine and must not change its results
    BACKENDS     something that runs the lookups
    OUTS         a kind of `out`

random_training.py does the same for training. Formats and poolings come from `reference`.
"""

import pickle
from collections import Counter

import numpy as np
import pytest
import reference
from ml_dtypes import bfloat16, finfo
from random_models import chance, draw_model, expect, pick, process
from random_requests import REQUESTS, copies_for_threads, draw_bags, draw_shared_keys, hand_over
from random_training import check_training

import embedkit as ek
from embedkit.sharding import Plan, Shard, ShardedBackend, Worker, plan, sizes

# What happens to an engine


def pickled(rng, engine, folder):
    return pickle.loads(pickle.dumps(engine))


def saved_and_loaded(rng, engine, folder):
    ek.save(engine, folder / "model")
    return ek.load(folder / "model", mmap=chance(rng, 0.7), verify=chance(rng, 0.3))


def realigned(rng, engine, folder):
    return engine.astype({name: table.format for name, table in engine.tables.items()})


JOURNEYS = [pickled, saved_and_loaded, saved_and_loaded, realigned]


def cpu(rng, engine):
    return "cpu"


def sharding_plan(rng, engine):
    workers = [Worker(f"w{i}", "1GB", host=f"h{i // 2}", disk="1GB") for i in range(rng.integers(1, 6))]
    strategy = pick(rng, ["table_wise", "row_wise", "column_wise", "table_row_wise", "replicated"])
    return plan([table.spec for table in engine.tables.values()], workers, strategies=[strategy, "table_wise"])


def sharded(rng, engine):
    return ShardedBackend(sharding_plan(rng, engine))


def cached(rng, engine):
    """Shards behind caches of a few rows, which one batch overflows."""
    roomy, shards = sharding_plan(rng, engine), []
    for shard in roomy.shards:
        spec = engine.tables[shard.table].spec
        place = spec, shard.rows, shard.columns, sizes.cache_bytes(spec, shard.columns, pick(rng, [1, 3, 20]))
        held = sizes.resident_bytes(*place), sizes.is_cached(*place)
        shards.append(Shard(shard.table, shard.rows, shard.columns, shard.worker, *held))
    return ShardedBackend(Plan(roomy.specs, roomy.workers, tuple(shards), 1))


BACKENDS = [cpu, cpu, sharded, cached]


# Outputs


def no_out(rng, shape):
    return None


def whole_out(rng, shape):
    return np.full(shape, np.nan, pick(rng, [np.float32, np.float16, bfloat16]))


def columns_of_a_wider_out(rng, shape):
    return whole_out(rng, (shape[0], shape[1] + 5))[:, 3:-2]


OUTS = [no_out, no_out, whole_out, columns_of_a_wider_out]


LIMITS = {"float16": finfo(np.float16), "bfloat16": finfo(bfloat16)}


def assert_close(result, expected, slack):
    assert result.shape == expected.shape
    if result.dtype != np.float32:  # it is rounded once more
        limits = LIMITS[result.dtype.name]
        slack = slack + (np.abs(expected) + slack) * float(limits.eps) / 2 + float(limits.smallest_subnormal)
    wrong = ~(np.abs(result.astype(np.float64) - expected) <= slack)
    assert not wrong.any(), f"at {np.argwhere(wrong)[0]}: {result[wrong][0]}, not {expected[wrong][0]}"


def counts_of(engine):
    counts = {(name, what): n for name, its in engine.stats().items() for what, n in its.items()}
    return Counter(counts | {"skipped": engine.skipped_ids})


def check(seed, folder):
    rng = np.random.default_rng(seed)
    model = draw_model(rng)
    engine = ek.Engine(model.features)
    for journey in [pick(rng, JOURNEYS) for _ in range(rng.integers(3))]:
        if model.savable or journey is not saved_and_loaded:
            engine = journey(rng, engine, folder)
    backend, threads = pick(rng, BACKENDS)(rng, engine), pick(rng, [None, 1, 2, 3])
    engine = ek.Engine(engine.features, backend=backend, bad_ids=model.bad_ids, threads=threads)
    for _ in range(2):  # the second batch meets warm caches, and perhaps another order of keys
        bags, weights = draw_bags(rng, model)
        common = draw_shared_keys(rng, model, bags)
        bags, weights = (
            {key: column[:1] * len(column) if key in common else column for key, column in part.items()}
            for part in (bags, weights)
        )
        copies = copies_for_threads(bags) if chance(rng, 0.1) else 1
        expected, slack, counts = expect(model, bags, weights, common, copies)
        bags, weights = (
            {key: column[:1] if key in common else column * copies for key, column in part.items()}
            for part in (bags, weights)
        )
        batch, shared = hand_over(rng, bags, weights, set(bags) - common), hand_over(rng, bags, weights, common)
        out, counts_before = pick(rng, OUTS)(rng, expected.shape), counts_of(engine)
        result = pick(rng, REQUESTS)(engine, batch, shared, out)
        assert out is None or result is out
        assert_close(result, expected, slack)
        assert counts_of(engine) - counts_before == counts
        if out is not None and out.base is not None:
            assert np.isnan(out.base).sum() == out.base.size - out.size, "it wrote beside out"
        if backend == "cpu" and out is None:
            serial = ek.Engine(model.features, bad_ids=model.bad_ids, threads=1)
            again = serial.lookup(batch, shared=shared)
            assert again.tobytes() == result.tobytes(), "threads or a journey changed the bits"


def check_search(seed):
    rng = np.random.default_rng(seed)
    for feature in draw_model(rng).features[:2]:
        table, k, metric = feature.table, int(rng.integers(1, 9)), pick(rng, ["dot", "cosine"])
        queries, values = (
            rng.standard_normal((pick(rng, [1, 9]), table.dim), np.float32),
            reference.decode(table.data, table.format),
        )
        exact = queries @ values.T
        if metric == "cosine":
            exact /= np.outer(np.linalg.norm(queries, axis=1), np.linalg.norm(values, axis=1)).clip(1e-300)
        exclude = (
            [rng.integers(table.rows, size=rng.integers(5)).tolist() for _ in queries] if chance(rng, 0.5) else None
        )
        allow = rng.random(table.rows) < 0.7 if chance(rng, 0.5) else None
        exact = np.hstack(
            [exact if allow is None else np.where(allow, exact, -np.inf), np.full((len(queries), k), -np.inf)]
        )
        for query, rows in enumerate(exclude or ()):
            exact[query, rows] = -np.inf
        rows, scores = ek.top_k(table, queries, k, metric=metric, exclude=exclude, allow=allow)
        np.testing.assert_allclose(scores, -np.sort(-exact)[:, :k], atol=1e-6 * table.dim)
        np.testing.assert_allclose(scores, np.take_along_axis(exact, rows, 1), atol=1e-6 * table.dim)


def check_updated(seed):
    """An id that reaches a row replaces it, and one that the chain's only Remap lacks gets a row of its own."""
    rng = np.random.default_rng(seed)
    model = draw_model(rng)
    engine = ek.Engine(model.features, bad_ids=model.bad_ids)
    for feature in model.features:
        steps, table = model.chains[feature.name], feature.table
        key = next(key for key in model.keys if key.name == feature.keys[0])
        remaps = [step.known for step in steps if step.known is not None]
        if isinstance(feature.key, tuple) or key.kind == "number" or (remaps and (len(steps) > 1 or not remaps[0])):
            continue
        id, vector = pick(rng, key.vocabulary), rng.standard_normal((1, table.dim), np.float32)
        bag = process(feature, steps, {key.name: [[id]]}, {}, 0)[0]
        is_new = bool(remaps) and id not in remaps[0] and id != feature.padding_id
        if not (bag or is_new):
            with pytest.raises((ValueError, IndexError)):
                engine.updated(feature.name, [id], vector)
            continue
        row, new = table.rows if is_new else bag[0][0], engine.updated(feature.name, [id], vector)
        stored = (
            reference.pack(vector, table.format) if table.format in reference.BITS else vector.astype(table.data.dtype)
        )
        expected = np.concatenate([table.data[:row], stored, table.data[row + 1 :]])
        assert new.tables[table.name].data.tobytes() == expected.tobytes()
        assert new.select(feature.name).prepare({key.name: [id]}).ids.tolist() == [row]


def check_all(seeds, folder):
    for seed in seeds:
        try:
            check(seed, folder)
            if seed % 4 == 0:
                check_search(seed)
                check_updated(seed)
            if seed % 2 == 0:
                check_training(seed)
        except Exception as error:
            error.add_note(f"with seed {seed}")
            raise


def test_random_models_match_the_reference(tmp_path):
    check_all(range(80), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("first", range(1000, 1600, 300))
def test_many_more_random_models_match_the_reference(tmp_path, first):
    check_all(range(first, first + 300), tmp_path)

"""Draws whole models at random, and compares their lookups with a float64 reference that uses no code of embedkit's.

A failure's note has the seed; `check(seed, folder)` repeats it. To cover a new feature, add to one of these:

    STEPS        a processor, with what it does to one bag in plain Python
    BATCH_FORMS  a way to hand over the same bags
    JOURNEYS     something that happens to an engine and must not change its results
    BACKENDS     something that runs the lookups
    OUTS         a kind of `out`

Formats and poolings come from `reference`.
"""

import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pytest
import reference
from ml_dtypes import bfloat16, finfo

import embedkit as ek
from embedkit import processors
from embedkit.sharding import Plan, Shard, ShardedBackend, Worker, plan, sizes

PADDINGS = [None, None, 0, 2, -1]


def pick(rng, options):
    return options[rng.integers(len(options))]


def chance(rng, probability):
    return bool(rng.random() < probability)


# Processors. To the reference, a bag is a list of (id, weight).


class Step(NamedTuple):
    processor: Callable
    model: Callable  # from a bag to a bag


def truncate(rng, key, rows):
    length, keep = int(rng.integers(0, 8)), pick(rng, ["first", "last"])
    return Step(
        processors.Truncate(length, keep=keep),
        lambda bag: bag[:length] if keep == "first" else bag[max(0, len(bag) - length) :],
    )


def position_weighted(rng, key, rows):
    by_position, replace = rng.standard_normal(key.longest).astype(np.float32).tolist(), chance(rng, 0.5)
    return Step(
        processors.PositionWeighted(by_position, replace=replace),
        lambda bag: [(id, by_position[i] * (1 if replace else weight)) for i, (id, weight) in enumerate(bag)],
    )


def unweighted(rng, key, rows):
    return Step(processors.Unweighted(), lambda bag: [(id, 1.0) for id, _ in bag])


def modulo(rng, key, rows):
    buckets = int(rng.integers(1, rows + 1))
    return Step(processors.Modulo(buckets), lambda bag: [(id % buckets, weight) for id, weight in bag])


def remap(rng, key, rows):
    # Small ids too, for when it follows another step that gives rows.
    small = [id for id in range(8) if id not in key.vocabulary]
    known = [id for id in key.vocabulary + small if chance(rng, 0.7)]
    implicit = len(known) <= rows and chance(rng, 0.5)
    targets = list(range(len(known))) if implicit else rng.integers(0, rows, len(known)).tolist()
    mapping, unknown = dict(zip(known, targets, strict=True)), pick(rng, ["drop", int(rng.integers(rows))])
    return Step(
        processors.Remap(known, None if implicit else targets, unknown=unknown),
        lambda bag: [(mapping.get(id, unknown), weight) for id, weight in bag if id in mapping or unknown != "drop"],
    )


class OddIds:
    """A processor in Python, as a plugin would have. It has no state(), so its models are not saved."""

    def __call__(self, batch):
        return batch.keep(batch.ids % 2 == 1)


def odd_ids(rng, key, rows):
    return Step(OddIds(), lambda bag: [(id, weight) for id, weight in bag if id % 2])


GIVE_ROWS = [modulo, remap]
STEPS = [truncate, truncate, position_weighted, position_weighted, unweighted, *GIVE_ROWS]


# Models


@dataclass
class Key:
    name: str
    vocabulary: list  # the ids that its bags are drawn from
    longest: int


@dataclass
class Model:
    keys: list
    features: list
    chains: dict  # the steps of each feature, by name
    bad_ids: str
    savable: bool


def draw_vocabulary(rng, rows, unsigned):
    """Rows of every table, or raw ids. One batch cannot hold both negative ids and those from 2**63 up."""
    if chance(rng, 0.6):
        return rng.permutation(rows)[:60].tolist()
    low, high, dtype = (0, 2**64, np.uint64) if unsigned else (-(2**63), 2**63, np.int64)
    return [0, 2, *([] if unsigned else [-1]), *rng.integers(low, high, 20, dtype).tolist()]


def draw_chain(rng, key, rows, padding_id, bad_ids, kinds):
    steps = [pick(rng, kinds)(rng, key, rows) for _ in range(pick(rng, [0, 0, 1, 2, 3]))]
    all_rows = all(0 <= id < rows or id == padding_id for id in key.vocabulary)
    if not all_rows and (bad_ids == "raise" or chance(rng, 0.5)):
        steps.insert(rng.integers(len(steps) + 1), pick(rng, GIVE_ROWS)(rng, key, rows))
    return steps


def draw_model(rng):
    tables = []
    for i in range(rng.integers(1, 5)):
        format, dim = pick(rng, reference.FORMATS), pick(rng, [1, 3, 8, 16, 17, 32, 64, int(rng.integers(1, 300))])
        tables.append(
            reference.table(rng, pick(rng, [1, 7, 40, 200]), reference.fit_width(dim, format), format, f"t{i}")
        )
    fewest_rows, unsigned = min(table.rows for table in tables), chance(rng, 0.3)
    keys = [
        Key(f"k{i}", draw_vocabulary(rng, fewest_rows, unsigned), pick(rng, [1, 4, 12, 12, 150]))
        for i in range(rng.integers(1, 4))
    ]
    model = Model(keys, [], {}, pick(rng, ["raise", "raise", "skip"]), savable=chance(rng, 0.8))
    kinds = STEPS if model.savable else [*STEPS, odd_ids, odd_ids]
    for i in range(rng.integers(1, 7)):
        if i and chance(rng, 0.25):  # the very same processors, which then run as one pass
            twin = pick(rng, model.features)
            table, key, padding_id, steps = twin.table, twin.key, twin.padding_id, model.chains[twin.name]
        else:
            table, source, padding_id = pick(rng, tables), pick(rng, keys), pick(rng, PADDINGS)
            key, steps = source.name, draw_chain(rng, source, table.rows, padding_id, model.bad_ids, kinds)
        name = key if key not in model.chains and chance(rng, 0.5) else f"f{i}"
        options = {"pooling": pick(rng, reference.POOLINGS), "key": key, "padding_id": padding_id}
        model.features.append(ek.Feature(name, table, processors=[step.processor for step in steps], **options))
        model.chains[name] = steps
    return model


def expect(model, bags, weights):
    """The result in float64, how far float32 rounding may move each value, and the number of bad ids."""
    blocks, slacks, bad = [], [], 0
    for feature in model.features:
        processed = []
        for sample, ids in enumerate(bags[feature.key]):
            its_weights = weights[feature.key][sample] if feature.key in weights else [1.0] * len(ids)
            bag = [(id, weight) for id, weight in zip(ids, its_weights, strict=True) if id != feature.padding_id]
            for step in model.chains[feature.name]:
                bag = step.model(bag)
            processed.append([(id, weight) for id, weight in bag if 0 <= id < feature.table.rows])
            bad += len(bag) - len(processed[-1])
        ids, scales = ([pair[i] for bag in processed for pair in bag] for i in (0, 1))
        offsets = reference.offsets_of([len(bag) for bag in processed])
        block, slack = reference.pool(feature.table, np.array(ids, np.int64), offsets, feature.pooling, scales)
        slack *= 1 + np.diff(offsets)[:, None] / 32  # a bag may repeat one row, and then roundings do not cancel
        blocks.append(block)
        slacks.append(np.broadcast_to(slack, block.shape))
    return np.hstack(blocks), np.hstack(slacks), bad


# Batches


def draw_bags(rng, model):
    """({key: bags}, {key: their weights}), with the keys in any order, and only some of them weighted."""
    size, bags, weights, weighted = pick(rng, [0, 1, 1, 5, 30, 120]), {}, {}, chance(rng, 0.5)
    for index in rng.permutation(len(model.keys)):
        key = model.keys[index]
        lengths = rng.integers(pick(rng, [0, 0, key.longest]), key.longest + 1, size)
        if key.longest * size > 4000:  # the reference is slow, so a large batch has only a few long bags
            lengths[20:] %= 8
        bags[key.name] = [[key.vocabulary[i] for i in rng.integers(len(key.vocabulary), size=n)] for n in lengths]
        if weighted and chance(rng, 0.7):
            weights[key.name] = [rng.standard_normal(n).astype(np.float32).tolist() for n in lengths]
    return bags, weights


def copies_for_threads(bags):
    """How often to repeat the samples, so that a lookup is worth splitting while the reference does no more work."""
    return 1 + 15_000 // (1 + sum(4 + len(bag) for column in bags.values() for bag in column))


def id_type(rng, bags):
    ids = [id for column in bags.values() for bag in column for id in bag]
    low, high = min(ids, default=0), max(ids, default=0)
    return pick(rng, [t for t in (np.int32, np.int64, np.uint64) if np.iinfo(t).min <= low and high <= np.iinfo(t).max])


def from_lists(rng, bags, weights):
    return ek.Batch.from_lists(bags, weights or None)


def from_arrays(rng, bags, weights):
    lengths = np.array([len(bag) for column in bags.values() for bag in column], np.int64)
    ids = np.array([id for column in bags.values() for bag in column for id in bag], id_type(rng, bags))
    filled = [weights.get(key) or [[1.0] * len(bag) for bag in column] for key, column in bags.items()]
    flat = np.float32([weight for column in filled for bag in column for weight in bag]) if weights else None
    if chance(rng, 0.5):
        return ek.Batch.from_lengths(list(bags), ids, lengths, flat)
    return ek.Batch(list(bags), ids, reference.offsets_of(lengths).astype(pick(rng, [np.int32, np.int64])), flat)


def from_arrow(rng, bags, weights):
    kind = pa.list_(pa.from_numpy_dtype(id_type(rng, bags)))
    columns = {key: pa.array([bag or None for bag in column], kind) for key, column in bags.items()}
    columns |= {f"{key}_weights": pa.array(column, pa.list_(pa.float32())) for key, column in weights.items()}
    return ek.Batch.from_arrow(pa.table(columns), weights={key: f"{key}_weights" for key in weights})


BATCH_FORMS = [from_lists, from_arrays, from_arrow]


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


def assert_close(result, expected, slack):
    assert result.shape == expected.shape
    if result.dtype != np.float32:  # it is rounded once more
        limits = finfo(result.dtype)
        slack = slack + (np.abs(expected) + slack) * float(limits.eps) / 2 + float(limits.smallest_subnormal)
    wrong = ~(np.abs(result.astype(np.float64) - expected) <= slack)
    assert not wrong.any(), f"at {np.argwhere(wrong)[0]}: {result[wrong][0]}, not {expected[wrong][0]}"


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
        expected, slack, bad = expect(model, bags, weights)
        copies = copies_for_threads(bags) if chance(rng, 0.1) else 1
        bags, weights = ({key: column * copies for key, column in part.items()} for part in (bags, weights))
        expected, slack, bad = np.tile(expected, (copies, 1)), np.tile(slack, (copies, 1)), bad * copies
        batch, skipped_before = pick(rng, BATCH_FORMS)(rng, bags, weights), engine.skipped_ids
        out = pick(rng, OUTS)(rng, expected.shape)
        result = engine.lookup(batch, out=out)
        assert out is None or result is out
        assert_close(result, expected, slack)
        assert engine.skipped_ids - skipped_before == bad
        if out is not None and out.base is not None:
            assert np.isnan(out.base).sum() == out.base.size - out.size, "it wrote beside out"
        if backend == "cpu" and out is None:
            serial = ek.Engine(model.features, bad_ids=model.bad_ids, threads=1)
            assert serial.lookup(batch).tobytes() == result.tobytes(), "threads or a journey changed the bits"


def check_all(seeds, folder):
    for seed in seeds:
        try:
            check(seed, folder)
        except Exception as error:
            error.add_note(f"with seed {seed}")
            raise


def test_random_models_match_the_reference(tmp_path):
    check_all(range(80), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("first", range(1000, 3000, 500))
def test_many_more_random_models_match_the_reference(tmp_path, first):
    check_all(range(first, first + 500), tmp_path)

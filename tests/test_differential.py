"""Draws whole models at random, and compares their lookups with a float64 reference that uses no code of embedkit's.

A failure's note has the seed; `check(seed, folder)` repeats it. To cover a new feature, add to one of these:

    STEPS        a processor, with what it does to one bag in plain Python
    BATCH_FORMS  a way to hand over the same bags
    REQUESTS     a way to ask for their lookup
    JOURNEYS     something that happens to an engine and must not change its results
    BACKENDS     something that runs the lookups
    OUTS         a kind of `out`

Formats and poolings come from `reference`.
"""

import bisect
import itertools
import math
import pickle
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import hashing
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
    known: dict | None = None  # a Remap's ids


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
    small = [id for id in range(8) if id not in key.vocabulary and key.kind == "id"]
    known = [id for id in key.vocabulary + small if chance(rng, 0.7)]
    implicit = len(known) <= rows and chance(rng, 0.5)
    targets = list(range(len(known))) if implicit else rng.integers(0, rows, len(known)).tolist()
    mapping, unknown = dict(zip(known, targets, strict=True)), pick(rng, ["drop", int(rng.integers(rows))])
    return Step(
        processors.Remap(known, None if implicit else targets, unknown=unknown),
        lambda bag: [(mapping.get(id, unknown), weight) for id, weight in bag if id in mapping or unknown != "drop"],
        mapping,
    )


def hashed(rng, key, rows):
    buckets = int(rng.integers(1, rows + 1))
    return Step(processors.Hash(buckets), lambda bag: [(hashing.of_text(id) % buckets, weight) for id, weight in bag])


def bucketize(rng, key, rows):
    values = [value for value in key.vocabulary if value == value]
    edges = sorted(pick(rng, values) for _ in range(rng.integers(min(rows, 12))))
    return Step(
        processors.Bucketize(edges),
        lambda bag: [(bisect.bisect_right(edges, value), weight) for value, weight in bag if value == value],
    )


def cross(rng, rows):
    """Its model takes a bag for each key."""
    buckets = int(rng.integers(1, rows + 1))
    return Step(
        processors.Cross(buckets),
        lambda *bags: [
            (hashing.of_cross(id for id, _ in pairs) % buckets, math.prod(weight for _, weight in pairs))
            for pairs in itertools.product(*bags)
        ],
    )


class OddIds:
    """A processor in Python, as a plugin would have. It has no state(), so its models are not saved."""

    def __call__(self, batch):
        return batch.keep(batch.ids % 2 == 1)


def odd_ids(rng, key, rows):
    return Step(OddIds(), lambda bag: [(id, weight) for id, weight in bag if id % 2])


GIVE_ROWS = {"id": [modulo, remap, bucketize], "text": [hashed, remap], "number": [bucketize]}
KEEP_KINDS = [truncate, truncate, position_weighted, position_weighted, unweighted]
STEPS = [*KEEP_KINDS, *GIVE_ROWS["id"]]


# Models


@dataclass
class Key:
    name: str
    vocabulary: list  # the ids that its bags are drawn from
    longest: int
    kind: str = "id"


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


def draw_key(rng, name, rows, unsigned):
    kind, longest = pick(rng, ["id", "id", "id", "text", "number"]), pick(rng, [1, 4, 12, 12, 150])
    if kind == "text":
        vocabulary = ["", "0", "2", *(f"{i}{'é' * rng.integers(25)}." for i in range(20))]
    elif kind == "number":
        vocabulary = [0.0, 2.0, -1.0, math.nan, math.inf, *rng.standard_normal(20).tolist()]
    else:
        vocabulary = draw_vocabulary(rng, rows, unsigned)
    return Key(name, vocabulary, longest, kind)


def draw_steps_on_rows(rng, longest, rows, kinds):
    key = Key("", list(range(min(rows, 20))), longest)
    return [pick(rng, kinds)(rng, key, rows) for _ in range(pick(rng, [0, 0, 1, 2]))]


def draw_chain(rng, key, rows, padding_id, bad_ids, kinds):
    if key.kind != "id":
        steps = [pick(rng, KEEP_KINDS)(rng, key, rows) for _ in range(rng.integers(2))]
        steps.append(pick(rng, GIVE_ROWS[key.kind])(rng, key, rows))
        return steps + draw_steps_on_rows(rng, key.longest, rows, kinds)
    steps = [pick(rng, kinds)(rng, key, rows) for _ in range(pick(rng, [0, 0, 1, 2, 3]))]
    all_rows = all(0 <= id < rows or id == padding_id for id in key.vocabulary)
    if not all_rows and (bad_ids == "raise" or chance(rng, 0.5)):
        steps.insert(rng.integers(len(steps) + 1), pick(rng, GIVE_ROWS["id"])(rng, key, rows))
    return steps


def draw_model(rng):
    tables = []
    for i in range(rng.integers(1, 5)):
        format, dim = pick(rng, reference.FORMATS), pick(rng, [1, 3, 8, 16, 17, 32, 64, int(rng.integers(1, 300))])
        tables.append(
            reference.table(rng, pick(rng, [1, 7, 40, 200]), reference.fit_width(dim, format), format, f"t{i}")
        )
    fewest_rows, unsigned = min(table.rows for table in tables), chance(rng, 0.3)
    keys = [draw_key(rng, f"k{i}", fewest_rows, unsigned) for i in range(rng.integers(1, 5))]
    crossable = [key for key in keys if key.kind != "number" and key.longest <= 12]
    model = Model(keys, [], {}, pick(rng, ["raise", "raise", "skip"]), savable=chance(rng, 0.8))
    kinds = STEPS if model.savable else [*STEPS, odd_ids, odd_ids]
    for i in range(rng.integers(1, 7)):
        if i and chance(rng, 0.25):  # the very same processors, which then run as one pass
            twin = pick(rng, model.features)
            table, key, padding_id, steps = twin.table, twin.key, twin.padding_id, model.chains[twin.name]
        elif crossable and chance(rng, 0.2):
            table, padding_id = pick(rng, tables), pick(rng, PADDINGS)
            key = tuple(crossable[place].name for place in rng.permutation(len(crossable))[:2])
            steps = [cross(rng, table.rows), *draw_steps_on_rows(rng, 12 * 12, table.rows, kinds)]
        else:
            table, source, padding_id = pick(rng, tables), pick(rng, keys), pick(rng, PADDINGS)
            key, steps = source.name, draw_chain(rng, source, table.rows, padding_id, model.bad_ids, kinds)
        name = key if isinstance(key, str) and key not in model.chains and chance(rng, 0.5) else f"f{i}"
        options = {"pooling": pick(rng, reference.POOLINGS), "key": key, "padding_id": padding_id}
        if chance(rng, 0.2):
            length = int(rng.integers(1, 6))
            options |= {"pooling": None, "length": length, "pad": pick(rng, ["end", "start"])}
            steps = [*steps, Step(processors.Truncate(length), lambda bag, length=length: bag[:length])]
        model.features.append(ek.Feature(name, table, processors=[step.processor for step in steps], **options))
        model.chains[name] = steps
    return model


def process(feature, steps, bags, weights, sample):
    """One sample's bag of rows, and how many of its ids were given, unknown and skipped."""
    given, unknown = [], 0
    for key in feature.keys:
        ids = bags[key][sample]
        pairs = zip(ids, weights[key][sample] if key in weights else [1.0] * len(ids), strict=True)
        given.append([(id, weight) for id, weight in pairs if id != feature.padding_id])
    current = given
    for step in steps:
        unknown += 0 if step.known is None else sum(id not in step.known for id, _ in current[0])
        current = [step.model(*current)]
    rows = [(id, weight) for id, weight in current[0] if 0 <= id < feature.table.rows]
    return rows, len(given[0]), unknown, len(current[0]) - len(rows)


def slots_of(feature, bag):
    slots, gap = [[pair] for pair in bag], [[]] * (feature.length - len(bag))
    return slots + gap if feature.pad == "end" else gap + slots


def expect(model, bags, weights, shared_keys, copies):
    """The result in float64, how far float32 rounding may move each value, and what the engine should count."""
    blocks, slacks, counts = [], [], Counter()
    for feature in model.features:
        processed, size = [], len(bags[feature.keys[0]])
        for sample in range(size):
            bag, given, unknown, skipped = process(feature, model.chains[feature.name], bags, weights, sample)
            processed += slots_of(feature, bag) if feature.length else [bag]
            times = int(sample == 0) if shared_keys.issuperset(feature.keys) else copies
            counts[feature.name, "ids"] += given * (int(sample == 0) if feature.keys[0] in shared_keys else copies)
            counts.update({(feature.name, "unknown"): unknown * times, "skipped": skipped * times})
        ids, scales = ([pair[i] for bag in processed for pair in bag] for i in (0, 1))
        offsets = reference.offsets_of([len(bag) for bag in processed])
        block, slack = reference.pool(feature.table, np.array(ids, np.int64), offsets, feature.pooling or "sum", scales)
        slack *= 1 + np.diff(offsets)[:, None] / 32  # a bag may repeat one row, and then roundings do not cancel
        shape = size, feature.table.dim * (feature.length or 1)
        blocks.append(block.reshape(shape))
        slacks.append(np.broadcast_to(slack, block.shape).reshape(shape))
    return np.tile(np.hstack(blocks), (copies, 1)), np.tile(np.hstack(slacks), (copies, 1)), counts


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


def draw_shared_keys(rng, model, bags):
    """Never all those that are read, for one must give the number of samples."""
    read = [key for key in bags if any(key in feature.keys for feature in model.features)]
    return {key for key in read[1:] if chance(rng, 0.7)} if bags[read[0]] and chance(rng, 0.4) else set()


def copies_for_threads(bags):
    """How often to repeat the samples, so that a lookup is worth splitting while the reference does no more work."""
    return 1 + 15_000 // (1 + sum(4 + len(bag) for column in bags.values() for bag in column))


def id_type(rng, bags):
    ids = [id for column in bags.values() for bag in column for id in bag]
    low, high = min(ids, default=0), max(ids, default=0)
    return pick(rng, [t for t in (np.int32, np.int64, np.uint64) if np.iinfo(t).min <= low and high <= np.iinfo(t).max])


def keys_of_kind(kind, bags):
    return [key for key, column in bags.items() if any(isinstance(value, kind) for bag in column for value in bag)]


def from_lists(rng, bags, weights):
    return ek.Batch.from_lists(bags, weights or None, numbers=keys_of_kind(float, bags))


def from_arrays(rng, bags, weights):
    if keys_of_kind(str | float, bags):
        arrays = {
            key: [np.array(bag, object if bag and type(bag[0]) is int else None) for bag in bags[key]] for key in bags
        }
        return ek.Batch.from_lists(arrays, weights or None, numbers=keys_of_kind(float, bags))
    lengths = np.array([len(bag) for column in bags.values() for bag in column], np.int64)
    ids = np.array([id for column in bags.values() for bag in column for id in bag], id_type(rng, bags))
    filled = [weights.get(key) or [[1.0] * len(bag) for bag in column] for key, column in bags.items()]
    flat = np.float32([weight for column in filled for bag in column for weight in bag]) if weights else None
    if chance(rng, 0.5):
        return ek.Batch.from_lengths(list(bags), ids, lengths, flat)
    return ek.Batch(list(bags), ids, reference.offsets_of(lengths).astype(pick(rng, [np.int32, np.int64])), flat)


def arrow_column(rng, column):
    if keys_of_kind(str, {"k": column}):
        kind = pick(
            rng,
            [
                pa.string(),
                pa.large_binary(),
                getattr(pa, "string_view", pa.string)(),
                pa.dictionary(pa.int16(), pa.string()),
            ],
        )
    else:
        kind = pa.float64() if keys_of_kind(float, {"k": column}) else pa.from_numpy_dtype(id_type(rng, {"k": column}))
    whole, cut = pa.array([bag or None for bag in column], pa.list_(kind)), rng.integers(len(column) + 1)
    return pa.chunked_array([whole[:cut], whole[cut:]])


def from_arrow(rng, bags, weights):
    columns = {key: arrow_column(rng, column) for key, column in bags.items()}
    columns |= {f"{key}_weights": pa.array(column, pa.list_(pa.float32())) for key, column in weights.items()}
    names = {key: f"{key}_weights" for key in weights}
    return ek.Batch.from_arrow(pa.table(columns), weights=names, numbers=keys_of_kind(float, bags))


def as_a_dict(rng, bags, weights):
    """Raw columns have no weights."""
    if weights:
        return from_lists(rng, bags, weights)
    return {key: [bag[0] if len(bag) == 1 else bag or None for bag in column] for key, column in bags.items()}


def as_a_frame(rng, bags, weights):
    if weights:
        return from_arrow(rng, bags, weights)
    return pa.table({key: arrow_column(rng, column) for key, column in bags.items()})


BATCH_FORMS = [from_lists, from_arrays, from_arrow, as_a_dict, as_a_frame]


def hand_over(rng, bags, weights, keys):
    if not keys:
        return None
    return pick(rng, BATCH_FORMS)(rng, *({key: part[key] for key in part if key in keys} for part in (bags, weights)))


def at_once(engine, batch, shared, out):
    return engine.lookup(batch, shared=shared, out=out)


def prepared_first(engine, batch, shared, out):
    return engine.lookup(engine.prepare(batch, shared=shared), out=out)


def prepared_and_pickled(engine, batch, shared, out):
    """Only with nothing shared, since a copy repeats the shared bags, and so their bad ids."""
    prepared = engine.prepare(batch, shared=shared)
    return engine.lookup(prepared if shared is not None else pickle.loads(pickle.dumps(prepared)), out=out)


REQUESTS = [at_once, at_once, prepared_first, prepared_and_pickled]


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


def check_training(seed):
    """One step of SGD, on float32 copies of the tables."""
    rng = np.random.default_rng(seed)
    model = draw_model(rng)
    engine = ek.Engine(model.features, bad_ids=model.bad_ids, threads=pick(rng, [None, 1, 3])).astype("float32")
    bags, weights = draw_bags(rng, model)
    size = len(next(iter(bags.values())))
    grad, totals = rng.standard_normal((size, engine.width), np.float32), dict.fromkeys(engine.tables, 0)
    for feature in engine.features:
        pooled = [process(feature, model.chains[feature.name], bags, weights, sample)[0] for sample in range(size)]
        pooled = [slot for bag in pooled for slot in slots_of(feature, bag)] if feature.length else pooled
        ids, scales = (
            np.array([pair[i] for bag in pooled for pair in bag], kind) for i, kind in enumerate([int, float])
        )
        offsets, its = reference.offsets_of(list(map(len, pooled))), grad[:, engine.columns[feature.name]]
        its = its.reshape(len(pooled), feature.table.dim)
        totals[feature.table.name] += reference.backward(
            feature.table, ids, offsets, its, feature.pooling or "sum", scales
        )[0]
    expected = {name: table.data - totals[name] for name, table in engine.tables.items()}
    ek.training.Trainer(engine, ek.training.SGD(1)).step(hand_over(rng, bags, weights, set(bags)), grad)
    for name, table in engine.tables.items():
        np.testing.assert_allclose(table.data, expected[name], atol=2e-5 * np.abs(expected[name]).max())


def check_search(seed):
    rng = np.random.default_rng(seed)
    for feature in draw_model(rng).features[:2]:
        table, k = feature.table, int(rng.integers(1, 9))
        queries = rng.standard_normal((pick(rng, [1, 9]), table.dim), np.float32)
        exact = queries @ reference.decode(table.data, table.format).T
        rows, scores = (part[:, : table.rows] for part in ek.top_k(table, queries, k))
        np.testing.assert_allclose(scores, -np.sort(-exact)[:, :k], atol=1e-6 * table.dim)
        np.testing.assert_allclose(scores, np.take_along_axis(exact, rows, 1), atol=1e-6 * table.dim)


def check_all(seeds, folder):
    for seed in seeds:
        try:
            check(seed, folder)
            if seed % 4 == 0:
                check_training(seed)
                check_search(seed)
        except Exception as error:
            error.add_note(f"with seed {seed}")
            raise


def test_random_models_match_the_reference(tmp_path):
    check_all(range(80), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("first", range(1000, 1600, 300))
def test_many_more_random_models_match_the_reference(tmp_path, first):
    check_all(range(first, first + 300), tmp_path)

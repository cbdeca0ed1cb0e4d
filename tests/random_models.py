"""Whole models drawn at random, and what they should give, in float64 and with no code of embedkit's."""

import bisect
import itertools
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import hashing
import numpy as np
import reference

import embedkit as ek
from embedkit import processors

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
    mapping, first = dict(zip(known, targets, strict=True)), int(rng.integers(rows))
    spare, unknown = pick(rng, [((), "drop"), ([first], first), (range(first, rows), range(first, rows))])
    arguments = [known] if implicit else pick(rng, [[known, targets], [mapping]])
    return remap_step(processors.Remap(*arguments, unknown=unknown), mapping, spare)


def remap_step(processor, mapping, spare_rows):
    def row_of(id):
        return mapping[id] if id in mapping else spare_rows[hashing.of_cross([id]) % len(spare_rows)]

    return Step(processor, lambda bag: [(row_of(id), w) for id, w in bag if id in mapping or spare_rows], mapping)


def fitted_remap(rng, key, rows):
    values, spare = [pick(rng, key.vocabulary) for _ in range(30)], int(rng.integers(min(rows, 4)))
    mapping = {id: row for row, (id, _) in enumerate(Counter(values).most_common(rows - spare))}
    processor = processors.Remap.fit(values, max_size=rows - spare, unknown_rows=spare)
    return remap_step(processor, mapping, range(len(mapping), len(mapping) + spare))


def hashed(rng, key, rows):
    buckets = int(rng.integers(1, rows + 1))
    return Step(processors.Hash(buckets), lambda bag: [(hashing.of_text(id) % buckets, weight) for id, weight in bag])


def draw_edges(rng, key, rows):
    values = [value for value in key.vocabulary if value == value]
    return sorted(pick(rng, values) for _ in range(rng.integers(min(rows, 12))))


def bucket_numbers(bag, edges):
    return [(bisect.bisect_right(edges, value), weight) for value, weight in bag if value == value]


def bucketize(rng, key, rows):
    edges = draw_edges(rng, key, rows)
    processor = processors.Bucketize(edges)
    if chance(rng, 0.3):
        processor = processors.Bucketize.fit(key.vocabulary, len(edges) + 1)
        edges = processor.edges.tolist()
    return Step(processor, lambda bag: bucket_numbers(bag, edges))


def cross(rng, keys, rows):
    """Its model takes a bag for each key."""
    buckets = int(rng.integers(1, rows + 1))
    bucketized = [key for key in keys if key.kind == "number" or (key.kind == "id" and chance(rng, 0.2))]
    edges = {key.name: draw_edges(rng, key, 12) for key in bucketized}

    def model(*bags):
        named = zip((key.name for key in keys), bags, strict=True)
        factors = [bucket_numbers(bag, edges[name]) if name in edges else bag for name, bag in named]
        return [
            (hashing.of_cross(id for id, _ in pairs) % buckets, math.prod(weight for _, weight in pairs))
            for pairs in itertools.product(*factors)
        ]

    return Step(processors.Cross(buckets, edges=edges), model)


class OddIds:
    """A processor in Python, as a plugin would have. It has no state(), so its models are not saved."""

    def __call__(self, batch):
        return batch.keep(batch.ids % 2 == 1)


def odd_ids(rng, key, rows):
    return Step(OddIds(), lambda bag: [(id, weight) for id, weight in bag if id % 2])


GIVE_ROWS = {
    "id": [modulo, remap, fitted_remap, bucketize],
    "text": [hashed, remap, fitted_remap],
    "number": [bucketize],
}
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
    crossable = [key for key in keys if key.longest <= 12]
    model = Model(keys, [], {}, pick(rng, ["raise", "raise", "skip"]), savable=chance(rng, 0.8))
    kinds = STEPS if model.savable else [*STEPS, odd_ids, odd_ids]
    for i in range(rng.integers(1, 7)):
        if i and chance(rng, 0.25):  # the very same processors, which then run as one pass
            twin = pick(rng, model.features)
            table, key, padding_id, steps = twin.table, twin.key, twin.padding_id, model.chains[twin.name]
        elif crossable and chance(rng, 0.2):
            table, padding_id = pick(rng, tables), pick(rng, PADDINGS)
            crossed = [crossable[place] for place in rng.permutation(len(crossable))[:2]]
            key = tuple(one.name for one in crossed)
            steps = [cross(rng, crossed, table.rows), *draw_steps_on_rows(rng, 12 * 12, table.rows, kinds)]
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

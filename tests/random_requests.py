"""Bags drawn at random for a model, and the ways to hand them to an engine."""

import pickle

import numpy as np
import pyarrow as pa
import reference
from random_models import chance, pick

import embedkit as ek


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

"""An independent model of embedkit, in plain NumPy, with sums in float64."""

from itertools import pairwise
from pathlib import Path

import numpy as np
from ml_dtypes import bfloat16

import embedkit as ek

ROOT = Path(__file__).parent.parent
BITS = {"int8": 8, "int4": 4, "int2": 2, "int8_compact": 8}
FLOATS = {"float32": np.float32, "float16": np.float16, "bfloat16": bfloat16}
FORMATS = [*FLOATS, *BITS]
RELEASED_FORMATS = FORMATS[:6]  # those that take any multiple of four columns
COMPACT_SCALES = np.array([2.0 ** (byte // 8 - 24) * (1 + byte % 8 / 8) for byte in range(256)], np.float32)
POOLINGS = ["sum", "mean", "max"]
T = np.repeat(np.arange(1, 6, dtype=np.float32)[:, None], 4, axis=1)  # row r holds r + 1
T.flags.writeable = False


def fit_width(dim, format):
    if format == "int8_compact":
        return max(dim, 16)
    return dim + -dim % (8 // BITS.get(format, 8))


def pack_compact(values):
    scale_bytes = np.searchsorted(COMPACT_SCALES, np.abs(values).max(axis=1, keepdims=True) / np.float32(127))
    steps = np.clip(values * (np.float32(1) / COMPACT_SCALES[scale_bytes]), -127, 127)
    codes, bits = np.rint(steps), (scale_bytes >> np.arange(8) & 1).astype(np.float32)
    codes[:, :8] = 2 * np.minimum(np.rint((steps[:, :8] - bits) / 2), 63) + bits
    return codes.astype(np.int8).view(np.uint8)


def pack(values, format):
    values, bits, single = np.asarray(values).astype(np.float32), BITS[format], np.float32
    if format == "int8_compact":
        return pack_compact(values)
    low, high = values.min(axis=1, keepdims=True), values.max(axis=1, keepdims=True)
    top = single(2**bits - 1)
    if bits == 8:
        bias, scale = low, (high - low) / top
        codes = np.rint((values - bias) * (top / (high - low + single(1e-8))))
    else:
        bias = low.astype(np.float16)
        scale = ((high - bias.astype(single)) / top).astype(np.float16)
        scale[scale == 0] = 1
        codes = np.clip(np.rint((values - bias.astype(single)) * (single(1) / scale.astype(single))), 0, top)
    groups = codes.astype(np.int64).reshape(len(values), -1, 8 // bits)
    packed = (groups << np.arange(0, 8, bits)).sum(axis=2).astype(np.uint8)
    return np.hstack([packed, scale.view(np.uint8), bias.view(np.uint8)])


def decode(data, format):
    if format in FLOATS:
        return data.astype(np.float64)
    if format == "int8_compact":
        scales = COMPACT_SCALES[np.packbits(data[:, :8] & 1, axis=1, bitorder="little")]
        return data.astype(np.int8) * scales.astype(np.float64)
    bits = BITS[format]
    size, dtype = (8, np.float32) if bits == 8 else (4, np.float16)
    trailer = data[:, -size:].copy().view(dtype).astype(np.float64)
    codes = data[:, :-size, None] >> np.arange(0, 8, bits) & 2**bits - 1
    return codes.reshape(len(data), -1) * trailer[:, :1] + trailer[:, 1:]


def table(rng, rows, dim, format, name="t"):
    values = rng.standard_normal((rows, fit_width(dim, format)))
    return ek.Table(name, pack(values, format) if format in BITS else values.astype(FLOATS[format]), format)


def offsets_of(lengths):
    return np.concatenate([[0], np.cumsum(lengths)]).astype(np.int64)


def bags(rng, rows, lengths):
    offsets = offsets_of(lengths)
    return rng.integers(0, rows, offsets[-1]), offsets


def pool(table, ids, offsets, pooling="sum", weights=None, padding_id=None):
    """The result, and how far float32 rounding may move each of its rows. Bad ids are left out."""
    rows, ids = decode(table.data, table.format), np.asarray(ids)
    weights = np.ones(len(ids)) if weights is None else np.asarray(weights, np.float64)
    result, slack = np.zeros((len(offsets) - 1, table.dim)), np.zeros((len(offsets) - 1, 1))
    for bag, (start, stop) in enumerate(pairwise(offsets)):
        used = [i for i in range(start, stop) if ids[i] != padding_id and 0 <= ids[i] < table.rows]
        if used:
            picked = rows[ids[used]] * weights[used, None]
            result[bag] = getattr(picked, pooling)(axis=0)
            slack[bag] = 2e-6 * getattr(np.abs(picked).max(axis=1), pooling)()
    return result, slack


def assert_pooled(result, *arguments, **options):
    expected, slack = pool(*arguments, **options)
    assert result.shape == expected.shape
    wrong = ~(np.abs(result - expected) <= slack)
    assert not wrong.any(), f"at {np.argwhere(wrong)[0]}: {result[wrong][0]}, not {expected[wrong][0]}"


def assert_lookup(engine, batch, result):
    for feature in engine.features:
        its = batch[feature.key]
        its = its.keep(its.ids != feature.padding_id)
        for processor in feature.processors:
            its = processor(its)
        block = result[:, engine.columns[feature.name]]
        assert_pooled(block, feature.table, its.ids, its.offsets, feature.pooling, its.weights)


def mixed_features(rng, rows=50):
    """Every format and pooling, at several widths."""
    features = []
    for i, format in enumerate(FORMATS):
        shared = table(rng, rows, [5, 16, 20, 64, 100, 8, 40][i], format, format)
        for pooling in POOLINGS:
            features.append(ek.Feature(f"{format}_{pooling}", shared, pooling=pooling, padding_id=3 if i % 2 else None))
    return features


def batch_for(rng, features, size, longest=6, weighted=False):
    keys = list(dict.fromkeys(feature.key for feature in features))
    ids, offsets = bags(rng, min(f.table.rows for f in features), rng.integers(0, longest + 1, len(keys) * size))
    return ek.Batch(keys, ids, offsets, rng.standard_normal(len(ids)) if weighted else None)


def as_lists(batch, values=None):
    values = batch.ids if values is None else values
    return [values[start:stop].tolist() for start, stop in pairwise(batch.offsets)]


def backward(table, ids, offsets, grad, pooling="sum", weights=None, padding_id=None):
    """The table's dense gradient, which rows were touched, and the weights' gradients. Bad ids are left out."""
    rows, ids, grad = decode(table.data, table.format), np.asarray(ids), np.asarray(grad, np.float64)
    weights = np.ones(len(ids)) if weights is None else np.asarray(weights, np.float64)
    dense, touched, weight_grads = np.zeros_like(rows), np.zeros(len(rows), bool), np.zeros(len(ids))
    for bag, (start, stop) in enumerate(pairwise(offsets)):
        used = [i for i in range(start, stop) if ids[i] != padding_id and 0 <= ids[i] < table.rows]
        if not used:
            continue
        shares = np.full((len(used), table.dim), 1 / len(used) if pooling == "mean" else 1.0)
        if pooling == "max":
            shares = np.arange(len(used))[:, None] == (rows[ids[used]] * weights[used, None]).argmax(axis=0)
        np.add.at(dense, ids[used], shares * grad[bag] * weights[used, None])
        touched[ids[used]], weight_grads[used] = True, (shares * grad[bag] * rows[ids[used]]).sum(axis=1)
    return dense, touched, weight_grads


def optimize(optimizer, values, state, grad, touched, step):
    """One step of the optimizer, in place, on float64 values. `state` is two arrays of their shape."""
    name, g, lr = type(optimizer).__name__, grad[touched] + optimizer.l2 * values[touched], optimizer.lr
    if name == "Adam":
        first, second = optimizer.betas
        state[0][touched] = first * state[0][touched] + (1 - first) * g
        state[1][touched] = second * state[1][touched] + (1 - second) * g**2
        g = (
            (1 - second**step) ** 0.5
            / (1 - first**step)
            * state[0][touched]
            / (state[1][touched] ** 0.5 + optimizer.eps)
        )
    elif name != "SGD":
        state[0][touched] += g**2 if name == "Adagrad" else (g**2).mean(axis=1, keepdims=True)
        g = g / (state[0][touched] ** 0.5 + optimizer.eps)
    values[touched] = values[touched] * (1 - lr * optimizer.weight_decay) - lr * g

"""Damages a model file or a delta at random. Each must be refused with a ValueError, or give the right answer.

Usage: python tests/fuzz_reader.py SECONDS
"""

import contextlib
import itertools
import random
import resource
import sys
import tempfile
import time
import warnings
import zlib
from pathlib import Path
from unittest import mock

import numpy as np
from models import (
    BATCH,
    FIRST_COLUMNS,
    LIVE_FIRST_COLUMNS,
    LIVE_REQUEST,
    RAW_FIRST_COLUMNS,
    RAW_REQUEST,
    split_file,
    with_header,
    with_manifest,
)

import embedkit as ek
from embedkit.storage import reader

DATA = Path(__file__).parent / "data"
ORIGINALS = [  # a file, a request and the first sample's result
    ((DATA / "version-1.safetensors").read_bytes(), BATCH, np.repeat(FIRST_COLUMNS, 4)),
    ((DATA / "version-2.safetensors").read_bytes(), RAW_REQUEST, np.repeat(RAW_FIRST_COLUMNS, 16)),
    ((DATA / "version-3.safetensors").read_bytes(), LIVE_REQUEST, np.repeat(LIVE_FIRST_COLUMNS["base"], 16)),
]
VALUES = [
    *(None, True, -1, 0, 1, 3, 2**31, 2**63, 10**30, 1.5, float("nan")),
    *("", "x", "int4", "BF16", "F8_E4M3", "\ud800", "tables.int8", "processors.2.weights", "remap"),
    *("start", "hash", "cross", "bucketize", "title", "price", ["title", "price"], 16384),
    *(f"processors.0.{name}" for name in ("slots", "text", "text_offsets", "largest_row")),
    *("vocabulary", "text", "bytes", "signed", "word", "id", "words", "0123456789abcdef-1"),
    *("processors.1.slots", "processors.1.rows", "processors.2.ids"),
    *([], [0], [0, 2**62], [2**40] * 40, [[]], {}, {"a": {}}),
]


def _change_a_value(rng, tree):
    while True:
        key = rng.choice(list(tree) if isinstance(tree, dict) else range(len(tree)))
        if not (isinstance(tree[key], dict | list) and tree[key] and rng.random() < 0.9):
            break
        tree = tree[key]
    if rng.random() < 0.2:
        del tree[key]
    else:
        tree[key] = rng.choice(VALUES)


def _change_bytes(rng, original):
    raw = bytearray(original)
    for _ in range(rng.choice([1, 1, 2, 9])):
        start = rng.randrange(8 if rng.random() < 0.1 else len(raw))
        raw[start : start + rng.choice([1, 1, 1, 0, 40])] = rng.choice([rng.randbytes(1), b"%d" % rng.randrange(10)])
    return raw[: rng.randrange(len(raw))] if rng.random() < 0.05 else raw


def _change_tensors(rng, original):
    raw, size = bytearray(original), len(split_file(original)[1])
    for _ in range(rng.choice([1, 3, 30])):
        start = len(raw) - size + 8 * rng.randrange(size // 8)
        number = rng.choice([-1, 0, 1, 3, 2**62, rng.getrandbits(63)])
        raw[start : start + 8] = number.to_bytes(8, "little", signed=True)
    return raw


def _damaged(rng, original):
    """The file, and whether it describes another model, whose answer is its own."""
    edit = rng.choice(
        [_change_bytes, _change_bytes, with_header, with_header, with_manifest, with_manifest, _change_tensors]
    )
    if edit in (_change_bytes, _change_tensors):
        return edit(rng, original), edit is _change_tensors
    return edit(original, lambda tree: _change_a_value(rng, tree)), edit is with_manifest


def try_one(seed, path):
    """Whether the damaged file was refused."""
    rng = random.Random(seed)
    original, request, expected = rng.choice(ORIGINALS)
    raw, other_model = _damaged(rng, original)
    path.write_bytes(raw)
    try:
        # Small vocabularies go unchecked here as large ones do, so that lookups meet damaged hash tables.
        with mock.patch.object(reader, "ALWAYS_CHECKED_BYTES", 0), warnings.catch_warnings(action="ignore"):
            engine = ek.load(path, mmap=rng.random() < 0.5, verify=not other_model)
    except ValueError as error:
        assert str(path) in str(error), seed
        return True
    try:
        result = engine.lookup(request)
    except (ValueError, IndexError, TypeError):
        assert other_model, seed
    else:
        assert other_model or (result[0] == expected).all(), seed
    for processor in (processor for feature in engine.features for processor in feature.processors):
        if hasattr(processor, "ids_of"):
            with contextlib.suppress(ValueError, IndexError):
                processor.ids_of([2])
    return False


def _with_right_checksums(raw):
    """So that damage to a delta's tensors gets as far as the checks of their contents."""
    header, data = split_file(bytes(raw))

    def mend(manifest):
        for name, entry in manifest["tensors"].items():
            entry["crc32"] = f"{zlib.crc32(data[slice(*header[name]['data_offsets'])]):08x}"

    return with_manifest(bytes(raw), mend)


def try_a_delta(seed, path):
    """Whether the damaged delta was refused, in which case the engine must be as it was."""
    rng, original = random.Random(seed), (DATA / "version-3.delta").read_bytes()
    raw, other_delta = _damaged(rng, original)
    if rng.random() < 0.2:
        raw, other_delta = _with_right_checksums(_change_tensors(rng, original)), True
    path.write_bytes(raw)
    engine = ek.load(DATA / "version-3.safetensors", mmap=rng.random() < 0.5)
    version = engine.version
    try:
        engine.apply(path)
    except ValueError as error:
        assert str(path) in str(error) and engine.version == version, seed
        assert engine.lookup(LIVE_REQUEST)[0, ::16].tolist() == LIVE_FIRST_COLUMNS["base"], seed
        return True
    if other_delta:
        with contextlib.suppress(ValueError, TypeError), np.errstate(all="ignore"):
            engine.lookup(LIVE_REQUEST)
    else:
        assert engine.lookup(LIVE_REQUEST)[0, ::16].tolist() == LIVE_FIRST_COLUMNS["delta"], seed
    return False


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))
    deadline, refused = time.monotonic() + float(sys.argv[1]), []
    with tempfile.TemporaryDirectory() as folder:
        for seed in itertools.takewhile(lambda _: time.monotonic() < deadline, itertools.count()):
            refused.append((try_a_delta if seed % 3 == 0 else try_one)(seed, Path(folder, "model")))
    print(f"{len(refused):,} files, {sum(refused):,} refused, no wrong answer")

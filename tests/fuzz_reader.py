"""Damages a model file at random. Each must be refused with a ValueError, or give the right answer.

Usage: python tests/fuzz_reader.py SECONDS
"""

import itertools
import random
import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from models import BATCH, FIRST_COLUMNS, with_header, with_manifest

import embedkit as ek

ORIGINAL = (Path(__file__).parent / "data/version-1.safetensors").read_bytes()
VALUES = [
    *(None, True, -1, 0, 1, 3, 2**31, 2**63, 10**30, 1.5, float("nan")),
    *("", "x", "int4", "BF16", "F8_E4M3", "\ud800", "tables.int8", "processors.2.weights", "remap"),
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


def _change_bytes(rng):
    raw = bytearray(ORIGINAL)
    for _ in range(rng.choice([1, 1, 2, 9])):
        start = rng.randrange(8 if rng.random() < 0.1 else len(raw))
        raw[start : start + rng.choice([1, 1, 1, 0, 40])] = rng.choice([rng.randbytes(1), b"%d" % rng.randrange(10)])
    return raw[: rng.randrange(len(raw))] if rng.random() < 0.05 else raw


def try_one(seed, path):
    """Whether the damaged file was refused."""
    rng = random.Random(seed)
    edit = rng.choice([None, with_header, with_manifest])
    path.write_bytes(edit(ORIGINAL, lambda tree: _change_a_value(rng, tree)) if edit else _change_bytes(rng))
    # A manifest with a matching checksum describes another model, whose answer is its own.
    other_model = edit is with_manifest
    try:
        engine = ek.load(path, mmap=rng.random() < 0.5, verify=not other_model)
    except ValueError as error:
        assert str(path) in str(error), seed
        return True
    try:
        result = engine.lookup(BATCH)
    except (ValueError, IndexError):
        assert other_model, seed
    else:
        assert other_model or (result[0] == np.repeat(FIRST_COLUMNS, 4)).all(), seed
    return False


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))
    deadline, refused = time.monotonic() + float(sys.argv[1]), []
    with tempfile.TemporaryDirectory() as folder:
        for seed in itertools.takewhile(lambda _: time.monotonic() < deadline, itertools.count()):
            refused.append(try_one(seed, Path(folder, "model")))
    print(f"{len(refused):,} files, {sum(refused):,} refused, no wrong answer")

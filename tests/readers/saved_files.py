"""Writing a small file, and reading it as a vocabulary."""

from pathlib import Path

import numpy as np

import embedkit as ek

BITS = ek.Table("t", 2.0 ** np.arange(16, dtype=np.float32)[:, None])  # so a sum shows which rows were looked up
TEA_JAM = ["tea", "jam"]


def save(contents, name="in.csv"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return name


def vocabulary(path, **entries):
    """The rows of a Remap, as a config builds it."""
    remap = {"name": "remap", "ids": {"file": path, "first_row": 0} | entries}
    config = {"features": {"f": {"table": "t", "pooling": "sum", "processors": [remap]}}}
    engine = ek.interop.from_checkpoint({"t.weight": BITS.data}, config)
    return lambda ids: engine.lookup({"f": ids})[:, 0].tolist()


def advice(option):
    return f"(pass --{option.replace('_', '-')}|set {option} = )"

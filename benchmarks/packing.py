"""Quantizing and rounding, against PyTorch."""

from functools import partial

import numpy as np
import torch

import embedkit as ek

from . import peers
from .timing import race, versus
from .workloads import M, random_table

PREPACK = {
    "int8": torch.ops.quantized.embedding_bag_byte_prepack,
    "int8_compact": torch.ops.quantized.embedding_bag_byte_prepack,
    "int4": torch.ops.quantized.embedding_bag_4bit_prepack,
}


def _race(ours, theirs, out):
    return race({"embedkit": [partial(ours, out=out)], "allocating": [ours], "PyTorch": [theirs]})


def _prepack(values, format, target=None):
    ours, theirs = partial(ek.prepack, values, format, threads=1), partial(PREPACK[format], peers.tensor(values))
    out = ours()
    if format == "int8_compact":  # the peer packs to int8
        np.testing.assert_allclose(ek.unpack(out[:1000], format), ek.unpack(theirs()[:1000], "int8"), atol=0.07)
    else:
        np.testing.assert_array_equal(out, theirs().numpy())
    rows = "1M" if len(values) == M else f"{len(values):,}"
    return versus(f"prepack {rows} × {values.shape[1]} to {format}", _race(ours, theirs, out), ["PyTorch"], target)


def packing():
    values = random_table("t", M, 64, "float32").data
    for format in PREPACK:
        yield _prepack(values, format, target=3)
    for other_shape in (values.reshape(-1, 16), values.reshape(-1, 256), values[:2000]):
        for format in ("int8", "int4"):
            yield _prepack(other_shape, format, 1.5 if (format, other_shape.shape[1]) == ("int4", 256) else None)

    some = values[:4096]
    ours = partial(ek.prepack, some, "int4", optimize=True, threads=1)
    theirs = partial(PREPACK["int4"], peers.tensor(some), True)
    out = ours()
    error = np.linalg.norm(ek.unpack(out, "int4") - some) / np.linalg.norm(ek.unpack(theirs(), "int4") - some)
    label = f"prepack a row to int4 with `optimize` ({error:.3f} of the peer's L2 error)"
    yield versus(label, _race(ours, theirs, out), ["PyTorch"], per=len(some))

    ours = partial(ek.to_bfloat16, values, threads=1)
    out, expected = ours(), ours()
    theirs = partial(peers.tensor(out).copy_, peers.tensor(values))
    np.testing.assert_array_equal(theirs().view(torch.int16), expected.view(np.int16))
    yield versus("1M × 64 to bfloat16 (the peer's `copy_`)", _race(ours, theirs, out), ["PyTorch"])

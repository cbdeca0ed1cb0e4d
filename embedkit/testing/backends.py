"""The conformance check for backends."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from typing import Any

import numpy as np

from .._checks import require
from ..batch import Batch
from ..engine import Engine
from ..engine.adapting import USUAL_FORMATS
from ..engine.feature import Feature
from ..plugins.protocols import Backend
from ..plugins.registry import registry
from ..processors import Truncate
from ..tables import formats
from ..tables.table import Table
from .cases import case


def _sample_features(rng: np.random.Generator, compact_widths: Sequence[int]) -> list[Feature]:
    features: list[Feature] = []
    shapes = zip(USUAL_FORMATS * 2, (3, 20, 64, 7, 6, 4, 64, 9, 5, 136, 48, 100), strict=True)
    for format, dim in [*shapes, *(("int8_compact", dim) for dim in compact_widths)]:
        table = Table(f"{format}x{dim}", rng.standard_normal((37, dim), np.float32)).astype(format)
        for pooling in require.POOLINGS:
            turn = len(features)
            options: dict[str, Any] = {"padding_id": [None, 0, None, -1][turn % 4], "pooling": pooling}
            chain = [Truncate(50, keep="last")] if turn % 5 == 4 else []
            features.append(Feature(f"{table.name} {pooling}", table, processors=chain, **options))
    return features


def _sample_batch(rng: np.random.Generator, features: Sequence[Feature], size: int, weighted: bool) -> Batch:
    lengths = rng.choice([0, 1, 1, 2, 5, 70], (len(features), size))
    ids = []
    for feature, count in zip(features, lengths.sum(axis=1), strict=True):
        ids.append(rng.integers(0, feature.table.rows, count))
        if feature.padding_id is not None:
            ids[-1][rng.random(count) < 0.2] = feature.padding_id
    joined = np.concatenate(ids).astype(np.int32 if size % 2 else np.int64)
    return Batch.from_lengths(
        [f.name for f in features], joined, lengths, rng.normal(size=len(joined)) if weighted else None
    )


def _expect_output(engine: Engine, result: Any, expected: Any, tolerance: float = 1e-4) -> None:
    if result.shape != expected.shape:
        raise ValueError(f"the result has shape {result.shape}, not {expected.shape}")
    for name, columns in engine.columns.items():
        got, wanted = result[:, columns].astype(np.float32), expected[:, columns]
        wrong = ~np.isclose(got, wanted, rtol=tolerance, atol=3e-4)
        if wrong.any():
            sample, column = np.argwhere(wrong)[0]
            raise ValueError(
                f"feature {name!r}, sample {sample} has {got[sample, column]}, not {wanted[sample, column]}"
            )


def _error_of(engine: Engine, batch: Batch) -> str:
    try:
        engine.lookup(batch)
    except (IndexError, ValueError) as error:
        return repr(error)
    return "no error"


def _check_bad_input(ours: Engine, cpu: Engine, batch: Batch) -> None:
    offsets = batch.offsets.copy()
    changed = batch.replace(offsets=offsets)
    offsets[1] = 2**30
    cases = [changed]
    for bad in (37, -2, 2**32, -(2**63)):
        ids = batch.ids.astype(np.int64)
        ids[:: len(ids) // 7] = bad
        cases.append(batch.replace(ids=ids))
    for changed in cases:
        error, expected = _error_of(ours, changed), _error_of(cpu, changed)
        if error != expected:
            raise ValueError(f"it gave {error}, not {expected}")
        if expected == "no error":
            _expect_output(cpu, ours.lookup(changed), cpu.lookup(changed))
    if ours.skipped_ids != cpu.skipped_ids:
        raise ValueError(f"it counted {ours.skipped_ids} skipped ids, not {cpu.skipped_ids}")
    _expect_output(cpu, ours.lookup(batch), cpu.lookup(batch))


def check_backend(backend: str | Backend) -> None:
    """Check that a backend answers, fails and counts as the CPU backend does, in every format and pooling."""
    rng = np.random.default_rng(0)
    instance = registry.factory("backend", backend)() if isinstance(backend, str) else backend
    # Any other backend gets int8 copies, and may have been set up for just the tables of earlier releases.
    features = _sample_features(rng, (19, 64) if "int8_compact" in getattr(instance, "formats", ()) else ())
    ours, cpu = Engine(features, backend=backend), Engine(features)
    batches = [_sample_batch(rng, features, *form) for form in product((0, 1, 6, 33), (False, True))]
    for batch in batches:
        expected = cpu.lookup(batch)
        for dtype, tolerance in [("float32", 1e-4), ("float16", 1e-3), ("bfloat16", 8e-3)]:
            with case(f"{'un' if batch.weights is None else ''}weighted batch of {batch.size} into {dtype} columns"):
                wide = np.full((batch.size, cpu.width + 2), 99, formats.LAYOUTS[dtype].dtype)
                _expect_output(cpu, ours.lookup(batch, out=wide[:, 1:-1]), expected, tolerance)
                if (wide[:, [0, -1]] != 99).any():
                    raise ValueError("it wrote outside out")
    with case("from several threads"), ThreadPoolExecutor(4) as pool:
        for batch, result in zip(batches * 2, pool.map(ours.lookup, batches * 2), strict=True):
            _expect_output(cpu, result, cpu.lookup(batch))
    with case('bad input with bad_ids="raise"'):
        _check_bad_input(ours, cpu, batches[5])
    with case('bad input with bad_ids="skip"'):
        _check_bad_input(
            Engine(features, backend=backend, bad_ids="skip"), Engine(features, bad_ids="skip"), batches[5]
        )

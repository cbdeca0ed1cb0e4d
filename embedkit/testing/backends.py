"""Conformance checks for a plugin's own tests. Each raises AssertionError with what is wrong."""

import json
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import pairwise, product
from typing import Any

import numpy as np

from . import formats
from ._checks import require
from .batch import Batch
from .engine import Engine
from .engine.adapting import USUAL_FORMATS
from .engine.chains import run_checked
from .feature import Feature
from .processors import Truncate
from .protocols import Backend, Processor, Strategy, Worker
from .registry import make_processor, registry
from .sharding.cover import check_cover
from .table import Table, TableSpec

__all__ = ["check_backend", "check_processor", "check_strategy"]

_Bags = list[tuple[list[int], list[float]]]


@contextmanager
def _case(description: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise AssertionError(f"{description}: {error}") from error


def _bags(batch: Batch) -> _Bags:
    weights = np.ones(len(batch.ids)) if batch.weights is None else batch.weights
    return [(batch.ids[a:b].tolist(), weights[a:b].tolist()) for a, b in pairwise(batch.offsets)]


def _expect_bags(result: _Bags, expected: _Bags) -> None:
    for (ids, weights), (wanted_ids, wanted_weights) in zip(result, expected, strict=True):
        if ids != wanted_ids or not np.allclose(weights, wanted_weights, rtol=1e-5, atol=0):
            raise ValueError(f"it gave ids {ids} with weights {weights}, not {wanted_ids} with {wanted_weights}")


def _check_one_form(processor: Processor, batch: Batch) -> _Bags:
    before = _bags(batch)
    expected = _bags(run_checked(processor, batch))
    with _case("it must leave its input unchanged"):
        _expect_bags(_bags(batch), before)
    with _case("it must give the same result twice"):
        _expect_bags(_bags(run_checked(processor, batch)), expected)
    with _case("a bag's result must not depend on the other bags"):
        for index, (ids, weights) in enumerate(before):
            key = batch.keys[index // batch.size]
            alone = Batch([key], ids, [0, len(ids)], None if batch.weights is None else weights)
            _expect_bags(_bags(run_checked(processor, alone)), [expected[index]])
    if hasattr(processor, "state"):
        with _case("make_processor must rebuild it from its state()"):
            name, options, arrays = processor.state()
            rebuilt = make_processor(name, **json.loads(json.dumps(dict(options))), **arrays)
            _expect_bags(_bags(run_checked(rebuilt, batch)), expected)
    return expected


def check_processor(processor: Processor, batch: Batch | None = None) -> None:
    """Check that a processor is safe in any engine, and that its `state()`, if any, rebuilds it.

    Pass a `batch` if the processor needs particular keys or ids. The default has keys "a" and "b"
    with up to three ids below 10 in a bag.
    """
    if batch is None:
        batch = Batch.from_lists({"a": [[4, 0, 7], [], [2], [9, 9]], "b": [[1, 2], [3, 8, 5], [6], []]})
    batch = batch.replace(ids=batch.ids.copy())
    count = len(batch.ids)
    with _case("on an unweighted batch"):
        expected = _check_one_form(processor, batch.replace(weights=None))
    with _case("on a weighted batch"):
        weights = np.linspace(0.5, 2, count) if batch.weights is None else batch.weights.copy()
        _check_one_form(processor, batch.replace(weights=weights))
    with _case("weights of 1 must act as no weights do"):
        _expect_bags(_bags(run_checked(processor, batch.replace(weights=np.ones(count)))), expected)
    narrow = batch.replace(ids=batch.ids.astype(np.int32), offsets=batch.offsets.astype(np.int32), weights=None)
    if np.array_equal(narrow.ids, batch.ids):
        with _case("on int32 ids and offsets"):
            _expect_bags(_bags(run_checked(processor, narrow)), expected)
    with _case("on a batch of no samples"):
        run_checked(processor, Batch(batch.keys, [], [0]))


def check_strategy(strategy: str | Strategy) -> None:
    """Check that a sharding strategy is repeatable and that each of its splits covers the table exactly."""
    split = registry.factory("sharding strategy", strategy)() if isinstance(strategy, str) else strategy
    offered = 0
    for format, rows, dim, count in product(USUAL_FORMATS, (1, 3, 10, 1001), (4, 12, 256), (1, 2, 3, 8)):
        spec = TableSpec("table", rows, dim, format)
        workers = [Worker(f"w{i}", spec.nbytes * (i + 1) // count, host=f"h{i // 2}") for i in range(count)]
        with _case(f"{spec} on {count} workers"):
            splits = list(split(spec, workers))
            for blocks in splits:
                check_cover(spec, blocks, [worker.name for worker in workers])
            if splits != list(split(spec, workers)):
                raise ValueError("it must give the same splits twice")
        offered += len(splits)
    if not offered:
        raise AssertionError("the strategy offered no split for any table")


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
    for case in cases:
        error, expected = _error_of(ours, case), _error_of(cpu, case)
        if error != expected:
            raise ValueError(f"it gave {error}, not {expected}")
        if expected == "no error":
            _expect_output(cpu, ours.lookup(case), cpu.lookup(case))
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
            with _case(f"{'un' if batch.weights is None else ''}weighted batch of {batch.size} into {dtype} columns"):
                wide = np.full((batch.size, cpu.width + 2), 99, formats.LAYOUTS[dtype].dtype)
                _expect_output(cpu, ours.lookup(batch, out=wide[:, 1:-1]), expected, tolerance)
                if (wide[:, [0, -1]] != 99).any():
                    raise ValueError("it wrote outside out")
    with _case("from several threads"), ThreadPoolExecutor(4) as pool:
        for batch, result in zip(batches * 2, pool.map(ours.lookup, batches * 2), strict=True):
            _expect_output(cpu, result, cpu.lookup(batch))
    with _case('bad input with bad_ids="raise"'):
        _check_bad_input(ours, cpu, batches[5])
    with _case('bad input with bad_ids="skip"'):
        _check_bad_input(
            Engine(features, backend=backend, bad_ids="skip"), Engine(features, bad_ids="skip"), batches[5]
        )

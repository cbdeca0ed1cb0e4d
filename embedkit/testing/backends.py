"""The conformance check for backends."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from .._checks import require
from .._checks.brevity import shown
from .._checks.coerce import Array
from ..batch import Batch
from ..engine import Engine
from ..engine.feature import Feature
from ..plugins.members import can_train
from ..plugins.protocols import Backend, Optimizer
from ..plugins.registry import registry
from ..processors import PositionWeighted, Truncate
from ..tables import formats
from ..tables.table import Table
from ..training import SGD, Adagrad, Adam, RowwiseAdagrad, Trainer
from .cases import case


def _sample_features(rng: np.random.Generator, compact_widths: Sequence[int]) -> list[Feature]:
    features: list[Feature] = []
    others = [name for name in formats.FORMATS if name != "int8_compact"]
    shapes = zip(others * 2, (3, 20, 64, 7, 6, 4, 64, 9, 5, 136, 48, 100), strict=True)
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
                f"feature {shown(name)}, sample {sample} has {got[sample, column]}, not {wanted[sample, column]}"
            )


def _error_of(call: Callable[[], object]) -> str:
    try:
        call()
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
        error, expected = (_error_of(partial(engine.lookup, changed)) for engine in (ours, cpu))
        if error != expected:
            raise ValueError(f"it gave {error}, not {expected}")
        if expected == "no error":
            _expect_output(cpu, ours.lookup(changed), cpu.lookup(changed))
    if ours.skipped_ids != cpu.skipped_ids:
        raise ValueError(f"it counted {ours.skipped_ids} skipped ids, not {cpu.skipped_ids}")
    _expect_output(cpu, ours.lookup(batch), cpu.lookup(batch))


def _trainer(backend: str | Backend, optimizer: Optimizer, bad_ids: str) -> Trainer:
    """The same small model each time. It has a shared table, a fixed one, a sequence and a processor that learns."""
    items, tags = Table.random("items", 37, 20, std=1), Table.random("tags", 37, 4, std=1)
    fixed = Table.random("fixed", 37, 8, std=1, format="int8")
    features = [
        Feature("sum", items, processors=[PositionWeighted(np.linspace(0.5, 1, 70))]),
        Feature("mean", items, pooling="mean", padding_id=0),
        Feature("max", tags, pooling="max"),
        Feature("sequence", tags, pooling=None, length=2, processors=[Truncate(2)]),
        Feature("fixed", fixed),
    ]
    engine = Engine(features, backend=backend, bad_ids=bad_ids)
    return Trainer(engine, {"items": optimizer, "tags": optimizer}, processors=SGD(0.01), fixed_rows={"tags": [1, 2]})


def _check_training(rng: np.random.Generator, backend: str | Backend, optimizer: Optimizer, bad_ids: str) -> None:
    ours, cpu = _trainer(backend, optimizer, bad_ids), _trainer("cpu", optimizer, bad_ids)
    for size in (6, 0, 33):
        batch = _sample_batch(rng, cpu.engine.features, size, weighted=size == 33)
        grad, norms = rng.standard_normal((size, cpu.engine.width), np.float32), []
        for trainer in (ours, cpu):
            trainer.accumulate(trainer.engine.select("max").prepare(batch), grad[:, :4])
            norms.append(trainer.gradient_norm())
            trainer.step(batch, grad)
        if not np.isclose(norms[0], norms[1], rtol=1e-4):
            raise ValueError(f"the gradient's norm is {norms[0]}, not {norms[1]}")
        _expect_output(cpu.engine, ours.engine.lookup(batch), cpu.engine.lookup(batch), 1e-3)
    ids = batch.ids.astype(np.int64)
    ids[-1] = 37
    for bad in [(batch.replace(ids=ids), grad), (batch, np.where(grad == grad[-1, -1], np.nan, grad))]:
        error, expected = (_error_of(partial(trainer.step, *bad)) for trainer in (ours, cpu))
        if error != expected:
            raise ValueError(f"it gave {error}, not {expected}")
        _expect_output(cpu.engine, ours.engine.lookup(batch), cpu.engine.lookup(batch), 1e-3)


class _Momentum:
    """An optimizer that no kernel knows, as a plugin's would be."""

    def initial_state(self, count: int, dim: int) -> dict[str, Array]:
        return {"velocity": np.zeros((count, dim), np.float32)}

    def update(self, values: Array, grads: Array, state: dict[str, Array], step: int) -> None:
        state["velocity"][...] = 0.5 * state["velocity"] + grads
        values -= 0.1 / step * state["velocity"]


def check_backend(backend: str | Backend) -> None:
    """Check that a backend answers, fails and counts as the CPU backend does, in every format and pooling.

    If it has `compile_training`, it must also train as the CPU backend does.
    """
    rng = np.random.default_rng(0)
    instance = registry.factory("backend", backend)() if isinstance(backend, str) else backend
    takes_compact = "int8_compact" in getattr(instance, "formats", formats.FORMATS)
    features = _sample_features(rng, (19, 64) if takes_compact else ())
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
    if can_train(instance):
        # A large eps, or the rounding of a gradient near zero would decide a whole step.
        optimizers: list[Any] = [SGD(0.1), Adagrad(0.1, eps=0.1), RowwiseAdagrad(0.1), Adam(0.1, eps=0.1), _Momentum()]
        for optimizer, bad_ids in product(optimizers, ("raise", "skip")):
            with case(f'compile_training, with {type(optimizer).__name__.lstrip("_")} and bad_ids="{bad_ids}"'):
                _check_training(rng, backend, optimizer, bad_ids)

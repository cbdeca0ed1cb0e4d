"""The conformance check for processors."""

import json
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

from .._checks.coerce import Array
from ..batch import Batch
from ..engine.chains import run_checked
from ..plugins.protocols import Processor
from ..plugins.registry import make_processor
from ..processors.builtin import kind_taken_by
from ..training.learners import parameters_of, run_backward
from .cases import case

_Bags = list[tuple[list[int], list[float]]]
_Run = Callable[[Processor, Batch], Batch]
MOST_NUDGED = 64  # values of each array whose gradient is compared


def _bags(batch: Batch) -> _Bags:
    weights = np.ones(len(batch.ids)) if batch.weights is None else batch.weights
    return [(batch.ids[a:b].tolist(), weights[a:b].tolist()) for a, b in pairwise(batch.offsets)]


def _expect_bags(result: _Bags, expected: _Bags) -> None:
    for (ids, weights), (wanted_ids, wanted_weights) in zip(result, expected, strict=True):
        if ids != wanted_ids or not np.allclose(weights, wanted_weights, rtol=1e-5, atol=0):
            raise ValueError(f"it gave ids {ids} with weights {weights}, not {wanted_ids} with {wanted_weights}")


def _one_sample(batch: Batch, sample: int) -> Batch:
    owners = np.repeat(np.arange(len(batch.lengths)) % batch.size, batch.lengths.astype(np.int64))
    kept = batch.keep(owners == sample)
    return kept.replace(offsets=kept.offsets[:: batch.size])


def _check_one_form(run: _Run, processor: Processor, batch: Batch, combines_keys: bool) -> _Bags:
    before = _bags(batch)
    expected = _bags(run(processor, batch))
    with case("it must leave its input unchanged"):
        _expect_bags(_bags(batch), before)
    with case("it must give the same result twice"):
        _expect_bags(_bags(run(processor, batch)), expected)
    with case("a bag's result must not depend on the other bags"):
        for index, wanted in enumerate(expected):
            source = batch if combines_keys else batch[batch.keys[index // batch.size]]
            _expect_bags(_bags(run(processor, _one_sample(source, index % batch.size))), [wanted])
    if hasattr(processor, "state"):
        with case("make_processor must rebuild it from its state()"):
            _expect_bags(_bags(run(_rebuilt(processor), batch)), expected)
    return expected


def _rebuilt(processor: Any) -> Processor:
    name, options, arrays = processor.state()
    return make_processor(name, **json.loads(json.dumps(dict(options))), **arrays)


def _expect_slopes(loss: Callable[[], float], values: Array, claimed: Array, what: str, noise: float) -> None:
    """Nudge some of `values` in place, and compare the loss's slope with what `backward` claimed."""
    flat, slopes = values.reshape(-1), claimed.reshape(-1)
    for index in np.argsort(-np.abs(slopes), kind="stable")[:: max(1, len(flat) // MOST_NUDGED)]:
        original, step = flat[index], 0.01 * max(abs(float(flat[index])), 0.1)
        try:
            flat[index] = original + step
            above, high = loss(), float(flat[index])
            flat[index] = original - step
            slope = (above - loss()) / (high - float(flat[index]))
        finally:
            flat[index] = original
        if not abs(slope - slopes[index]) <= 0.01 * abs(slope) + noise / step:
            raise ValueError(f"it gave {slopes[index]:.4g} for {what}[{index}], where a small change gives {slope:.4g}")


def _check_learning(run: _Run, processor: Processor, batch: Batch, combines_keys: bool) -> None:
    result, own = run(processor, batch), batch[batch.keys[0]] if combines_keys else batch
    if not (np.array_equal(result.ids, own.ids) and np.array_equal(result.offsets, own.offsets)):
        raise ValueError("a processor that learns may change only weights")
    grad = np.random.default_rng(0).normal(size=len(result.ids)).astype(np.float32)
    weights = None if batch.weights is None else batch.weights.copy()

    def terms() -> Array:
        returned = run(processor, batch.replace(weights=weights)).weights
        return np.multiply(grad, 1 if returned is None else returned, dtype=np.float64)

    def loss() -> float:
        return float(terms().sum())

    noise = 2e-7 * float(np.linalg.norm(terms()))  # of float32 weights in the loss
    input_grads, parameter_grads = run_backward(processor, batch, grad)
    for name, values in parameters_of(processor).items():
        _expect_slopes(loss, values, parameter_grads[name], name, noise)
    if weights is not None:
        _expect_slopes(loss, weights, 0 * weights if input_grads is None else input_grads, "its input's weights", noise)


def _check_state_follows_parameters(run: _Run, processor: Processor, batch: Batch) -> None:
    parameters = parameters_of(processor)
    originals = {name: values.copy() for name, values in parameters.items()}
    try:
        for values in parameters.values():
            values += 0.05 * np.maximum(np.abs(values), 0.1)
        _expect_bags(_bags(run(_rebuilt(processor), batch)), _bags(run(processor, batch)))
    finally:
        for name, values in parameters.items():
            values[...] = originals[name]


def _usual_batch(processor: Processor, combines_keys: bool) -> Batch:
    bags = {"a": [[4, 0, 7], [], [2], [9, 9]], "b": [[1, 2], [3, 8, 5], [6], []]}
    if combines_keys:
        bags["b"] = [[1, 2, 6], [], [5], [3, 8]]
    kind = kind_taken_by([processor])
    if kind == "text":
        return Batch.from_lists({key: [list(map(str, bag)) for bag in column] for key, column in bags.items()})
    return Batch.from_lists(bags, numbers=bags if kind == "number" else ())


def check_processor(
    processor: Processor, batch: Batch | None = None, *, combines_keys: bool = False, needs_weights: bool = False
) -> None:
    """Check that a processor is safe in any engine, and that its `state()`, if any, rebuilds it.

    If it can learn, its `backward` is compared with finite differences.

    Args:
        processor: An instance or a function.
        batch: For a processor that needs particular keys or ids. The default has keys "a" and "b",
            with up to three values below 10 in a bag.
        combines_keys: It takes a feature's several keys, and returns one. Their default bags are equally long.
        needs_weights: It is not meant for unweighted batches. An attribute of either name says the same.

    Raises:
        AssertionError: It says what is wrong.

    Example:
        >>> ek.testing.check_processor(lambda batch: batch.keep(batch.weights > 1), needs_weights=True)
    """
    combines_keys = combines_keys or getattr(processor, "combines_keys", False)
    needs_weights = needs_weights or getattr(processor, "needs_weights", False)

    def run(its: Processor, given: Batch) -> Batch:
        return run_checked(its, given, "feature" if combines_keys else None)

    batch = _usual_batch(processor, combines_keys) if batch is None else batch
    count = len(batch.ids)
    batch = batch.keep(np.ones(count, bool))  # a copy, in case the processor writes to it
    forms = {} if needs_weights else {"an unweighted": batch.replace(weights=None)}
    forms["a weighted"] = batch.replace(weights=np.linspace(0.5, 2, count) if batch.weights is None else batch.weights)
    for name, form in forms.items():
        with case(f"on {name} batch"):
            _check_one_form(run, processor, form, combines_keys)
            if parameters_of(processor):
                with case("its backward must match finite differences"):
                    _check_learning(run, processor, form, combines_keys)
                if hasattr(processor, "state"):
                    with case("its state() must hold what it has learned"):
                        _check_state_follows_parameters(run, processor, form)
    plain = next(iter(forms.values()))
    expected = _bags(run(processor, plain))
    if not needs_weights:
        with case("weights of 1 must act as no weights do"):
            _expect_bags(_bags(run(processor, batch.replace(weights=np.ones(count)))), expected)
    narrow = plain.replace(ids=batch.ids.astype(np.int32), offsets=batch.offsets.astype(np.int32))
    if np.array_equal(narrow.ids, batch.ids) and narrow.kinds == batch.kinds:
        with case("on int32 ids and offsets"):
            _expect_bags(_bags(run(processor, narrow)), expected)
    with case("on a batch of no samples"):
        run(processor, Batch(batch.keys, [], [0], [] if needs_weights else None))

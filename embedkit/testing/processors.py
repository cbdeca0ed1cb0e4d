"""The conformance check for processors."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import deepcopy
from typing import Any

import numpy as np

from .._checks.coerce import Array
from ..batch import Batch
from ..engine.chains import merged, run_checked
from ..plugins import members
from ..plugins.members import kinds_taken, parameters_of
from ..plugins.protocols import Processor, label
from ..training.learners import run_backward
from .cases import case
from .members import Bags, Runner, bags_of, check_members, check_merged, expect_bags, rebuilt

MOST_NUDGED = 64  # values of each array whose gradient is compared


def _one_sample(batch: Batch, sample: int) -> Batch:
    owners = np.repeat(np.arange(len(batch.lengths)) % batch.size, batch.lengths.astype(np.int64))
    kept = batch.keep(owners == sample)
    return kept.replace(offsets=kept.offsets[:: batch.size])


def _check_one_form(run: Runner, processor: Processor, batch: Batch, combines_keys: bool) -> Bags:
    before = bags_of(batch)
    expected = bags_of(run(processor, batch))
    with case("it must leave its input unchanged"):
        expect_bags(bags_of(batch), before)
    with case("it must give the same result twice"):
        expect_bags(bags_of(run(processor, batch)), expected)
    with case("a bag's result must not depend on the other bags"):
        for index, wanted in enumerate(expected):
            source = batch if combines_keys else batch[batch.keys[index // batch.size]]
            expect_bags(bags_of(run(processor, _one_sample(source, index % batch.size))), [wanted])
    if hasattr(processor, "state"):
        with case("make_processor must rebuild it from its state()"):
            expect_bags(bags_of(run(rebuilt(processor), batch)), expected)
    return expected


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


def _check_learning(run: Runner, processor: Processor, batch: Batch, combines_keys: bool) -> None:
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


def _check_state_follows_parameters(run: Runner, processor: Processor, batch: Batch) -> None:
    parameters = parameters_of(processor)
    originals = {name: values.copy() for name, values in parameters.items()}
    try:
        for values in parameters.values():
            values += 0.05 * np.maximum(np.abs(values), 0.1)
        expect_bags(bags_of(run(rebuilt(processor), batch)), bags_of(run(processor, batch)))
    finally:
        for name, values in parameters.items():
            values[...] = originals[name]


def _own_ids(processor: Any) -> list[Any]:
    """The raw ids of a vocabulary's first rows."""
    ids = []
    for row in range(10):
        with suppress(Exception):  # the check of ids_of reports what is wrong with it
            ids += np.asarray(processor.ids_of(np.array([row]))).tolist()
    return [id for id in ids if isinstance(id, int | str | bytes)]


def _usual_batch(processor: Processor, combines_keys: bool) -> Batch:
    bags = {"a": [[4, 0, 7], [], [2], [9, 9]], "b": [[1, 2], [3, 8, 5], [6], []]}
    if combines_keys:
        bags["b"] = [[1, 2, 6], [], [5], [3, 8]]
    kinds = kinds_taken([processor]) or {"id"}
    if callable(members.member(processor, "ids_of")) and (own := _own_ids(processor)):
        # A vocabulary would not know the usual ids, and so would show nothing of its work.
        return Batch.from_lists({key: [[own[id % len(own)] for id in bag] for bag in bags[key]] for key in bags})
    if kinds == {"text"}:
        return Batch.from_lists({key: [list(map(str, bag)) for bag in column] for key, column in bags.items()})
    as_numbers = ["b"] if combines_keys and "id" in kinds else bags  # the first of several keys names the rows
    return Batch.from_lists(bags, numbers=as_numbers if "number" in kinds else ())


def check_processor(
    processor: Processor,
    batch: Batch | None = None,
    *,
    combines_keys: bool = False,
    needs_weights: bool = False,
    others: Sequence[Processor] = (),
) -> None:
    """Check that a processor is safe in any engine, and that its `state()`, if any, rebuilds it.

    If it can learn, its `backward` is compared with finite differences. Its optional members are checked too. If it
    can `observe`, copies of it do so, and their state must survive a file and a delta.

    Args:
        processor: An instance or a function.
        batch: For a processor that needs particular keys or ids. The default has keys "a" and "b",
            with up to three values below 10 in a bag, or some of a vocabulary's own ids.
        combines_keys: It takes a feature's several keys, and returns one. Their default bags are equally long.
        needs_weights: It is not meant for unweighted batches. An attribute of either name says the same.
        others: Instances of its class with other options, to check `merged` with.

    Raises:
        AssertionError: It says what is wrong.

    Example:
        >>> ek.testing.check_processor(lambda batch: batch.keep(batch.weights > 1), needs_weights=True)
    """
    with case(f"processor {label(processor)}"):
        members.check_members(processor)
        _check(processor, batch, combines_keys, needs_weights, others)


def _check_merging(run: Runner, processor: Processor, others: Sequence[Processor], batch: Batch) -> None:
    check_merged(run, [processor], batch)
    check_merged(run, [processor, *others, processor], batch)
    if parameters_of(processor):
        learning = deepcopy(processor)
        together = merged([learning])
        for values in parameters_of(learning).values():
            values += 0.05 * np.maximum(np.abs(values), 0.1)
        with case("its result must follow the parameters as they are learned"):
            first = batch[batch.keys[0]]
            expect_bags(bags_of(run(together, first)), bags_of(run(learning, first)))
        check_merged(run, [processor, learning], batch)


def _check(
    processor: Processor, batch: Batch | None, combines_keys: bool, needs_weights: bool, others: Sequence[Processor]
) -> None:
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
            if members.merges(processor) and not combines_keys:
                with case("merged"):
                    _check_merging(run, processor, others, form)
            if parameters_of(processor):
                with case("its backward must match finite differences"):
                    _check_learning(run, processor, form, combines_keys)
                if hasattr(processor, "state"):
                    with case("its state() must hold what it has learned"):
                        _check_state_follows_parameters(run, processor, form)
    plain = next(iter(forms.values()))
    check_members(run, processor, plain)
    expected = bags_of(run(processor, plain))
    if not needs_weights:
        with case("weights of 1 must act as no weights do"):
            expect_bags(bags_of(run(processor, batch.replace(weights=np.ones(count)))), expected)
    narrow = plain.replace(ids=batch.ids.astype(np.int32), offsets=batch.offsets.astype(np.int32))
    if np.array_equal(narrow.ids, batch.ids) and narrow.kinds == batch.kinds:
        with case("on int32 ids and offsets"):
            expect_bags(bags_of(run(processor, narrow)), expected)
    with case("on a batch of no samples"):
        run(processor, Batch(batch.keys, [], [0], [] if needs_weights else None))

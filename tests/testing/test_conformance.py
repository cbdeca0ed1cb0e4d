"""Each check passes what is sound and catches what is not."""

from dataclasses import replace
from itertools import count

import numpy as np
import pytest

import embedkit as ek
from embedkit.backends import CpuBackend
from embedkit.sharding import Block
from embedkit.testing import check_backend, check_processor, check_strategy

ticks = count()


def scribbles(batch):
    batch.ids.base[0] += 1
    return batch


class Forgetful(ek.processors.Truncate):
    def state(self):
        return ek.ProcessorState("truncate", {"length": 50})


@pytest.mark.parametrize(
    ("processor", "message"),
    [
        (lambda b: b.ids, "not a Batch"),
        (lambda b: b.replace(weights=b.weights * 2), "on an unweighted batch"),
        (lambda b: b if b.weights is None else b.replace(ids=b.ids[1:]), "on a weighted batch"),
        (lambda b: b if b.weights is not None else b.replace(weights=b.positions), "weights of 1"),
        (lambda b: b.replace(ids=b.ids + next(ticks)), "same result twice"),
        (lambda b: b.replace(weights=np.arange(len(b.ids))), "depend on the other bags"),
        (lambda b: b.replace(ids=b.ids * 2**30 // 2**30), "on int32"),
        (lambda b: b.keep(b.ids >= 0 * b.lengths.max()), "no samples"),
        (scribbles, "input unchanged"),
        (Forgetful(1), "rebuild it from its state"),
    ],
)
def test_a_faulty_processor_is_caught(processor, message):
    with pytest.raises(AssertionError, match=message):
        check_processor(processor)


@pytest.mark.parametrize("name", ["table_wise", "row_wise", "column_wise", "table_row_wise", "replicated"])
def test_built_in_strategies_conform(name):
    check_strategy(name)


@pytest.mark.parametrize(
    ("blocks", "message"),
    [
        (lambda r, d: [[Block(range(r // 2 or 1), range(d))]], "row 1, columns 0 to 3 are in no block"),
        (lambda r, d: [[Block(range(r), range(d)), Block(range(r), range(2))]], "more than one block"),
        (lambda r, d: [[Block(range(r), range(d - 2))]], "columns 2 to 3 are in no block"),
        (lambda r, d: [[Block(range(r + 1), range(d))]], "within range"),
        (lambda r, d: [[Block(range(r), range(1)), Block(range(r), range(1, d))]], "split a byte"),
        (lambda r, d: [[Block(range(r), range(d))] * 2], "replicas must name different workers"),
        (lambda r, d: [[Block(range(r), range(d), "elsewhere")]], "no worker 'elsewhere'"),
        (lambda r, d: [Block(range(r), range(d))], "must yield lists of Block"),
        (lambda r, d: [[Block(range(r), range(d), [None, "w0"][next(ticks) % 2])]], "same splits twice"),
        (lambda r, d: [], "offered no split"),
    ],
)
def test_a_faulty_strategy_is_caught(blocks, message):
    with pytest.raises(AssertionError, match=message):
        check_strategy(lambda spec, workers: blocks(spec.rows, spec.dim))


class Faulty:
    def __init__(self, feature=None, bad_ids=None, call=lambda lookup, batch, out: lookup(batch, out)):
        self.feature, self.bad_ids, self.call = feature or {}, bad_ids, call

    def compile(self, features, *, bad_ids, threads):
        features = [replace(feature, **self.feature) for feature in features]
        lookup = CpuBackend().compile(features, bad_ids=self.bad_ids or bad_ids, threads=threads)
        return lambda batch, out: self.call(lookup, batch, out)


def test_a_sound_backend_conforms():
    check_backend(Faulty())


@pytest.mark.parametrize(
    ("backend", "message"),
    [
        (Faulty(feature={"pooling": "sum"}), "feature '.* (mean|max)'"),
        (Faulty(feature={"padding_id": -1}), "unweighted batch"),
        (Faulty(bad_ids="skip"), "it gave no error, not IndexError"),
        (Faulty(bad_ids="raise"), "it gave IndexError"),
        (Faulty(call=lambda lookup, batch, out: lookup(batch.replace(weights=None), out)), "^weighted batch"),
        (Faulty(call=lambda lookup, batch, out: lookup(batch, out) * 0), "counted 0 skipped"),
        (Faulty(call=lambda lookup, batch, out: lookup(batch, np.ascontiguousarray(out))), "columns"),
        (Faulty(call=lambda lookup, batch, out: lookup(batch.replace(ids=batch.ids.astype("i4")), out)), "no error"),
    ],
)
def test_a_faulty_backend_is_caught(backend, message):
    with pytest.raises(AssertionError, match=message):
        check_backend(backend)


@pytest.mark.parametrize(
    "processor",
    [
        ek.processors.Cross(7),
        ek.processors.Hash(7),
        ek.processors.Bucketize([2.5, 7]),
        ek.processors.Remap(["4", "9"]),
        ek.processors.PositionWeighted([0.5, 0, -30]),
        ek.processors.PositionWeighted([0.5, 2, 3], replace=True),
    ],
    ids=repr,
)
def test_processors_of_every_kind_conform(processor):
    check_processor(processor)


def test_a_processor_may_need_weights_or_combine_keys():
    def heavy(batch):
        return batch.keep(batch.weights > 1)

    def first_if_larger(batch):
        return batch["a"].keep(batch["a"].ids > batch["b"].ids)

    check_processor(heavy, needs_weights=True)
    check_processor(first_if_larger, combines_keys=True)
    with pytest.raises(AssertionError, match="must combine them into one"):
        check_processor(lambda batch: batch, combines_keys=True)
    with pytest.raises(AssertionError, match="depend on the other bags"):
        check_processor(lambda b: b["a"].replace(weights=b["b"].ids - b["b"].ids.min(initial=9)), combines_keys=True)


def learner(change=lambda given, own: (given, own), **methods):
    class Learner(ek.processors.PositionWeighted):
        def backward(self, batch, grad):
            return change(*super().backward(batch, grad))

    return type("Learner", (Learner,), methods)([0.5, 2, 3])


@pytest.mark.parametrize(
    ("processor", "message"),
    [
        (learner(lambda given, own: (given, {"weights": 1.05 * own["weights"]})), r"for weights\[\d\], where a small"),
        (learner(lambda given, own: (None, own)), "its input's weights"),
        (learner(lambda given, own: (given, {})), "but the parameters are"),
        (learner(parameters=lambda self: {"weights": np.ones(3, np.float32)}), "where a small change gives 0"),
        (learner(parameters=lambda self: {"weights": np.ones(3)}), "must be a writable, contiguous float32"),
        (learner(state=lambda self: ek.ProcessorState("position_weighted", {"weights": [0.5, 2, 3]})), "has learned"),
    ],
)
def test_a_faulty_backward_is_caught(processor, message):
    with pytest.raises(AssertionError, match=message):
        check_processor(processor)

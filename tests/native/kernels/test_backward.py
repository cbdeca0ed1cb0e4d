import numpy as np
import pytest
import reference
from reference import FLOATS, FORMATS, POOLINGS, T
from test_memory_safety import fenced

import embedkit as ek
from embedkit.training import SGD, Adagrad, Adam, RowwiseAdagrad, Trainer

OPTIMIZERS = [
    SGD(0.1),
    SGD(0.1, weight_decay=0.5),
    Adagrad(0.1, eps=0.01),
    RowwiseAdagrad(0.1, weight_decay=0.2),
    Adam(0.1, betas=(0.8, 0.9), eps=0.01),
]


def trainer_of(table, optimizer, pooling="sum", threads=None, seed=0):
    return Trainer(ek.Engine([ek.Feature("k", table, pooling=pooling)], threads=threads), optimizer, seed=seed)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("pooling", POOLINGS)
def test_gradients_match_the_reference(rng, format, pooling):
    for dim in (1, 7, 16, 20, 64, 100, 250):
        table = reference.table(rng, rng.choice([3, 40, 3000]), dim, format)
        ids, offsets = reference.bags(rng, table.rows, [*rng.integers(0, 6, 20), 700 if dim < 64 else 9])
        ids = ids.astype([np.int32, np.int64][dim % 2])
        weights, padding_id = rng.normal(size=len(ids)).astype("f4") if dim % 4 == 0 else None, [None, 1][dim < 30]
        grad = fenced(rng.normal(size=(21, table.dim)).astype("f4"), at_end=True)
        options = {"pooling": pooling, "weights": weights, "padding_id": padding_id}
        rows, grads, weight_grads = ek.embedding_bag_backward(table, ids, offsets, grad, **options)
        dense, touched, expected = reference.backward(table, ids, offsets, grad, **options)
        assert rows.tolist() == np.flatnonzero(touched).tolist() and (weight_grads is None) == (weights is None)
        np.testing.assert_allclose(grads, dense[touched], rtol=2e-5, atol=2e-5 * np.abs(dense).max())
        if weights is not None:
            np.testing.assert_allclose(weight_grads, expected, atol=1e-4)


def test_a_maximum_goes_to_the_first_id_that_gave_it():
    table = np.float32([[1, 5, 0], [1, 7, np.nan], [0, 7, np.nan]])
    rows, grads, _ = ek.embedding_bag_backward(table, [[0, 2, 1]], None, [[1, 2, 4]], pooling="max")
    assert (rows.tolist(), grads.tolist()) == ([0, 1, 2], [[1, 0, 0], [0, 0, 0], [0, 2, 4]])


@pytest.mark.parametrize("count", [2047, 2048, 2**22, 2**32 - 2])
def test_rows_are_sorted_whatever_their_number(rng, count):
    ids = rng.choice([0, count - 1, *rng.integers(0, count, 200)], 900)
    table = np.broadcast_to(np.float32(0), (count, 1))
    rows, grads, _ = ek.embedding_bag_backward(table, [[*ids, -1]], None, [[1]], padding_id=-1)
    np.testing.assert_array_equal([rows, grads[:, 0]], np.unique(ids, return_counts=True))


def test_a_row_of_very_many_terms_does_not_drift():
    _, grads, _ = ek.embedding_bag_backward(T, np.zeros((1, 2_000_000), np.int32), None, [[0.7] * 4])
    np.testing.assert_allclose(grads, 1.4e6, rtol=1e-5)


@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=repr)
@pytest.mark.parametrize("dim", [1, 7, 16, 33, 200])
def test_steps_follow_the_formulas_and_stay_in_their_rows(rng, optimizer, dim):
    table = ek.Table("t", fenced(rng.standard_normal((30, dim), np.float32), at_end=dim % 2))
    trainer, values, state = trainer_of(table, optimizer, "mean"), table.data.astype(float), np.zeros((2, 30, dim))
    for step in range(1, 6):
        ids, offsets = reference.bags(rng, 30, rng.integers(0, 4, 9))
        ids[:2], grad, before = (0, 29), rng.normal(size=(9, dim)), table.data.copy()
        dense, touched, _ = reference.backward(table, ids, offsets, grad, "mean")
        reference.optimize(optimizer, values, state, dense, touched, step)
        trainer.step(ek.Batch(["k"], ids, offsets), grad)
        np.testing.assert_allclose(table.data, values, atol=2e-5)
        np.testing.assert_array_equal(table.data[~touched], before[~touched])


@pytest.mark.parametrize("format", ["float16", "bfloat16"])
@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=repr)
def test_a_16_bit_row_goes_to_a_neighbour_of_the_float32_result(rng, format, optimizer):
    narrow = ek.Table("t", fenced(reference.table(rng, 50, 21, format).data, at_end=True))
    wide, batch, grad = narrow.astype("float32"), {"k": np.arange(50)}, rng.normal(size=(50, 21))
    for table in (narrow, wide):
        trainer_of(table, optimizer).step(batch, grad)
    steps = np.spacing(np.abs(wide.data)) * {"float16": 2**13, "bfloat16": 2**16}[format]
    assert (np.abs(narrow.data.astype(np.float32) - wide.data) < np.maximum(steps, 2**-24)).all()


@pytest.mark.parametrize(
    ("format", "start", "update"),
    [
        ("bfloat16", 1, 1e-4),
        ("bfloat16", -3, 2e-4),
        ("float16", 1, -1e-5),
        ("float16", 0, -4e-9),
        ("float16", 2**-15, 4e-9),
    ],
)
def test_updates_far_below_one_step_add_up_to_the_right_mean(format, start, update):
    table = ek.Table("t", np.full((100, 100), start, np.float32)).astype(format)
    trainer = trainer_of(table, SGD(1))
    for _ in range(100):
        trainer.step({"k": np.arange(100)}, np.full((100, 100), -update, np.float32))
    moved = (table.data.astype(np.float64) - start) / (100 * update)
    assert moved.mean() == pytest.approx(1, abs=0.03)
    assert all(moved.mean(axis=axis).std() < 0.15 * moved.std() for axis in (0, 1)), "rows or columns share noise"


@pytest.mark.parametrize("format", ["float16", "bfloat16"])
def test_rounding_keeps_what_it_can_hold(format):
    values = np.float32([[0, 1, -2.5, 2**-20, np.inf, -np.inf, np.nan]] * 99).astype(FLOATS[format])
    table = ek.Table("t", values.copy())
    trainer_of(table, SGD(1)).step({"k": np.arange(99)}, np.zeros((99, 7)))
    np.testing.assert_array_equal(table.data.astype(np.float32), values.astype(np.float32))


@pytest.mark.parametrize("format", ["float32", "bfloat16"])
def test_the_seed_matters_and_the_thread_count_does_not(rng, format):
    table, grad = reference.table(rng, 5000, 24, format), rng.normal(size=(3000, 24))
    batch = {"k": (5000 ** rng.random((3000, 10))).astype(np.int64) - 1}

    def stepped(threads, seed=0):
        trainer_of(copy := table.astype(format), Adam(0.01), threads=threads, seed=seed).step(batch, grad)
        return copy.data.tobytes()

    assert stepped(1) == stepped(2) == stepped(7) and (stepped(1, seed=1) == stepped(1)) == (format == "float32")


@pytest.mark.parametrize("dtype", [*FLOATS.values(), np.float64])
@pytest.mark.parametrize("shape", [(3, 12), (1, 12, 1)])
def test_the_unary_backward(rng, dtype, shape):
    table_offsets, (ids, offsets) = [0, 5, 12], reference.bags(rng, 4, rng.integers(0, 40, 2 * 9))
    grad, expected = rng.normal(size=(shape[0], 9, 2)).astype(dtype), np.zeros(shape[:2])
    for bag in range(18):
        for id in ids[offsets[bag] : offsets[bag + 1]]:
            expected[:, table_offsets[bag // 9] + id] += grad[:, bag % 9, bag // 9].astype(np.float64)
    result = ek.unary_embedding_bag_backward(np.ones(shape, dtype), table_offsets, ids, offsets, grad)
    assert (result.shape, result.dtype) == (shape, np.float32 if dtype is np.float64 else dtype)
    tolerance = {np.float16: 5e-4, FLOATS["bfloat16"]: 4e-3}.get(dtype, 0)
    np.testing.assert_allclose(result.astype(np.float64).reshape(shape[:2]), expected, rtol=tolerance, atol=2e-5)
    out = np.full_like(result, 9)
    assert ek.unary_embedding_bag_backward(out.copy(), table_offsets, ids, offsets, grad, out=out) is out
    assert out.tobytes() == result.tobytes()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ek.embedding_bag_backward(T, [[0], [5]], None, T[:2]), IndexError, "sample 1: id 5 is outside"),
        (lambda: ek.embedding_bag_backward(T, [[0]], None, T[:2]), ValueError, r"shape \(1, 4\), not \(2, 4\)"),
        (lambda: ek.embedding_bag_backward(T, [], [0, 0], [[0, 0, 0, np.nan]]), ValueError, r"grad\[0, 3\] is nan"),
        (lambda: ek.embedding_bag_backward(T, [[0]], None, [[1e39] * 4], pooling="max"), ValueError, "is inf"),
        (
            lambda: ek.unary_embedding_bag_backward(T, [0, 1, 4], [0, 3], [0, 1, 2], T[:, None, :2]),
            IndexError,
            "table 1",
        ),
        (
            lambda: ek.unary_embedding_bag_backward(T[:1], [0, 4], [0], [0, 1], [[[np.inf]]]),
            ValueError,
            r"\[0, 0, 0\] is inf",
        ),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()

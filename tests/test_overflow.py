"""No value silently becomes infinite, or zero, because its type cannot hold it."""

import ml_dtypes
import numpy as np
import pytest
import reference

import embedkit as ek
from embedkit.sharding import ShardedBackend, Worker, plan
from embedkit.training import SGD, Adagrad, Adam, RowwiseAdagrad, Trainer


def engine_of(rows, format="float32", **options):
    return ek.Engine([ek.Feature("x", ek.Table("t", np.array(rows, float)).astype(format))], **options)


@pytest.mark.parametrize(
    ("format", "start", "optimizer", "ids", "grad"),
    [
        ("float16", 1, SGD(1), [0], -70_000),
        ("float16", 65_000, SGD(1), [0] * 1000, -1),
        ("float16", -60_000, Adagrad(10_000), [0], 1),
        ("float16", 60_000, RowwiseAdagrad(10_000), [0], -1),
        ("float16", 60_000, Adam(10_000), [0], -1),
        ("float16", 30_000, SGD(1, weight_decay=4), [0], 0),
        ("float16", 30_000, SGD(1, l2=4), [0], 0),
        ("bfloat16", 3e38, SGD(1e30), [0], -1e8),
        ("float32", 3e38, SGD(1e30), [0], -1e8),
    ],
)
def test_a_step_that_would_overflow_is_refused(format, start, optimizer, ids, grad):
    trainer = Trainer(engine := engine_of([[start] * 4, [1] * 4], format), optimizer)
    before = engine.tables["t"].data.tobytes()
    with pytest.raises(ValueError, match=r"table 't': .* row 0"):
        trainer.step({"x": [*ids, 1]}, [[grad] * 4] * len(ids) + [[0] * 4])
    assert engine.tables["t"].data.tobytes() == before and trainer.steps == 0


@pytest.mark.parametrize("format", ["float16", "bfloat16"])
def test_rounding_does_not_carry_the_largest_value_to_infinity(format):
    largest = float(ml_dtypes.finfo(reference.FLOATS[format]).max)
    trainer = Trainer(engine := engine_of([[largest] * 64, [-largest] * 64], format), SGD(1))
    for _ in range(20):
        trainer.step({"x": [0, 1]}, [[-7] * 64, [7] * 64])
    assert np.abs(engine.lookup({"x": [0, 1]})).min() == np.abs(engine.lookup({"x": [0, 1]})).max() == largest


def test_a_large_step_that_fits_is_made():
    trainer = Trainer(engine := engine_of([[-30_000], [0]], "float16"), SGD(1))
    trainer.step({"x": [0, 0, 1]}, [[-30_000], [-30_000], [-2]])
    assert engine.tables["t"].data.tolist() == [[30_000], [2]]


@pytest.mark.parametrize("format", ["float32", "bfloat16"])
@pytest.mark.parametrize("kind", [SGD, Adagrad, RowwiseAdagrad, Adam])
@pytest.mark.parametrize("l2", [0.25, 3])
def test_l2_goes_through_the_optimizers_rule(kind, l2, format, rng):
    trainer = Trainer(engine := engine_of(rng.normal(size=(9, 20)), format), optimizer := kind(0.1, l2=l2))
    values, state = engine.tables["t"].data.astype(float), np.zeros((2, 9, 20))
    for step in (1, 2, 3):
        touched, grad = np.sort(rng.permutation(9)[:5]), rng.normal(size=(9, 20)).astype(np.float32)
        trainer.step({"x": touched}, grad[touched])
        reference.optimize(optimizer, values, state, grad.astype(float), touched, step)
    np.testing.assert_allclose(
        engine.tables["t"].data.astype(float), values, atol=1e-5 if format == "float32" else 0.08
    )


def test_under_l2_a_long_run_stays_near_its_target():
    trainer = Trainer(engine := engine_of([[0]]), RowwiseAdagrad(0.1, l2=0.05))
    batch = engine.prepare({"x": [0]})
    for _ in range(5000):
        trainer.step(batch, engine.lookup(batch) - 3)
    assert engine.lookup(batch)[0, 0] == pytest.approx(3 / 1.05, abs=0.01)


ROWS = np.array([[1.0] * 4, [30_000] * 4, [np.inf] * 4], np.float32)
SHARDED = ShardedBackend(
    plan([ek.Table("t", ROWS).spec], [Worker(name, "1MB") for name in "ab"], strategies=["row_wise"])
)


@pytest.mark.parametrize(
    "look_up",
    [
        lambda bags, out: engine_of(ROWS).lookup({"x": bags}, out=out),
        lambda bags, out: engine_of(ROWS, backend=SHARDED).lookup({"x": bags}, out=out),
        lambda bags, out: ek.embedding_bag(ROWS, bags, None, out=out),
    ],
)
def test_a_sum_that_float16_cannot_hold_is_an_error(look_up):
    out = np.zeros((2, 6), np.float16)[:, 1:5]
    with pytest.raises(ValueError, match=r"the result\[1, 0\] is too large for float16"):
        look_up([[0, 0, 0], [1, 1, 1]], out)
    assert look_up([[0, 1, 1], [0, 0, 2]], out)[:, 0].tolist() == [60_000, np.inf], (
        "a table's own infinity is passed on"
    )


def test_so_it_is_in_the_other_kernels():
    with pytest.raises(ValueError, match=r"the result\[0, 1, 0\] is too large for float16"):
        ek.embedding(3 * ROWS, [[0, 1]], out=np.zeros((1, 2, 4), np.float16))
    with pytest.raises(ValueError, match="too large for float16"):
        ek.unary_embedding_bag(np.float16([[30_000]]), [0, 1], [0, 0, 0], [0, 3])


@pytest.mark.parametrize("format", ["int8_compact", "int8", "int4", "int2", "float16"])
def test_a_table_that_a_format_would_round_to_nothing_is_refused(format):
    values = np.full((300, 16), 2e-8, np.float32)
    conversions = [ek.Table("t", values).astype, lambda format: engine_of(values).astype(format)]
    for convert in conversions + [lambda format: ek.prepack(values, format)] * (format != "float16"):
        with pytest.raises(ValueError, match=f"largest value is 2e-08, which is too small for {format}"):
            convert(format)
    values[-1] = np.arange(16)
    assert ek.Table("t", values).astype(format).format == ek.Table("t", 0 * values).astype(format).format == format

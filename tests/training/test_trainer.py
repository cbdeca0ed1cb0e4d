import pickle
import threading
import tracemalloc

import numpy as np
import pytest
import reference
from reference import T

import embedkit as ek
from embedkit.cli.main import main
from embedkit.pipeline import Call, Pipeline, record
from embedkit.processors import Hash, PositionWeighted, Remap, Truncate
from embedkit.sharding import ShardedBackend, Worker, plan, sizes
from embedkit.training import SGD, Adagrad, Adam, RowwiseAdagrad, Trainer
from embedkit.training.run_arrays import own_arrays
from embedkit.training.trainer import run_of

WORDS = [f"w{i}" for i in range(12)]


def model(format="float32", **options):
    """Every pooling, a shared table, a shared learner, two learners in a chain, padding, and both kinds of sequence."""
    rng, words = np.random.default_rng(0), Remap(WORDS[:10])
    items, tags = reference.table(rng, 10, 5, format, "items"), reference.table(rng, 7, 18, format, "tags")
    first, second = PositionWeighted(rng.random(4) + 0.5), PositionWeighted(rng.random(4) + 0.5)
    cut = [words, Truncate(3)]
    features = [
        ek.Feature("sum", items, key="seen", processors=[words, first, second]),
        ek.Feature("mean", items, key="seen", pooling="mean", processors=[words, first]),
        ek.Feature("max", tags, key="seen", pooling="max", processors=[Hash(7), second]),
        ek.Feature("end", items, key="seen", pooling=None, length=3, processors=[*cut, first]),
        ek.Feature("start", tags, key="tag", pooling=None, length=4, pad="start", padding_id=0, processors=[second]),
        ek.Feature("tag", tags, pooling="mean", padding_id=0),
    ]
    return ek.Engine(features, **options)


def request(rng, size=6):
    return {
        "seen": [rng.choice(WORDS, rng.integers(5)).tolist() for _ in range(size)],
        "tag": [rng.integers(0, 7, rng.integers(5)).tolist() for _ in range(size)],
    }


def learned(engine):
    weights = [processor.parameters()["weights"] for processor in engine.features[0].processors[1:]]
    return [table.data for table in engine.tables.values()] + weights


def everything(trainer):
    return [array.tobytes() for array in [*learned(trainer.engine), *own_arrays(run_of(trainer)).values()]]


def slopes(engine, grad, batch, shared):
    """Of the loss, by central differences. These are exact for a product, unless a maximum changes hands."""
    results = []
    for values in learned(engine):
        flat, slope = values.reshape(-1), np.zeros(values.size)
        for index, original in enumerate(flat.copy()):
            for sign in (1, -1):
                flat[index] = original + sign * 2**-10
                slope[index] += sign * (engine.lookup(batch, shared=shared) * grad).sum() * 2**9
            flat[index] = original
        results.append(slope.reshape(values.shape))
    return results


@pytest.mark.parametrize("shared_key", [None, "seen", "tag"])
@pytest.mark.parametrize("prepared", [False, True])
@pytest.mark.parametrize("bad_ids", ["raise", "skip"])
def test_a_step_descends_the_true_gradient(rng, shared_key, prepared, bad_ids):
    engine, batch, shared = model(bad_ids=bad_ids), request(rng), None
    batch["tag"][0] = [3, 0, 99 if bad_ids == "skip" else 1, 2]
    batch["seen"][0] = ["w1", "w11", "w3", "w2"]
    if shared_key:
        shared = {shared_key: batch.pop(shared_key)[:1]}
    grad = rng.normal(size=(6, engine.width))
    before, expected = [values.copy() for values in learned(engine)], slopes(engine, grad, batch, shared)
    trainer = Trainer(engine, SGD(1), processors=SGD(1))
    trainer.step(engine.prepare(batch, shared=shared), grad) if prepared else trainer.step(batch, grad, shared=shared)
    for old, new, slope in zip(before, learned(engine), expected, strict=True):
        np.testing.assert_allclose(old - new, slope, atol=5e-3)


def test_other_tables_and_processors_stay_fixed(rng):
    engine = model().astype({"tags": "int4"})
    before, trainer = [values.copy() for values in learned(engine)], Trainer(engine, {"items": Adagrad(0.1)})
    trainer.step(request(rng), rng.normal(size=(6, engine.width)))
    assert [(old == new).all() for old, new in zip(before, learned(engine), strict=True)] == [False, True, True, True]


@pytest.mark.parametrize(
    "make_copy",
    [
        lambda e: e.astype("float32"),
        lambda e: e.updated("tag", [1], np.ones((1, 18))).updated("sum", ["w1"], np.ones((1, 5))),
    ],
)
def test_a_copy_of_the_engine_does_not_go_on_learning(rng, make_copy):
    engine, batch = model(), request(rng)
    served = make_copy(engine)
    expected = served.lookup(prepared := engine.prepare(batch))
    Trainer(engine, SGD(1), processors=SGD(1)).step(prepared, expected)
    assert (served.lookup(batch) == expected).all() and served.features[0].processors[1] is served.features[
        1
    ].processors[1]


@pytest.mark.parametrize("format", ["float32", "bfloat16"])
@pytest.mark.parametrize("journey", ["file", "pickle"])
def test_a_checkpoint_resumes_to_the_same_bits(rng, tmp_path, format, journey):
    adam = Adam(0.01, betas=(0.5, 0.9))
    trainer = Trainer(
        model(format), {"items": adam, "tags": RowwiseAdagrad(0.1, weight_decay=0.1)}, processors=adam, seed=5
    )
    steps = [(request(rng), rng.normal(size=(6, trainer.engine.width))) for _ in range(6)]
    for step in steps[:3]:
        trainer.step(*step)
    adam.lr = 0.02
    trainer.save(tmp_path / "m")
    np.testing.assert_array_equal(ek.load(tmp_path / "m").lookup(steps[0][0]), trainer.engine.lookup(steps[0][0]))
    resumed = Trainer.load(tmp_path / "m") if journey == "file" else pickle.loads(pickle.dumps(trainer))
    for its in (trainer, resumed):
        its.optimizer["items"].lr /= 2
        for step in steps[3:]:
            its.step(*step)
    assert everything(resumed) == everything(trainer) and resumed.steps == 6


def test_convert_drops_the_state_and_damage_is_refused(tmp_path):
    Trainer(model(), Adam(0.1)).save(path := tmp_path / "m")
    assert main(["convert", str(path), str(tmp_path / "n")]) == 0 and b"training" not in (tmp_path / "n").read_bytes()
    with pytest.raises(ValueError, match="no training state"):
        Trainer.load(tmp_path / "n")
    path.write_bytes(path.read_bytes()[:-1] + b"\1")
    with pytest.raises(ValueError, match=r"'training\.tables\.tags\.1' does not match"):
        Trainer.load(path)


class Faulty(PositionWeighted):
    def backward(self, batch, grad):
        return None, {"weights": np.full(4, np.nan)}


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda batch, grad: (batch, grad[1:]), ValueError, "grad must have shape"),
        (
            lambda batch, grad: (batch, np.where(grad == grad[5, -1], np.nan, grad)),
            ValueError,
            r"grad\[5, 132\] is nan",
        ),
        (lambda batch, grad: (batch | {"tag": [[1]] * 5 + [[7]]}, grad), IndexError, "sample 5: id 7 is outside"),
        (lambda batch, grad: (batch | {"seen": [1] * 6}, grad), TypeError, "holds integers"),
        (lambda batch, grad: (batch, grad * 0 + 3e38), ValueError, "float32"),
        (lambda batch, grad: (batch, grad * 1e18), ValueError, "its square overflows"),
        (lambda batch, grad: (model().prepare(batch), grad), ValueError, "other features or processors"),
    ],
)
def test_bad_input_changes_nothing(rng, spoil, error, message):
    trainer = Trainer(model(), Adam(0.1), processors=Adam(0.1))
    before = everything(trainer)
    with pytest.raises(error, match=message), np.errstate(all="ignore"):
        trainer.step(*spoil(request(rng), rng.normal(size=(6, trainer.engine.width))))
    assert everything(trainer) == before


class Dropping(PositionWeighted):
    pure = True

    def __call__(self, batch):
        return super().__call__(batch).keep(batch.ids > 0)


def one_feature(*processors, table=None, **options):
    return ek.Engine([ek.Feature("k", table or ek.Table("t", T.copy()), processors=processors)], **options)


@pytest.mark.parametrize(("kind", "message"), [(Faulty, "'weights'.* is nan"), (Dropping, "may change only weights")])
def test_a_faulty_learner_is_named_and_changes_no_row(kind, message):
    engine = one_feature(kind(np.ones(4)))
    with pytest.raises(ValueError, match=f"processor {kind.__name__} on feature 'k': .*{message}"):
        Trainer(engine, SGD(1), processors=SGD(1)).step({"k": [[0, 1]]}, T[:1])
    assert (engine.tables["t"].data == T).all()


def test_a_changed_batch_trains_tables_but_not_processors():
    engine = one_feature(PositionWeighted([2, 1]))
    changed = engine.prepare({"k": [[0, 1]]}).keep([True, False])
    with pytest.raises(ValueError, match="changed after it was prepared"):
        Trainer(engine, SGD(1), processors=SGD(1)).step(changed, T[:1])
    Trainer(engine, SGD(1)).step(changed, T[:1])
    assert engine.tables["t"].data[:2, 0].tolist() == [-1, 2]


SHARDED = ShardedBackend(plan([ek.Table("t", T).spec], [Worker("w", "1MB")]))
WHOLE = T.copy()
TWINS = [
    ek.Feature(name, ek.Table(name, values)) for name, values in zip("abc", [WHOLE, WHOLE[1:2], WHOLE[3:]], strict=True)
]


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: Trainer(one_feature().astype("int8"), SGD(1)), ValueError, "'t' is int8, and a quantized table"),
        (lambda: Trainer(one_feature(table=ek.Table("t", T)), SGD(1)), ValueError, "'t' is read-only"),
        (lambda: Trainer(one_feature(backend=SHARDED), SGD(1)), ValueError, "ShardedBackend cannot train"),
        (lambda: Trainer(ek.Engine(TWINS), {"c": SGD(1)}), ValueError, "'a' and 'c' share memory"),
        (lambda: Trainer(one_feature(), {"u": SGD(1)}), ValueError, "no table 'u'"),
        (lambda: Trainer(one_feature(), SGD), TypeError, "must be an instance"),
        (lambda: Trainer(one_feature(), SGD(1), processors=SGD(1)), ValueError, "no feature has a processor that"),
        (
            lambda: Trainer(one_feature(PositionWeighted([1]), Truncate(1)), SGD(1), processors=SGD(1)),
            ValueError,
            "Truncate on feature 'k': it follows PositionWeighted",
        ),
        (lambda: SGD(float("nan")), ValueError, "lr must be from 0"),
        (lambda: setattr(SGD(1), "lr", -1), ValueError, "lr must be from 0"),
        (lambda: setattr(SGD(1), "learning_rate", 1), AttributeError, "no setting"),
        (lambda: Adagrad(1, eps=0), ValueError, "eps must be"),
        (lambda: Adam(1, betas=(0.9, 1)), ValueError, "each of betas"),
    ],
)
def test_what_cannot_be_trained(build, error, message):
    with pytest.raises(error, match=message):
        build()


@pytest.mark.parametrize("optimizer", [SGD(1), Adagrad(1), RowwiseAdagrad(1), Adam(1)], ids=repr)
def test_memory_is_the_stated_state_and_scratch_that_is_reused(optimizer):
    table = ek.Table("t", np.zeros((200_000, 12), np.float16))
    engine, grad = one_feature(table=table), np.ones((500, 12), np.float32)
    batch, expected = (
        ek.Batch(["k"], np.arange(2000).reshape(500, 4), None),
        sizes.optimizer_bytes(table.spec, optimizer),
    )
    Trainer(one_feature(table=ek.Table("t", np.zeros((1, 12)))), optimizer)  # Python caches its first isinstance checks
    tracemalloc.start()
    try:
        trainer = Trainer(engine, optimizer)
        assert 0 <= tracemalloc.get_traced_memory()[0] - expected < 20_000
        trainer.step(batch, grad)
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.reset_peak()
        trainer.step(batch, grad)
        assert held - expected < 150_000 and tracemalloc.get_traced_memory()[1] - held < 10_000
    finally:
        tracemalloc.stop()


def test_a_pipeline_prepares_while_others_step_and_look_up(rng):
    records, ends = [request(rng, 50) for _ in range(30)], []
    for ahead in (False, True):
        engine, done = model(), threading.Event()
        trainer, steps = Trainer(engine, Adagrad(0.1)), Call(engine.prepare, record)

        def serve(engine=engine, done=done):
            while not done.is_set():
                engine.lookup(records[0])

        (server := threading.Thread(target=serve)).start()
        try:
            for _, prepared in Pipeline(records, steps) if ahead else zip(records, records, strict=True):
                trainer.step(prepared, engine.lookup(prepared))
        finally:
            done.set()
            server.join()
        ends.append(everything(trainer))
    assert ends[0] == ends[1]


class Scaled:
    """Its one parameter has no axes. It calls `during` in its backward pass, as a signal handler might be called."""

    pure = True

    def __init__(self, during):
        self.scale, self.during = np.array(1, np.float32), during

    def __call__(self, batch):
        return batch.replace(weights=np.full(len(batch.ids), self.scale))

    def parameters(self):
        return {"scale": self.scale}

    def backward(self, batch, grad):
        self.during()
        return None, {"scale": grad.sum()}

    def state(self):
        return ek.ProcessorState("position_weighted", {}, {"weights": self.scale[None]})


def test_saving_in_the_middle_of_a_step_gives_the_state_before_it(tmp_path):
    scaled = Scaled(lambda: trainer.save(tmp_path / "m"))
    trainer = Trainer(one_feature(scaled), SGD(1), processors=SGD(0.125))
    trainer.step({"k": [0]}, T[:1])
    assert scaled.scale == 0.5 and ek.load(tmp_path / "m").lookup({"k": [0]}).tolist() == [[1] * 4]
    scaled.during = lambda: trainer.step({"k": [0]}, T[:1])
    with pytest.raises(RuntimeError, match="inside another"):
        trainer.step({"k": [0]}, T[:1])
    scaled.scale[()] = np.inf
    with pytest.raises(ValueError, match="Scaled's 'scale' is not finite"):
        trainer.save(tmp_path / "m")

"""`Engine.select`, and picking samples from prepared batches."""

import pickle

import numpy as np
import pytest
from reference import T, as_lists

import embedkit as ek
from embedkit.processors import Hash, PositionWeighted, Remap, Truncate
from embedkit.training import SGD, Trainer

REQUEST = {"user": ["ann", "bob", "eve"], "seen": [[0, 1], [], [2, 9, 4]], "tags": [["x"], ["y", "x"], []]}


def model():
    table, positions = ek.Table.random("t", 5, 3, std=1), PositionWeighted([1, 0.5, 2])
    features = [
        ek.Feature("user", table, processors=[Remap(["ann", "bob"])]),
        ek.Feature("seen", table, pooling="mean", padding_id=9, processors=[positions, PositionWeighted([3, 2, 1])]),
        ek.Feature(
            "last", table, key="seen", pooling=None, length=2, padding_id=9, processors=[Truncate(2), positions]
        ),
        ek.Feature("tags", table, pooling="max", processors=[Hash(5)]),
    ]
    return ek.Engine(features)


def test_a_selection_is_a_view_in_its_own_order():
    engine = model()
    both = engine.select("tags", "user")
    Trainer(engine, SGD(1)).step(REQUEST, np.ones((3, engine.width)))
    whole = engine.lookup(REQUEST)
    expected = np.hstack([whole[:, engine.columns[name]] for name in ("tags", "user")])
    for view in (
        both,
        pickle.loads(pickle.dumps(both)),
        both.astype("float32"),
        engine.select("user", "seen", "tags").select("tags", "user"),
    ):
        assert view.lookup({key: REQUEST[key] for key in ("user", "tags")}).tobytes() == expected.tobytes()
    assert engine.stats()["user"] == both.stats()["user"] == {"ids": 9, "unknown": 3} and list(both.stats()) == [
        "tags",
        "user",
    ]


@pytest.mark.parametrize(
    ("names", "message"),
    [((), "at least one"), (("user", "user"), "twice"), (("usr",), "no feature 'usr'"), ((["user"],), "no feature")],
)
def test_bad_selections(names, message):
    with pytest.raises(ValueError, match=message):
        model().select(*names)


def test_a_selection_has_only_its_own_features():
    with pytest.raises(ValueError, match=r"no feature 'seen'; there are \['user'\]"):
        model().select("user").select("seen")


def picked(samples, request=REQUEST):
    return {key: [column[sample] for sample in samples] for key, column in request.items()}


PICKS = {
    "take": (lambda prepare: prepare(REQUEST).take([2, 0, 2]), [2, 0, 2]),
    "slice": (lambda prepare: prepare(REQUEST).take(slice(None, None, -2)), [2, 0]),
    "pickle": (lambda prepare: pickle.loads(pickle.dumps(prepare(REQUEST))).take([1, 2]), [1, 2]),
    "concat": (lambda prepare: ek.Batch.concat([prepare(picked([2])), prepare(REQUEST).take([0, 1])]), [2, 0, 1]),
}


@pytest.mark.parametrize("pick", PICKS)
@pytest.mark.parametrize("shared", [False, True])
def test_a_batch_that_was_prepared_long_ago_trains_as_a_fresh_one(pick, shared):
    (make, samples), early, fresh = PICKS[pick], model(), model()
    common = {"seen": [[3, 1]]} if shared else None

    def own(request):
        return {key: column for key, column in request.items() if not (shared and key == "seen")}

    prepared = make(lambda request: early.prepare(own(request), shared=common))
    trainers = [Trainer(engine, SGD(0.1), processors=SGD(0.1)) for engine in (early, fresh)]
    for _ in range(3):
        expected = fresh.lookup(own(picked(samples)), shared=common)
        np.testing.assert_allclose(early.lookup(prepared), expected, rtol=1e-4, atol=1e-5)
        trainers[0].step(prepared, expected / 9)
        trainers[1].step(own(picked(samples)), expected / 9, shared=common)
    weights = [engine.features[1].processors[0].parameters()["weights"] for engine in (early, fresh)]
    np.testing.assert_allclose(*weights, rtol=1e-4)
    assert abs(weights[0][0] - 1) > 0.01


def test_a_prepared_batch_owns_its_ids_and_weights():
    engine, ids, weights = ek.Engine([ek.Feature("k", ek.Table("t", T))]), np.array([0]), np.float32([2])
    prepared = engine.prepare(ek.Batch(["k"], ids, [0, 1], weights))
    ids[0], weights[0] = 3, 5
    assert engine.lookup(prepared)[0, 0] == 2 and isinstance(prepared, ek.Batch) and type(prepared["k"]) is ek.Batch


def test_plain_batches_stay_plain():
    batch = ek.Batch.from_lists(REQUEST)
    joined = ek.Batch.concat([batch.take([2]), batch])
    assert type(joined) is ek.Batch and as_lists(joined["seen"]) == [[2, 9, 4], *REQUEST["seen"]]


def test_concat_refuses_what_was_not_prepared_alike():
    engine = model()
    prepared, plain = engine.select("user").prepare(REQUEST), ek.Batch.from_lists({"user": [0]})
    for parts in ([prepared, plain], [plain, prepared]):
        with pytest.raises(ValueError, match="is not prepared, and others are"):
            ek.Batch.concat(parts)
    for other in (model().select("user"), engine.select("tags")):
        with pytest.raises(ValueError, match=r"batches\[1\] was prepared by an engine with other"):
            ek.Batch.concat([prepared, other.prepare(REQUEST)])
    with pytest.raises(TypeError, match=r"batches\[1\] is a dict"):
        ek.Batch.concat([prepared, REQUEST])

import pickle
from itertools import combinations

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from made_up import bits, clicks

import embedkit as ek
from embedkit.models import FactorizationMachine, evaluate, fm_fitting, load
from embedkit.training import SGD, RowwiseAdagrad

TRAIN, TEST = clicks(), clicks(1000, seed=1)


def quick(**settings):
    return FactorizationMachine(4, **{"optimizer": RowwiseAdagrad(0.2), "epochs": 4} | settings)


@pytest.fixture(scope="module")
def model():
    return FactorizationMachine(4).fit(TRAIN)


def plain(model, frame, names):
    *features, bias = (model.engine.select(its).lookup(frame).astype(np.float64) for its in [*names, "(bias)"])
    pairs = sum((a[:, :-1] * b[:, :-1]).sum(axis=1) for a, b in combinations(features, 2))
    return 1 / (1 + np.exp(-(bias[:, 0] + sum(its[:, -1] for its in features) + pairs)))


def test_it_learns_what_only_pairs_of_features_tell(model):
    assert evaluate(model, TEST)["auc"] > 0.87 and model.validation["log_loss"] < model.validation["baseline_log_loss"]
    assert None not in model.settings.values() and "fitted on 3 features" in repr(model)


def test_predictions_follow_the_equation_and_an_unseen_value_adds_nothing(model):
    np.testing.assert_allclose(model.predict(TEST), plain(model, TEST, ["city", "ad", "price"]), atol=1e-5)
    np.testing.assert_allclose(model.predict(TEST.assign(city="new")), plain(model, TEST, ["ad", "price"]), atol=1e-5)


def test_shared_columns_and_large_frames(model, monkeypatch):
    wanted = model.predict(TEST.assign(city="c2"))
    monkeypatch.setattr("embedkit.models.factorization_machine.PREDICTED_AT_ONCE", 300)
    for rows in (200, 1000):
        found = model.predict(TEST[["ad", "price"]][:rows], shared={"city": ["c2"]})
        np.testing.assert_array_equal(found, wanted[:rows])


def test_the_same_bits_from_any_frame_labels_and_thread_count():
    wanted = bits(quick(threads=1).fit(TRAIN))
    frames = [pa.Table.from_pandas(TRAIN), pl.from_pandas(TRAIN), TRAIN.to_dict("list")]
    frames += [TRAIN.assign(label=TRAIN["label"] > 0), TRAIN.assign(label=2 * TRAIN["label"] - 1)]
    assert all(bits(quick(threads=2).fit(frame)) == wanted for frame in frames)
    assert bits(quick(seed=1).fit(TRAIN)) != wanted


def test_lists_booleans_times_and_missing_values_need_no_preparation(rng):
    label = rng.random(1200) < 0.5
    columns = {
        "tags": [["x", f"t{int(its)}"] if row % 9 else None for row, its in enumerate(label)],
        "flag": label,
        "when": pd.to_datetime(np.where(label, 2e9, 1e9) + rng.integers(10**6, size=1200), unit="s"),
        "gappy": np.where(np.arange(1200) % 9, label + rng.random(1200) / 2, np.nan),
    }
    for name, column in columns.items():
        frame = pd.DataFrame({name: column, "empty": None, "label": label})
        assert evaluate(quick().fit(frame), frame)["auc"] > 0.95, name


def test_weights_scale_the_loss():
    frame = {"x": ["a"] * 400, "label": [0, 1] * 200, "w": [1, 3] * 200}
    assert quick().fit(frame, weight="w").predict({"x": ["a"]})[0] == pytest.approx(0.75, abs=0.05)


def test_the_unit_of_the_weights_does_not_matter():
    first, second = (quick().fit(TRAIN.assign(w=w), weight="w").partial_fit(TEST.assign(w=2 * w)) for w in (1, 2**-12))
    assert bits(first) == bits(second)


@pytest.mark.parametrize("weight", [30, 1e4])
def test_a_partial_fit_that_diverges_leaves_the_answers_as_they_were(weight):
    model, frame = quick(optimizer=SGD(0.01)).fit(TRAIN.assign(w=1), weight="w"), TEST.assign(ad=TEST["ad"] + 2, w=1)
    twin, before = pickle.loads(pickle.dumps(model)), model.predict(frame)
    with pytest.raises(ValueError, match="diverged"):
        model.partial_fit(frame.assign(w=weight))
    np.testing.assert_array_equal(model.predict(frame), before)
    np.testing.assert_array_equal(*(its.partial_fit(TEST.assign(w=1)).predict(frame) for its in (model, twin)))


def test_it_stops_early_on_a_validation_frame():
    opposite = TEST.assign(label=1 - TEST["label"])
    epochs = [FactorizationMachine(4).fit(TRAIN, validation=its).settings["epochs"] for its in (opposite, TEST)]
    assert epochs[0] < epochs[1] < fm_fitting.MOST_EPOCHS


def test_plugins_work_inside(example_plugins, tmp_path):
    from example_plugins import Momentum, SortedIds

    chains = {"ad": [SortedIds(range(8))], ("city", "ad"): [ek.processors.Cross(999)]}
    model = quick(optimizer=Momentum(0.3)).fit(TRAIN, processors=chains)
    model.save(tmp_path / "model")
    assert evaluate(model, TEST)["auc"] > 0.85
    assert bits(load(tmp_path / "model").partial_fit(TEST)) == bits(model.partial_fit(TEST))


def test_partial_fit_admits_new_values_and_deltas_carry_them(tmp_path):
    model, news = quick().fit(TRAIN), TEST.assign(city="new", label=1)
    model.save(tmp_path / "model")
    model.save(tmp_path / "small", format="float16")
    server, small, twin = (
        load(tmp_path / "model", mmap=True),
        load(tmp_path / "small"),
        pickle.loads(pickle.dumps(model)),
    )
    before = model.predict(news).mean()
    assert model.partial_fit(news).predict(news).mean() > before + 0.2 and bits(twin.partial_fit(news)) == bits(model)
    model.save_delta(tmp_path / "delta", server.version)
    assert server.apply(tmp_path / "delta") and small.apply(tmp_path / "delta")
    np.testing.assert_array_equal(server.predict(news), model.predict(news))
    np.testing.assert_allclose(small.predict(news), model.predict(news), atol=0.01)
    with pytest.raises(ValueError, match="only answers and takes deltas"):
        small.partial_fit(news)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"frame": TRAIN.assign(label=1)}, "'label' must have both classes, but has only clicks"),
        ({"frame": TRAIN.assign(label=np.where(TRAIN.index == 9, 2, TRAIN["label"]))}, "'label', row 9: 2 is no label"),
        ({"frame": TRAIN[:0]}, "no rows"),
        ({"frame": TRAIN[["label"]]}, "no feature"),
        ({"label": "clicked"}, "clicked"),
        ({"features": ["ad", "label"]}, "cannot also be a feature"),
        ({"frame": TRAIN.assign(w=-1.0), "weight": "w"}, "'w', row 0"),
        ({"validation": TEST.assign(label=0)}, "validation must have both classes"),
    ],
    ids=lambda its: its if isinstance(its, str) else "",
)
def test_bad_input_is_named_and_leaves_the_earlier_model(model, arguments, message):
    engine = model.engine
    with pytest.raises((ValueError, KeyError), match=message):
        model.fit(**{"frame": TRAIN} | arguments)
    assert model.engine is engine


@pytest.mark.parametrize("rate", [0.5, 1e3])
def test_a_fit_that_diverges_raises(rate):
    with pytest.raises(ValueError, match="diverged"):
        quick(optimizer=SGD(rate)).fit(TRAIN)


def test_a_bad_frame_changes_nothing_in_partial_fit(model):
    version = model.version
    for frame in (TEST.assign(city="new", ad="text"), TEST.assign(city="new", label=3)):
        with pytest.raises((TypeError, ValueError)):
            model.partial_fit(frame)
    assert model.version == version

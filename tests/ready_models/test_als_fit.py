from itertools import pairwise
from unittest.mock import Mock

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from made_up import TASTES, bits, catalogue, listens, taste_of, vectors
from scipy import sparse

import embedkit as ek
from embedkit.models import ALS, evaluate, least_squares, split

LOG = listens()
FIXED = {"regularization": 2.0, "confidence": 4.0, "epochs": 4}


def fit(log=LOG, dim=8, **arguments):
    return ALS(dim, **FIXED).fit(log, **arguments)


def exact_side(had, fixed, ridge=2.0, confidence=4.0):
    systems = ((fixed.T * (1 + confidence * row)) @ fixed + ridge * np.eye(fixed.shape[1]) for row in had)
    return np.array([np.linalg.solve(a, (1 + confidence) * row @ fixed) for a, row in zip(systems, had, strict=True)])


def dense(log):
    table = pd.crosstab(log["user"], log["item"])
    return table.to_numpy(float), table.index.tolist(), table.columns.tolist()


def loss(model, log):
    had, *ids = dense(log)
    users, items = (vectors(model, side, its) for side, its in zip(("user", "item"), ids, strict=True))
    return ((1 + 4 * had) * (had - users @ items.T) ** 2).sum() + 2 * ((users**2).sum() + (items**2).sum())


def test_a_long_fit_is_a_fixed_point_of_the_exact_solve():
    model, (had, *ids) = ALS(8, **FIXED | {"epochs": 150}).fit(LOG), dense(LOG)
    users, items = (vectors(model, side, its) for side, its in zip(("user", "item"), ids, strict=True))
    np.testing.assert_allclose(users, exact_side(had, items), atol=2e-3)
    np.testing.assert_allclose(items, exact_side(had.T, users), atol=5e-3)


@pytest.mark.parametrize(("log", "dim"), [(LOG, 8), (listens(5, 7, 3), 32), (listens(1, 9, 4), 4)])
def test_the_loss_does_not_rise_whatever_the_shape(log, dim):
    losses = [loss(ALS(dim, **FIXED | {"epochs": epochs}).fit(log), log) for epochs in (1, 2, 3, 10, 200)]
    assert np.isfinite(losses).all() and all(later <= earlier * 1.0001 for earlier, later in pairwise(losses))


def test_every_kind_of_frame_and_order_of_rows_gives_the_same_model():
    table = pa.Table.from_pandas(LOG)
    frames = [table, table.to_batches()[0], pl.from_pandas(LOG), LOG.to_dict("list"), LOG.sample(frac=1)]
    frames.append(LOG.astype({"item": "category", "user": "uint16"}))
    assert all(bits(fit(frame)) == bits(fit()) for frame in frames)


def test_repeats_are_summed_and_zeros_are_no_pairs():
    twice = pd.concat([LOG, LOG[:300]])
    summed = LOG.assign(w=np.where(np.arange(len(LOG)) < 300, 2, 1))
    with_zeros = pd.concat([summed, pd.DataFrame({"user": [1000, 5], "item": ["new", "i3"], "w": 0})])
    assert bits(fit(twice)) == bits(fit(summed, weight="w")) == bits(fit(with_zeros, weight="w")) != bits(fit())


def test_a_sparse_matrix_is_a_log_of_its_numbers():
    users, items = LOG["user"].to_numpy() - 990, LOG["item"].str[1:].astype(int).to_numpy()
    matrix = sparse.coo_array((np.append(np.ones(len(LOG)), 0), (np.append(users, 3), np.append(items, 3))))
    wide = matrix.tocsr()
    wide.indices, wide.indptr = wide.indices.astype(np.int64), wide.indptr.astype(np.int64)
    wanted = fit({"user": users, "item": items})
    assert all(bits(fit(its)) == bits(wanted) for its in (matrix, wide, sparse.csc_matrix(matrix)))
    assert fit(matrix).recommend([3, 10]).sources.tolist() == ["popular", "model"]


def test_raw_counts_with_a_long_tail_do_about_as_well_as_ones(rng):
    train, test = split(LOG.assign(plays=np.ceil(rng.pareto(0.6, len(LOG)) * 20)))
    counted, plain = (evaluate(ALS(8).fit(train, weight=weight), test)["ndcg"] for weight in ("plays", None))
    assert counted > 0.85 * plain


def test_it_chooses_settings_that_beat_popularity():
    train, test = split(listens(400, 240, 16))
    model = ALS(16).fit(train)
    figures = evaluate(model, test)
    assert None not in model.settings.values() and figures["ndcg"] > 2 * figures["popular_ndcg"]
    assert model.validation["ndcg"] > 2 * model.validation["popular_ndcg"]
    assert evaluate(ALS(**model.settings).fit(train), test)["ndcg"] > 0.9 * figures["ndcg"]
    assert repr(model).startswith("ALS(dim=16, regularization=") and repr(model).endswith("400 users and 240 items")


def test_one_seed_gives_the_same_bits_at_any_thread_count(python):
    code = """
        import sys, zlib
        sys.path.append({folder!r})
        import made_up, embedkit as ek
        log, items = made_up.listens(500, 300, 15), made_up.catalogue(range(300))
        model = ek.models.ALS(40, threads={threads}).fit(log, items=items)
        print(zlib.crc32(b"".join(made_up.bits(model).values())), model.settings)
    """
    folder = __file__.rsplit("/", 2)[0]
    first, second = (python(code.format(folder=folder, threads=n), OPENBLAS_NUM_THREADS=str(n)) for n in (1, 2))
    assert first == second and bits(fit()) != bits(ALS(8, **FIXED, seed=1).fit(LOG))


def test_it_needs_no_scipy_pandas_or_pyarrow(python):
    code = """
        import sys, embedkit as ek
        model = ek.models.ALS(4).fit({"user": [1, 1, 2], "item": ["a", "b", "a"]}, items={"item": ["a"], "x": [0.5]})
        ek.models.FactorizationMachine().fit({"x": ["a", "b"], "label": [0, 1]}).predict({"x": ["a"]})
        print(model.recommend([2]).tolist(), {"scipy", "pandas", "pyarrow", "torch"} & set(sys.modules))
    """
    assert python(code) == "[['b']] set()"


def test_items_and_users_without_interactions_have_their_features_vector():
    people = {"user": [*range(1000, 1120), 7], "club": [*(np.arange(120) % TASTES), 2], "age": np.linspace(9, 99, 121)}
    model = ALS(8).fit(LOG, items=catalogue(range(102)), users=people)
    new = [f"i{n}" for n in range(90, 102)]
    tags = model.engine.select("item.tags").lookup(catalogue(range(90, 102)))
    np.testing.assert_allclose(vectors(model, "item", new), tags * 2**0.5, atol=1e-6)
    found = model.recommend(range(1000, 1120), 1, allow=new).tolist()
    assert np.mean([taste_of(its[0]) == user % TASTES for user, its in enumerate(found)]) > 0.9
    assert {taste_of(its) for its in model.recommend([7], 5)[0]} == {2}


def test_features_that_are_noise_do_not_lower_the_validation_score(rng):
    log, noise = listens(400, 240, 16), {"item": [f"i{n}" for n in range(240)], "noise": rng.integers(60, size=240)}
    plain, noisy = (ALS(16, **FIXED | {"epochs": None}, pull=pull).fit(log, items=noise) for pull in ([], None))
    assert noisy.validation["ndcg"] >= 0.98 * plain.validation["ndcg"]


def test_an_item_missing_from_the_catalogue_or_without_features_is_finite():
    items = catalogue(range(10, 95))
    items["tags"][0], items["tags"][-1] = None, []
    model = fit(items=items)
    found = vectors(model, "item", ["i0", "i10", "i94"])
    assert np.isfinite(found).all() and found.any(axis=1).tolist() == [True, True, False]


def test_any_processor_on_any_column(example_plugins, tmp_path):
    from example_plugins import SortedIds

    items = catalogue(range(96)) | {"shelf": np.arange(96) % TASTES * 100, "title": [f"t{n % 9}" for n in range(96)]}
    chains = {"shelf": [SortedIds(np.arange(TASTES) * 100)], "title": [ek.processors.Hash(20)]}
    fit(items=items, processors=chains).save(tmp_path / "model")
    features = {its.name: its for its in ek.models.load(tmp_path / "model").engine.features}
    assert isinstance(features["item.shelf"].processors[0], SortedIds) and features["item.title"].table.rows == 20


@pytest.mark.parametrize("column", ["tags", "numbers"])
@pytest.mark.parametrize("has_remap", [False, True])
def test_a_processor_that_says_nothing_of_itself(column, has_remap):
    def halving(batch):
        return batch.replace(weights=0.5**batch.positions)

    people = {"user": range(1000, 1120), "tags": [[f"a{n % 6}", f"b{n % 5}"] for n in range(120)]}
    people["numbers"] = [[n % 6, 10**12 + n % 5] for n in range(120)]
    chain = [ek.processors.Remap.fit(people[column]), halving] if has_remap else [halving]
    model, (first, second) = fit(users=people, processors={column: chain}), people[column][7]
    model.forget([1000])
    both, *each = model.engine.select(f"user.{column}").lookup({column: [[first, second], [first], [second]]})
    np.testing.assert_allclose(both, (each[0] + each[1] / 2) / 2, atol=1e-6)
    assert np.any(each, axis=1).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"log": LOG.assign(w=np.where(LOG.index == 7, -1, 1)), "weight": "w"}, "'w', row 7: the weight is -1"),
        ({"log": LOG.assign(w=np.where(LOG.index == 7, np.nan, 1)), "weight": "w"}, "'w', row 7"),
        ({"log": LOG.assign(w=np.where(LOG.index == 7, np.inf, 1)), "weight": "w"}, "'w', row 7"),
        ({"log": LOG.assign(w=0), "weight": "w"}, "no interaction"),
        ({"log": LOG[:0]}, "no interaction"),
        ({"log": {"user": [1, None], "item": [1, 2]}}, "'user', row 1: it has a missing value"),
        ({"log": {"user": [1, 2], "item": [[1], [2, 3]]}}, "'item', row 1: it has a list"),
        ({"log": {"user": [1, 2], "item": [1]}}, "'item' has 1 rows"),
        ({"log": sparse.csr_array([[0, 1], [-2, 0]])}, r"log\[1, 0\]"),
        ({"user": "userId"}, "userId"),
        ({"log": pd.DataFrame([[1, 2]]), "user": 0, "item": 1}, "a column's name"),
        ({"user": "item"}, "both"),
        ({"items": catalogue([1, 2, 1])}, "'i1' in row 0 and again in row 2"),
        ({"items": {"item": ["I1"], "x": [1]}}, "items has no id of the log"),
        ({"items": {"item": [1], "x": [1]}}, "7 is not '7'"),
        ({"items": catalogue([1]), "processors": {"tag": []}}, "'tag'"),
    ],
    ids=lambda its: its if isinstance(its, str) else "",
)
def test_bad_input_is_named_and_leaves_the_earlier_model(arguments, message):
    model = fit()
    engine = model.engine
    with pytest.raises((ValueError, TypeError, KeyError), match=message):
        model.fit(**{"log": LOG} | arguments)
    assert model.engine is engine


def test_ctrl_c_leaves_the_earlier_model(monkeypatch):
    model = fit()
    before = bits(model)
    monkeypatch.setattr(least_squares.Factors, "epoch", Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        model.fit(listens(seed=1))
    assert bits(model) == before


def test_a_fit_that_cannot_fit_says_so_before_it_starts():
    with pytest.raises(MemoryError, match="this fit needs about"):
        ALS(10**6).fit(LOG)


def test_progress_is_shown_only_when_asked_for_or_on_a_terminal(capsys):
    fit()
    assert not capsys.readouterr().err
    fit(progress=True)
    assert "epochs" in capsys.readouterr().err


def test_an_unfitted_model_says_so():
    with pytest.raises(ValueError, match="has not been fitted"):
        ALS().recommend([1])

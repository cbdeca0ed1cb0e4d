import numpy as np
import pandas as pd
import pytest
from made_up import TASTES, bits, listens, vectors

from embedkit.models import ALS

LOG = listens()
ITEMS, HAD = sorted(set(LOG["item"])), LOG.groupby("user")["item"].apply(set)
POPULAR = LOG["item"].value_counts()


@pytest.fixture(scope="module")
def model():
    return ALS(8, regularization=2, confidence=4, epochs=12).fit(LOG)


def best(model, vector, k, among):
    scores = pd.Series(vectors(model, "item", ITEMS) @ vector, ITEMS)
    return scores[sorted(among)].nlargest(k)


def test_recommendations_are_the_best_unseen_items_of_each_user_in_any_order(model, rng):
    users = rng.permutation(HAD.index)[:20]
    found = model.recommend(users, 7)
    wanted = [best(model, vectors(model, "user", [user])[0], 7, set(ITEMS) - HAD[user]) for user in users]
    assert found.tolist() == [its.index.tolist() for its in wanted] and set(found.sources) == {"model"}
    np.testing.assert_allclose(found.scores, np.concatenate(wanted), atol=1e-5)
    assert model.recommend(int(users[3]), 7).tolist() == [found[3]]


def test_a_large_k_gives_exactly_what_the_filters_leave(model):
    allowed, excluded = set(ITEMS[:30]), ITEMS[5:9]
    for allow in (sorted(allowed), model.engine.filter("item", sorted(allowed))):
        found = model.recommend([1000, 5], 10**6, allow=allow, exclude=[excluded, excluded])
        assert [sorted(its) for its in found] == [sorted(allowed - {*excluded, *its}) for its in (HAD[1000], ())]
    assert sorted(model.recommend([1000], 999, exclude_seen=False)[0]) == ITEMS


def test_the_fallback_is_labelled_and_can_be_refused(model):
    found = model.recommend([1000, 5, None], 4)
    assert found.sources.tolist() == ["model", "popular", "popular"]
    assert POPULAR[found[1]].tolist() == POPULAR[:4].tolist()
    found = model.recommend([5, 1000], 4, fallback=False)
    assert found[0] == [] and found.sources.tolist() == ["none", "model"]
    assert model.recommend(history=[["unheard of"], []]).sources.tolist() == ["popular"] * 2


def test_integer_ids_that_are_a_permutation_of_the_rows_stay_raw(model, rng):
    number_of = dict(zip(ITEMS, rng.permutation(len(ITEMS)).tolist(), strict=True))
    numbered = ALS(**model.settings).fit({"user": 1119 - LOG["user"], "item": LOG["item"].map(number_of)})
    own, popular = numbered.recommend([119, 500], 60)
    assert not {number_of[its] for its in HAD[1000]} & set(own) and popular[0] == number_of[POPULAR.index[0]]
    assert {its for its, _ in numbered.explain(119, own[0], 99)} == {number_of[its] for its in HAD[1000]}
    assert 3 not in numbered.similar([3], 999)[0]


def test_a_history_is_solved_exactly_with_the_users_own_and_changes_nothing(model):
    before, items = (model.version, bits(model)), vectors(model, "item", ITEMS)
    visit = [its for its in ITEMS if its not in HAD[1001]][:3]
    found = model.recommend([None, 1001, 1002], 5, history=[[*visit, "unknown"], visit, []])
    for its, had in zip(found, [set(visit), HAD[1001] | set(visit)], strict=False):
        row = np.isin(ITEMS, list(had))
        exact = np.linalg.solve((items.T * (1 + 4 * row)) @ items + 2 * np.eye(8), 5 * row @ items)
        assert its == best(model, exact, 5, set(ITEMS) - had).index.tolist()
    assert found[2] == model.recommend([1002], 5)[0] and (model.version, bits(model)) == before
    assert model.recommend(history=[visit], k=5)[0] == found[0]


def test_similar_items_by_cosine(model):
    units = vectors(model, "item", ITEMS)
    units /= np.linalg.norm(units, axis=1, keepdims=True)
    wanted = pd.Series(units @ units[4], ITEMS).drop(ITEMS[4])
    found = model.similar([ITEMS[4], "unknown"], 5)
    assert found.tolist() == [wanted.nlargest(5).index.tolist(), []] and found.sources.tolist() == ["model", "none"]
    assert model.similar([ITEMS[4]], 5, allow=ITEMS[3:6])[0] == wanted[ITEMS[3:6:2]].nlargest(2).index.tolist()


def test_scores_pair_by_pair(model):
    found = model.score([1000, 1001, 5, 1000], ["i1", "i2", "i1", "unknown"])
    wanted = (vectors(model, "user", [1000, 1001]) * vectors(model, "item", ["i1", "i2"])).sum(axis=1)
    np.testing.assert_allclose(found, [*wanted, np.nan, np.nan], atol=1e-6)
    assert model.score(1000, ["i1", "i1"]).tolist() == [found[0]] * 2


def test_shares_add_up_to_the_score_and_are_those_of_the_exact_solve(model):
    item, items = model.recommend([1003], 1)[0][0], pd.DataFrame(vectors(model, "item", ITEMS), ITEMS)
    shares = dict(model.explain(1003, item, 99))
    assert shares.keys() == HAD[1003] and sum(shares.values()) == pytest.approx(model.score([1003], [item])[0], 1e-4)
    own = items.loc[list(shares)].to_numpy()
    system = items.T @ items + 4 * own.T @ own + 2 * np.eye(8)
    np.testing.assert_allclose(list(shares.values()), 5 * own @ np.linalg.solve(system, items.loc[item]), atol=5e-3)
    assert model.explain(1003, item, 2) == sorted(shares.items(), key=lambda its: -its[1])[:2]


def test_side_features_have_a_share_of_their_own():
    people = {"user": range(1000, 1120), "club": np.arange(120) % TASTES}
    model = ALS(8, regularization=20, confidence=4, epochs=8, pull="user").fit(LOG, users=people)
    item = model.recommend([1003], 1)[0][0]
    assert 0 < sum(share for _, share in model.explain(1003, item, 99)) < 0.95 * model.score([1003], [item])[0]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda model: model.recommend(["1000"]), TypeError, "text"),
        (lambda model: model.recommend(history=[[7]]), TypeError, "integer"),
        (lambda model: model.recommend([1000], allow=[7]), TypeError, "integer"),
        (lambda model: model.similar([7]), TypeError, "integer"),
        (lambda model: model.score(["1000"], ["i1"]), TypeError, "text"),
        (lambda model: model.forget(["1000"]), TypeError, "text"),
        (lambda model: model.partial_fit({"user": ["1000"], "item": ["i1"]}), TypeError, "text"),
        (lambda model: model.recommend(), TypeError, "needs users"),
        (lambda model: model.recommend([[1000, 1001]]), ValueError, r"users\[0\] is a list"),
        (lambda model: model.recommend([1000], history=["i1", "i2"]), ValueError, "1 users, but 2 histories"),
        (lambda model: model.recommend([1000], 0), ValueError, "k"),
        (lambda model: model.score([1000], []), ValueError, "1 users, but 0 items"),
        (lambda model: model.explain(5, "i1"), ValueError, "does not know the user 5"),
    ],
)
def test_bad_requests(model, call, error, message):
    with pytest.raises(error, match=message):
        call(model)

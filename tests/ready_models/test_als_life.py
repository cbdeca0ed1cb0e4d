"""An ALS model after its fit: updates, erasures, files and deltas."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
from made_up import TASTES, bits, catalogue, listens, taste_of, vectors

import embedkit as ek
from embedkit.models import ALS, load

LOG = listens()
ITEMS = sorted(set(LOG["item"]))
EVERYONE = [*range(1000, 1125), 5]


@pytest.fixture
def model():
    return ALS(8, regularization=2, confidence=4, epochs=8, pull=[]).fit(LOG, items=catalogue(range(92)))


def answers(model):
    found = [model.recommend(EVERYONE, 5), model.recommend(history=[["i1", "i7"]]), model.similar(["i2", "i200"])]
    return model.version, [(its.tolist(), its.scores.tobytes()) for its in found], model.explain(1001, "i3")


def had(model, user):
    return {item for item, _ in model.explain(user, "i0", 999)}


@pytest.mark.parametrize("new_users", [0, 1, 300])
def test_partial_fit_grows_and_other_rows_keep_their_bits(model, new_users):
    users = [1000, *range(5000, 5000 + new_users)]
    log = pd.DataFrame([(user, item) for user in users for item in ("i2", "i8", "i14", "new")], columns=LOG.columns)
    others = {"user": range(1001, 1120), "item": sorted(set(ITEMS) - set(log["item"]))}
    before, earlier = [vectors(model, *its).tobytes() for its in others.items()], had(model, 1000)
    model.partial_fit(log)
    assert [vectors(model, *its).tobytes() for its in others.items()] == before
    assert had(model, 1000) == earlier | set(log["item"]) and f"{120 + new_users} users and 93 items" in repr(model)

    items = vectors(model, "item", names := [*ITEMS, "new"])
    for user in users[:2]:
        row = np.isin(names, list(had(model, user))) * 1.0
        extras = 4 * np.log2(1 + row + np.isin(names, list(earlier & set(log["item"]))) * (user == 1000))
        exact = np.linalg.solve((items.T * (1 + extras)) @ items + 2 * np.eye(8), (row + extras) @ items)
        np.testing.assert_allclose(vectors(model, "user", [user])[0], exact, atol=1e-3)


def test_a_new_item_gets_its_features_vector(model):
    model.partial_fit(items=catalogue([200]))
    assert {taste_of(its) for its in model.similar(["i200"], 4)[0]} == {200 % TASTES}
    model.partial_fit(items={"item": ["i200"], "tags": [["taste 5", "never seen"]]})
    assert {taste_of(its) for its in model.similar(["i200"], 4)[0]} == {5}


def test_a_model_without_features_takes_a_catalogue():
    model = ALS(8, regularization=2, confidence=4, epochs=1).fit(LOG).partial_fit(items=catalogue([200]))
    assert model.score([1000], ["i200"]).tolist() == [0]


def test_nothing_new_or_bad_input_changes_nothing(model):
    before = answers(model)
    model.partial_fit(LOG[:0])
    with pytest.raises(ValueError, match="row 0 and again in row 1"):
        model.partial_fit({"user": [9], "item": ["i1"]}, items=catalogue([3, 3]))
    assert model.forget([77]) == 0 and answers(model) == before


def test_forget_erases_the_id_the_vector_and_the_history(tmp_path):
    people = {"user": ["secret name", "u1001"], "town": [1, 1], "mail": ["hidden@example.org", "other"]}
    log = LOG.assign(user=["secret name" if user == 1000 else f"u{user}" for user in LOG["user"]])
    model = ALS(8, regularization=2, confidence=4, epochs=3).fit(log, users=people)
    model.save(tmp_path / "old")
    vector = vectors(model, "user", ["secret name"]).astype(np.float32).tobytes()
    server, secrets = load(tmp_path / "old"), [b"secret name", b"hidden@", vector]
    assert all(its in (tmp_path / "old").read_bytes() for its in secrets)
    assert model.forget(["secret name", "nobody"]) == 1
    model.save_delta(tmp_path / "delta", server.version)
    server.apply(tmp_path / "delta")
    for its in (model, server):
        its.save(tmp_path / "new")
        assert not any(secret in (tmp_path / name).read_bytes() for secret in secrets for name in ("new", "delta"))
        assert its.recommend(["secret name"]).sources.tolist() == ["popular"]
        assert len(its.__fitted__().model.records["history"].whole().words) == 2 * (len(LOG) - 12)
    assert model.engine.select("user.town").lookup({"town": [1]}).any()
    model.partial_fit({"user": ["next"], "item": ["i1"]})
    assert model.explain("next", "i1", 99)[0][0] == "i1" and len(model.explain("next", "i1", 99)) == 1


@pytest.mark.parametrize("mmap", [False, True])
def test_a_server_that_follows_deltas_gives_the_same_answers(model, tmp_path, rng, mmap):
    model.save(tmp_path / "model")
    server = load(tmp_path / "model", mmap=mmap)
    server.engine.index("item")
    for step in range(12):
        if step % 4 == 3:
            model.forget(rng.integers(1002, 1125, 3))
        else:
            log = {"user": rng.integers(1000, 1125, 9), "item": [f"i{n}" for n in rng.integers(100, size=9)]}
            model.partial_fit(log, items=catalogue([200 + step]))
        model.save_delta(tmp_path / f"{step}.delta", server.version)
        assert server.apply(tmp_path / f"{step}.delta") and answers(server) == answers(model)
    for its in (model, server):
        its.partial_fit({"user": [1001, 77], "item": ["i5", "i6"]})
    assert bits(server) == bits(model)


def test_a_deltas_size_follows_the_new_data(tmp_path):
    sizes = []
    for users in (100, 1000):
        model = ALS(8, regularization=2, confidence=4, epochs=1).fit(listens(users))
        since = model.version
        model.partial_fit({"user": [7], "item": ["i1"]}).save_delta(path := tmp_path / f"{users}.delta", since)
        sizes.append(path.stat().st_size)
    assert sizes[1] < sizes[0] + 200


def test_files_copies_and_pickles_go_on_as_the_model_does(model, tmp_path):
    model.save(tmp_path / "model")
    twins = [load(tmp_path / "model"), copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    assert all(answers(its) == answers(model) and its.settings == model.settings for its in twins)
    for its in (model, *twins):
        its.partial_fit({"user": [1001, 77], "item": ["i5", "i600"]})
    assert all(bits(its) == bits(model) for its in twins)
    found = ek.load(tmp_path / "model").recommend({"user": [1000]}, 3, query="user", items="item")
    assert found.tolist() == twins[0].recommend([1000], 3, exclude_seen=False).tolist()


def test_a_quantized_model_only_answers_and_takes_deltas(model, tmp_path):
    model.save(tmp_path / "small", format="int8")
    server = load(tmp_path / "small")
    with pytest.raises(ValueError, match="only answers and takes deltas"):
        server.partial_fit(LOG)
    model.partial_fit({"user": [7, 7], "item": ["i1", "i7"]})
    model.save_delta(tmp_path / "delta", server.version, format="int8")
    server.apply(tmp_path / "delta")
    np.testing.assert_allclose(server.score([7] * 90, ITEMS), model.score([7] * 90, ITEMS), atol=0.02)
    assert not {"i1", "i7"} & set(server.recommend([7], 99)[0])


def test_a_plain_engine_is_no_ready_model(tmp_path):
    ek.save(ek.Engine([ek.Feature("a", ek.Table.random("a", 2, 2))]), tmp_path / "engine")
    with pytest.raises(ValueError, match="engine: it holds an engine, but no ready model"):
        load(tmp_path / "engine")

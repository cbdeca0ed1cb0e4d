"""`Engine.recommend`, `Engine.filter` and `Engine.index`."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest
import reference

import embedkit as ek
from embedkit.engine.engine import model_of
from embedkit.processors import Remap, Vocabulary
from embedkit.search.probe import probing
from embedkit.training import SGD, Trainer, ranking_metrics

FILMS = [f"film {i}" for i in range(300)]


@pytest.fixture
def engine(rng):
    """Small whole numbers, so that float64 gives the very same scores, with many ties."""
    films, titles = ek.Table("films", rng.integers(-4, 5, (300, 4)).astype(np.float32)), Remap(FILMS)
    users = ek.Table("users", rng.integers(1, 5, (5, 4)).astype(np.float32))
    features = [ek.Feature(name, films, processors=[titles]) for name in ("seen", "film")]
    return ek.Engine([ek.Feature("user", users, processors=[Remap(range(10, 15))]), *features])


def best(engine, user, k, allow=FILMS, exclude=()):
    scores = engine.tables["films"].data.astype(float) @ engine.tables["users"].data[user - 10]
    ranked = [FILMS[row] for row in np.argsort(-scores, kind="stable")]
    return [film for film in ranked if film in set(allow) and film not in set(exclude)][:k]


def recommend(engine, users, k=5, **options):
    return engine.recommend({"user": users}, k, query="user", items="film", **options)


def test_the_result_in_each_form(engine):
    found = recommend(engine, [11, 99, 10], 2)
    assert found.tolist() == list(found) == [best(engine, 11, 2), [], best(engine, 10, 2)] and found[-1] == found[2]
    assert (found.offsets.tolist(), found.sources.tolist()) == ([0, 2, 2, 4], ["model", "none", "model"])
    columns = {"query": [0, 0, 2, 2], "rank": [1, 2, 1, 2], "item": found.ids.tolist(), "score": found.scores.tolist()}
    assert found.to_arrow().to_pydict() == found.to_pandas().to_dict("list") == columns | {"source": ["model"] * 4}
    assert found.version == engine.version and pickle.loads(pickle.dumps(found)).tolist() == found.tolist()
    assert recommend(engine, []).to_arrow().schema == found.to_arrow().schema
    assert engine.stats()["user"] == {"ids": 3, "unknown": 1}
    assert ranking_metrics(found, [[found[0][1]], ["film 1"], []])["mrr"] == 0.25
    assert len(recommend(engine, [10], 10**12).ids) == 300


def test_features_are_summed_from_a_stream(engine):
    columns = {"user": [10, 99], "seen": [["film 3"], ["film 4", "film 5"]]}
    found = engine.recommend(pa.table(columns).to_reader(), query=["user", "seen"], items="film", metric="cosine")
    ids, scores = engine.top_k(
        "film", sum(np.hsplit(engine.select("user", "seen").lookup(columns), 2)), 10, metric="cosine"
    )
    assert (found.tolist(), found.scores.tolist()) == (ids.tolist(), scores.ravel().tolist())


@pytest.mark.parametrize("metric", ["dot", "cosine", "l2"])
def test_a_query_without_rows_gets_nothing(metric):
    table = ek.Table("t", [[0.0], [1.0]])
    engine = ek.Engine([ek.Feature("k", table, padding_id=-1)], bad_ids="skip")
    found = engine.recommend({"k": [[], [-1], [7], [0]]}, query="k", items="k", metric=metric)
    assert found.tolist() == [[], [], [], [0, 1] if metric == "l2" else []]


@pytest.mark.parametrize("indexed", [False, True])
@pytest.mark.parametrize("seed", range(5))
def test_every_form_of_filter(engine, indexed, seed):
    rng, users = np.random.default_rng(seed), [10, 11, 12]
    if indexed:
        engine.index("film")

    def ids():
        return [*rng.choice(FILMS, rng.choice([0, 3, 20, 400])).tolist(), "unknown"]

    def either(bag):
        return engine.filter("film", bag) if rng.random() < 0.5 else bag

    for _ in range(20):
        allowed, excluded = [ids() for _ in users], [ids() for _ in users]
        allow, exclude = list(map(either, allowed)), list(map(either, excluded))
        if rng.random() < 0.5:
            allow, allowed = (allow[0], allowed[:1] * 3) if rng.random() < 0.7 else (None, [FILMS] * 3)
        if rng.random() < 0.3:
            exclude, excluded = engine.filter("film", excluded[0]), excluded[:1] * 3
        expected = [best(engine, *its) for its in zip(users, [5] * 3, allowed, excluded, strict=True)]
        with probing("codes"):
            assert recommend(engine, users, allow=allow, exclude=exclude).tolist() == expected
        found = engine.top_k("film", engine.tables["users"].data[:3], 5, allow=allow, exclude=exclude)[0]
        assert [row.compressed().tolist() for row in found] == expected


def test_bad_arguments(engine):
    own, wide = engine.filter("film", FILMS[:2]), ek.Engine([*engine.features, ek.Feature("w", ek.Table("w", [[1.0]]))])
    for options, error, message in [
        ({"allow": engine.filter("seen", FILMS)}, ValueError, "this Filter is for the feature 'seen'"),
        ({"exclude": [own, engine.astype("float16").filter("film", FILMS)]}, ValueError, "is for another model"),
        ({"allow": [own]}, ValueError, "allow has 1 filters, but there are 2 queries"),
        ({"allow": [["film 1"]] * 3}, ValueError, "allow has 3 bags, but there are 2 queries"),
        ({"exclude": [[1], [2]]}, TypeError, "'exclude' holds integers"),
        ({"metric": "cos"}, ValueError, "metric"),
        ({"k": 0}, ValueError, "k "),
    ]:
        with pytest.raises(error, match=message):
            recommend(engine, [10, 11], **options)
    with pytest.raises(TypeError, match="'ids' holds integers"):
        engine.filter("film", [1])
    with pytest.raises(ValueError, match="query 'w' has width 1, but items 'film' has width 4"):
        wide.recommend({"w": [0]}, query="w", items="film")
    assert recommend(engine.select("user", "film"), [10], allow=own).tolist() == [best(engine, 10, 5, FILMS[:2])]


def live_model(rng, rows, dim=16):
    feature = ek.Feature("k", ek.Table("t", np.zeros((1, dim), np.float32)), processors=[Vocabulary()])
    trainer = Trainer(ek.Engine([feature]), SGD(1), track_changes=True)
    trainer.assign("k", np.arange(rows), rng.standard_normal((rows, dim)) * rng.lognormal(size=(rows, 1)))
    return trainer


def assert_as_a_scan(engine, queries, **options):
    """Returns how many rows the index scored in full."""
    with probing("scan"):
        expected = engine.top_k("k", queries, 10, **options)
    with probing() as probe:
        found = engine.top_k("k", queries, 10, **options)
    assert (found[0].tolist(), found[1].tobytes()) == (expected[0].tolist(), expected[1].tobytes())
    return probe.scored


@pytest.mark.parametrize("format", reference.FORMATS)
def test_an_index_follows_deltas_and_goes_on_pruning(rng, tmp_path, format):
    trainer = live_model(rng, 6000)
    ek.save(trainer.engine.astype(format), tmp_path / "base")
    served = ek.load(tmp_path / "base", mmap=True)
    served.index("k")
    in_stock = served.filter("k", np.arange(0, 20_000, 2))
    for count in (1, 50, 3000, 9000, 5):  # the largest change is coded over several searches
        ids, query = rng.choice(20_000, count, replace=False), rng.standard_normal(16)
        vectors = rng.standard_normal((count, 16))
        vectors[0] = query * 1e3  # far longer than the rows around its place
        trainer.assign("k", ids, vectors)
        trainer.forget("k", ids[1:3])
        trainer.save_delta(tmp_path / "delta", served.version)
        served.apply(tmp_path / "delta")
        for metric in ("l2", "cosine", "dot"):
            assert_as_a_scan(served, query, metric=metric, allow=in_stock)
        assert served.top_k("k", query, 1)[0].tolist() == [ids[0]]
        assert assert_as_a_scan(served, query) < served.tables["t"].rows / 3


def test_nothing_changes_an_indexed_table_behind_its_back(engine):
    engine.index("film")
    with pytest.raises(ValueError, match="read-only"):
        engine.tables["films"].data[0] = 1
    other = ek.Engine([ek.Feature("row", engine.tables["films"])])
    with pytest.raises(ValueError, match=r"read-only|another engine tracks or indexes"):
        Trainer(other, SGD(1)).step({"row": [0]}, np.ones((1, 4)))
    Trainer(engine.select("film"), SGD(1)).step({"film": ["film 7"]}, np.full((1, 4), -99.0))
    with probing("codes"):
        assert recommend(engine, [10], 1).tolist() == [["film 7"]]


def test_searches_see_one_version_while_deltas_arrive(rng, tmp_path):
    trainer = live_model(rng, 3000)
    ek.save(trainer.engine, tmp_path / "base")

    def answer(engine, allow):
        found = engine.recommend({"k": [0, 1]}, query="k", items="k", allow=allow, exclude=[[0], [1]])
        return found.version, (found.tolist(), found.scores.tobytes())

    odd = np.arange(1, 9000, 2)
    expected = dict([answer(trainer.engine, odd)])
    for number in range(40):
        since, ids = trainer.engine.version, np.union1d([0, 1], rng.integers(0, 9000, 100))
        trainer.forget("k", rng.integers(2, 9000, 50))
        trainer.assign("k", ids, rng.standard_normal((len(ids), 16)) * 9)
        trainer.save_delta(tmp_path / f"{number}", since)
        expected |= [answer(trainer.engine, odd)]
    served, seen, done = ek.load(tmp_path / "base"), [], threading.Event()
    served.index("k")
    allow = served.filter("k", odd)

    def search():
        while not done.is_set():
            seen.append(answer(served, allow))

    with ThreadPoolExecutor(3) as pool:
        searches = [pool.submit(search) for _ in range(3)]
        try:
            for number in range(40):
                served.apply(tmp_path / f"{number}")
                seen.append(answer(served, allow))
        finally:
            done.set()
        for its in searches:
            its.result()
    assert all(result == expected[version] for version, result in seen)


def test_a_lookup_does_not_wait_for_a_search_that_a_commit_waits_for():
    """The search is a read that was interrupted once, and is held up in its second try."""
    table = ek.Table("t", np.ones((2, 1), np.float32))
    tries, lookups, pinned, go_on = [], [], threading.Event(), threading.Event()

    def interrupting(batch):
        if threading.current_thread() is threading.main_thread() and not lookups:
            lookups.append(1)
            pool.submit(trainer.assign, "plain", [0], [[2.0]]).result()  # so this lookup must start over
            futures.append(pool.submit(gate.read, search))
            assert pinned.wait(30)
            futures.append(pool.submit(trainer.assign, "plain", [0], [[4.0]]))
        return batch

    def search():
        tries.append(1)
        if len(tries) == 1:
            return pool.submit(trainer.assign, "plain", [0], [[3.0]]).result()
        pinned.set()
        assert go_on.wait(30)
        return table.data[0, 0]

    engine = ek.Engine([ek.Feature("k", table, processors=[interrupting]), ek.Feature("plain", table)])
    trainer, gate, futures = Trainer(engine, None), model_of(engine).gate, []
    with ThreadPoolExecutor(4) as pool:
        assert engine.select("k").lookup({"k": [0]}).item() == 3 and not futures[1].done()
        go_on.set()
        assert futures[0].result() == 3 and futures[1].result() is None
    assert table.data[0, 0] == 4

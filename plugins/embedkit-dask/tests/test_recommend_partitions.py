"""`recommend_partitions`: the best items for each row of a Dask frame."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from embedkit_dask import recommend_partitions

import embedkit as ek


def save_shop(path, names):
    """Vectors of small whole numbers, so that every score is exact. Item i is `names[i]`."""
    rng = np.random.default_rng(0)
    users, items = rng.integers(-9, 10, (4, 4)).astype(float), rng.integers(-9, 10, (len(names), 4)).astype(float)
    table, remap = ek.Table("items", items), ek.processors.Remap(names)
    features = [
        ek.Feature("user", ek.Table("users", users)),
        *(ek.Feature(name, table, processors=[remap]) for name in ("seen", "item")),
        ek.Feature("hashed", table, processors=[ek.processors.Hash(len(names))]),
        ek.Feature("sequence", table, pooling=None, length=1),
        ek.Feature("narrow", ek.Table("narrow", [[1.0]])),
    ]
    ek.save(ek.Engine(features), path)
    return users, items


@pytest.mark.parametrize(
    ("names", "kind"),
    [
        ([-5, 0, 7, 2**40], pa.int64()),
        ([2**64 - 1, 2**63, 1, 2], pa.uint64()),
        (["007", "é", "", "d"], pa.string()),
        ([b"\xff", b"\0", b"c", b"d"], pa.binary()),
    ],
)
def test_recommendations_by_partition(client, tmp_path, names, kind):
    users, items = save_shop(tmp_path / "shop", names)
    seen = [[0, 1, 2, 3], [1], [], [3, 0]]
    bags = pd.arrays.ArrowExtensionArray(pa.array([[names[i] for i in bag] for bag in seen], pa.list_(kind)))
    frame = dd.from_pandas(pd.DataFrame({"user": range(4), "seen": bags}, index=[3, 5, 7, 9]), npartitions=4)
    frame = frame[frame["user"] != 2]  # which leaves an empty partition
    options = {"query": ["user", "seen"], "items": "item", "k": 3, "exclude": "seen", "keep": "user"}
    lazy = recommend_partitions(frame, tmp_path / "shop", **options)
    result = lazy.compute(scheduler=client)
    assert list(result) == ["user", "items", "scores"] and result.index.tolist() == [3, 5, 9]
    assert result["items"].dtype == lazy["items"].dtype == pd.ArrowDtype(pa.list_(kind))
    for user, found, scores in result.itertuples(index=False):
        expected = items @ (users[user] + items[seen[user]].sum(axis=0))
        best = [i for i in np.argsort(-expected, kind="stable") if i not in seen[user]][:3]
        assert list(found) == [names[i] for i in best] and list(scores) == expected[best].tolist()
    lazy.to_parquet(tmp_path / "out", compute_kwargs={"scheduler": client})
    assert list(map(list, pd.read_parquet(tmp_path / "out")["items"])) == list(map(list, result["items"]))


def test_a_large_k_is_searched_in_pieces(client, tmp_path):
    users, items = save_shop(tmp_path / "shop", range(3000))
    frame = dd.from_dict({"user": np.arange(200) % 4}, npartitions=1)
    result = recommend_partitions(frame, tmp_path / "shop", query="user", items="item", k=10**12, metric="l2")
    distances = np.square(users[:, None] - items).sum(axis=2)
    expected = np.tile(np.argsort(distances, kind="stable"), (50, 1))
    assert np.array_equal(np.stack(result.compute(scheduler=client)["items"]), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"query": "narrow"}, "query 'narrow' has width 1"),
        ({"query": "sequence"}, "is a sequence"),
        ({"query": "usr"}, "no feature 'usr'"),
        ({"items": "hashed"}, "cannot be recovered"),
        ({"metric": "l1"}, "metric"),
        ({"k": 0}, "k must be"),
        ({"exclude": "bought"}, "bought"),
    ],
)
def test_a_bad_search_is_refused_by_the_call(tmp_path, options, message):
    save_shop(tmp_path / "shop", [1, 2])
    frame = dd.from_dict({"user": [0], "narrow": [0], "sequence": [0]}, npartitions=1)
    with pytest.raises(ValueError, match=message):
        recommend_partitions(frame, tmp_path / "shop", **{"query": "user", "items": "item"} | options)


@pytest.mark.parametrize("names", [["a", "b"], [1, 2]])
def test_exclusions_that_dask_turned_into_strings_are_refused(client, tmp_path, names):
    save_shop(tmp_path / "shop", names)
    frame = dd.from_pandas(pd.DataFrame({"user": [0], "bought": [names]}), npartitions=1)
    with pytest.raises(TypeError, match="list that Dask has turned into a string"):
        lazy = recommend_partitions(frame, tmp_path / "shop", query="user", items="item", exclude="bought")
        lazy.compute(scheduler=client)


@pytest.mark.parametrize("metric", ["dot", "cosine", "l2"])
def test_a_query_of_unknown_ids_gets_no_items(tmp_path, metric):
    save_shop(tmp_path / "shop", ["a", "b"])
    frame = dd.from_dict({"seen": ["new", "a", None]}, npartitions=1)
    result = recommend_partitions(frame, tmp_path / "shop", query="seen", items="item", metric=metric)
    assert result.compute(scheduler="sync").map(len).to_numpy().tolist() == [[0, 0], [2, 2], [0, 0]]

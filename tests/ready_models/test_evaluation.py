import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from made_up import listens
from scipy import sparse

from embedkit.models import ALS, evaluate, split
from embedkit.training import ranking_metrics

LOG = pd.concat([listens(), listens()[:200]], ignore_index=True).assign(row=lambda log: np.arange(len(log)))


def pairs(frame):
    return set(zip(frame["user"], frame["item"], strict=True))


@pytest.mark.parametrize("make", [pd.DataFrame, pl.from_pandas, pa.Table.from_pandas, lambda log: log.to_dict("list")])
def test_split_gives_frames_of_the_same_kind_that_add_up_to_the_log(make):
    parts = split(frame := make(LOG), fraction=0.25)
    train, test = (LOG.iloc[np.array(its["row"])] for its in parts)
    assert {type(its) for its in parts} == {type(frame)} and sorted([*train.index, *test.index]) == list(LOG.index)
    assert not pairs(train) & pairs(test) and len(pairs(test)) == len(pairs(LOG)) // 4
    assert pairs(test) == pairs(split(LOG[::-1], fraction=0.25)[1]) != pairs(split(LOG, fraction=0.25, seed=1)[1])


def test_split_of_a_sparse_matrix():
    train, test = split(matrix := sparse.csr_array(np.arange(20).reshape(4, 5)))
    assert train.format == "csr" and test.nnz == 4 and ((train + test) != matrix).nnz == 0


def test_split_by_time_tests_on_the_latest_pairs():
    log = listens().assign(at=pd.date_range("2020", periods=1440, freq="h")).sample(frac=1, random_state=0)
    train, test = split(log, time="at", fraction=0.1)
    assert len(test) == 144 and train["at"].max() < test["at"].min()
    with pytest.raises(ValueError, match="'at', row 0: the time is missing"):
        split(log.assign(at=np.nan), time="at")


def test_evaluate_counts_unknown_users_and_leaves_out_seen_pairs():
    train, test = split(listens())
    model = ALS(8, regularization=2, confidence=4, epochs=4).fit(train)
    test = pd.concat([test, pd.DataFrame({"user": [1, 1, 2], "item": ["i3", "unknown", "i7"]})])
    relevant = test.groupby("user")["item"].apply(list)
    found = model.recommend(relevant.index, 5)
    had = train.groupby("user")["item"].apply(list).reindex(relevant.index)
    popular = model.recommend([None] * len(relevant), 5, exclude=had)
    counts = {"users": len(relevant), "unknown_users": 2, "seen_pairs": 30, "coverage": len(set(found.ids)) / 90}
    wanted = ranking_metrics(found, relevant) | counts | {"popular_ndcg": ranking_metrics(popular, relevant)["ndcg"]}
    assert evaluate(model, pd.concat([test, train[:30]]), k=5) == pytest.approx(wanted)
    with pytest.raises(ValueError, match="no pair that was not in training"):
        evaluate(model, train)

"""Ranking metrics against scikit-learn's, with SciPy's sparse matrices as the relevant items."""

import numpy as np
import pytest
from scipy import sparse
from sklearn import metrics

import embedkit as ek
from embedkit.training.metrics import ranking_metrics


@pytest.mark.parametrize("container", [sparse.csr_matrix, sparse.csc_array, sparse.coo_array])
def test_ndcg_and_recall(container):
    rng = np.random.default_rng(0)
    queries, items = rng.standard_normal((2, 60, 8), np.float32)
    truth = rng.random((60, 60)) < rng.random((60, 1)) / 3
    found = ek.top_k(items, queries, 10)
    result, judged = ranking_metrics(found, container(truth)), truth.any(axis=1)
    chosen = np.zeros_like(truth)
    np.put_along_axis(chosen, found[0], True, axis=1)
    assert not judged.all()
    assert result["ndcg"] == pytest.approx(metrics.ndcg_score(truth[judged], (queries @ items.T)[judged], k=10))
    assert result["recall"] == pytest.approx(metrics.recall_score(truth[judged], chosen[judged], average="samples"))


def test_hit_rate_and_mrr_with_one_relevant_item():
    rng = np.random.default_rng(1)
    queries, items = rng.standard_normal((2, 40, 8), np.float32)
    labels, scores = rng.integers(0, 40, 40), queries @ items.T
    hit_rate = metrics.top_k_accuracy_score(labels, scores, k=5, labels=np.arange(40))
    assert ranking_metrics(ek.top_k(items, queries, 5), labels)["hit_rate"] == pytest.approx(hit_rate)
    mrr = metrics.label_ranking_average_precision_score(np.eye(40)[labels], scores)
    assert ranking_metrics(ek.top_k(items, queries, 40), labels)["mrr"] == pytest.approx(mrr)


def test_a_stored_zero_is_not_relevant():
    assert ranking_metrics([[0, 1]], sparse.csr_matrix(([0, 5], [0, 1], [0, 2])))["mrr"] == 0.5

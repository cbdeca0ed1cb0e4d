import math

import numpy as np
import pytest

from embedkit.training import click_metrics, logistic_loss


def test_the_logistic_loss_and_its_gradient(rng):
    logits, labels, weights = rng.normal(size=30) * 4, rng.integers(2, size=30), rng.random(30)

    def plain(logits):
        chances = 1 / (1 + np.exp(-logits))
        return -(weights * np.log(np.where(labels, chances, 1 - chances))).sum()

    for same_labels in (labels, labels > 0, 2 * labels - 1, labels.astype(float).tolist()):
        loss, grad = logistic_loss(logits, same_labels, weights=weights)
        assert loss == pytest.approx(plain(logits), rel=1e-5) and grad.dtype == np.float32
        slopes = [(plain(logits + nudge) - plain(logits - nudge)) / 2e-5 for nudge in 1e-5 * np.eye(30)]
        np.testing.assert_allclose(grad, slopes, atol=1e-5)


def test_extreme_logits_stay_finite():
    loss, grad = logistic_loss([1e4, -1e4, 1e4], [0, 1, 1])
    assert loss == 2e4 and grad.tolist() == [1, -1, 0]


def test_click_metrics_count_every_pair_and_halve_ties(rng):
    chances, labels = rng.integers(1, 10, 80) / 10, rng.random(80) < 0.3
    wins = [(a > b) + (a == b) / 2 for a in chances[labels] for b in chances[~labels]]
    losses = [-math.log(p if label else 1 - p) for p, label in zip(chances, labels, strict=True)]
    assert click_metrics(chances, labels) == pytest.approx({"auc": np.mean(wins), "log_loss": np.mean(losses)})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: logistic_loss([0, 0], [1, 2]), "row 1: 2 is no label"),
        (lambda: logistic_loss([0, 0, 0], [1, 0, -1]), "row 2: -1 is no label"),
        (lambda: logistic_loss([0, 0], [1, None]), "row 1: None is no label"),
        (lambda: logistic_loss([0, np.nan], [1, 0]), "logits"),
        (lambda: logistic_loss([0], [1, 0]), "shape"),
        (lambda: logistic_loss([0, 0], [1, 0], weights=[1, -1]), "row 1"),
        (lambda: click_metrics([0.5, 1.5], [1, 0]), r"probabilities\[1\]"),
        (lambda: click_metrics([0.5, 0.5], [1, 1]), "both classes"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()

"""How well probabilities foretell clicks."""

import numpy as np
from numpy.typing import ArrayLike

from .._checks import coerce
from .losses import binary_labels

_LEAST_PROBABILITY = 1e-15  # so that one sure and wrong answer does not make the loss infinite


def click_metrics(probabilities: ArrayLike, labels: ArrayLike) -> dict[str, float]:
    """The area under the ROC curve, and the mean logistic loss.

    Args:
        probabilities: From 0 to 1, one for each sample.
        labels: 0 and 1, -1 and 1, or booleans.

    Returns:
        `auc`: the chance that a click has a higher probability than a miss, where a tie counts as half. `log_loss`: in
        nats, with no probability taken as closer than 1e-15 to 0 or 1.

    Raises:
        ValueError: The shapes differ, a probability is outside 0 to 1, or the labels are all alike.

    Example:
        >>> ek.training.click_metrics([0.9, 0.4, 0.5], [1, 1, 0])["auc"]
        0.5
    """
    values, is_positive = coerce.array(probabilities, "probabilities").astype(np.float64), binary_labels(labels)
    if values.shape != is_positive.shape:
        raise ValueError(f"probabilities have the shape {values.shape}, but labels have {is_positive.shape}")
    if (row := coerce.first_true(~((values >= 0) & (values <= 1)))) is not None:
        raise ValueError(f"probabilities[{row}] is {values[row]}, which is not from 0 to 1")
    clicks, misses = np.sort(values[is_positive]), np.sort(values[~is_positive])
    if not len(clicks) or not len(misses):
        raise ValueError("the labels must have both classes, or there is nothing to tell apart")
    beaten = (np.searchsorted(misses, clicks, "left") + np.searchsorted(misses, clicks, "right")).sum() / 2
    of_truth = np.maximum(np.concatenate([clicks, 1 - misses]), _LEAST_PROBABILITY)
    return {"auc": float(beaten / len(clicks) / len(misses)), "log_loss": float(-np.log(of_truth).mean())}

"""Training tables, and the processors that can learn, on CPUs."""

from .clicks import click_metrics
from .losses import logistic_loss, softmax_loss
from .metrics import ranking_metrics
from .optimizers import SGD, Adagrad, Adam, RowwiseAdagrad, make_optimizer
from .trainer import Trainer

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "RowwiseAdagrad",
    "Trainer",
    "click_metrics",
    "logistic_loss",
    "make_optimizer",
    "ranking_metrics",
    "softmax_loss",
]

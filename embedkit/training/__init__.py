"""Training tables, and the processors that can learn, on CPUs."""

from .losses import softmax_loss
from .metrics import ranking_metrics
from .optimizers import SGD, Adagrad, Adam, RowwiseAdagrad, make_optimizer
from .trainer import Trainer

__all__ = ["SGD", "Adagrad", "Adam", "RowwiseAdagrad", "Trainer", "make_optimizer", "ranking_metrics", "softmax_loss"]

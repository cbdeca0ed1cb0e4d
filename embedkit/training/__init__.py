"""Training tables, and the processors that can learn, on CPUs."""

from .optimizers import SGD, Adagrad, Adam, RowwiseAdagrad
from .trainer import Trainer

__all__ = ["SGD", "Adagrad", "Adam", "RowwiseAdagrad", "Trainer"]

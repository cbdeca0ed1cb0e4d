"""Ready models: a data frame in, and recommendations or probabilities out."""

from .als import ALS
from .evaluation import evaluate
from .factorization_machine import FactorizationMachine
from .loading import load
from .splitting import split

__all__ = ["ALS", "FactorizationMachine", "evaluate", "load", "split"]

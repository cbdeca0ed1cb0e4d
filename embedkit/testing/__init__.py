"""Conformance checks for a plugin's own tests. Each raises AssertionError with what is wrong."""

from .backends import check_backend
from .optimizers import check_optimizer
from .processors import check_processor
from .strategies import check_strategy

__all__ = ["check_backend", "check_optimizer", "check_processor", "check_strategy"]

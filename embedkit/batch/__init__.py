"""Batches, and the ways to build them."""

from .batch import Batch

__all__ = ["Batch"]

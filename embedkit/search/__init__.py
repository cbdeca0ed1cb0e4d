"""Exact search: the best rows of a table for each query."""

from .scan import score, top_k

__all__ = ["score", "top_k"]

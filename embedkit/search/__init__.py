"""Exact search: the best rows of a table for each query."""

from .index import Index
from .scan import score, top_k

__all__ = ["Index", "score", "top_k"]

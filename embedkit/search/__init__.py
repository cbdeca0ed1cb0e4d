"""Exact search: the best rows of a table for each query."""

from .index import Index
from .recommendations import Recommendations
from .scan import score, top_k

__all__ = ["Index", "Recommendations", "score", "top_k"]

"""The engine, and the path that a request takes through it."""

from .engine import Engine

__all__ = ["Engine"]

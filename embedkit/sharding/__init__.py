"""Splitting tables over workers, for models that outgrow one memory."""

from ..plugins.protocols import Block, Strategy, Worker
from . import sizes
from .backend import ShardedBackend
from .placement import Plan, Shard
from .planner import plan

__all__ = ["Block", "Plan", "Shard", "ShardedBackend", "Strategy", "Worker", "plan", "sizes"]

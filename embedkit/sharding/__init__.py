"""Splitting tables over workers, for models that outgrow one memory."""

from ..protocols import Block, Worker

__all__ = ["Block", "Worker"]

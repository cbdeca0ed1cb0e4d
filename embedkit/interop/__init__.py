"""Bringing in models that were trained with PyTorch or TorchRec."""

from .checkpoint import from_checkpoint
from .modules import from_torch

__all__ = ["from_checkpoint", "from_torch"]

"""Bringing in models that were trained with PyTorch or TorchRec, and training beside PyTorch."""

from .checkpoint import from_checkpoint
from .exporting import to_torch
from .modules import from_torch

__all__ = ["from_checkpoint", "from_torch", "to_torch"]

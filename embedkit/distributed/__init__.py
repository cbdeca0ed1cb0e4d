"""Training and looking up tables that are spread over the ranks of torch.distributed or MPI."""

from .backend import DistributedBackend

__all__ = ["DistributedBackend"]

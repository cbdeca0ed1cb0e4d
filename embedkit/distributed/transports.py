"""The one collective call that all else is built on, over torch.distributed or mpi4py."""

import sys
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, Protocol

from .._checks.brevity import shown
from .._checks.coerce import Array


class Transport(Protocol):
    rank: int
    size: int

    def all_to_all(self, sent: Array, sent_counts: Sequence[int], received: Array, counts: Sequence[int]) -> None:
        """Both arrays hold int64 words, with a part for each rank in order. The counts are the parts' lengths."""


class TorchTransport:
    def __init__(self, group: Any) -> None:
        self._torch, self._group = sys.modules["torch"], group
        distributed = self._torch.distributed
        if "cpu:" not in (backends := distributed.get_backend_config(group)):  # such as "cpu:gloo,cuda:nccl"
            raise ValueError(
                f"the group's backend is {backends}, which cannot send CPU memory; "
                'pass torch.distributed.new_group(backend="gloo"), or initialize with "cpu:gloo,cuda:nccl"'
            )
        self.rank, self.size = distributed.get_rank(group), distributed.get_world_size(group)

    def all_to_all(self, sent: Array, sent_counts: Sequence[int], received: Array, counts: Sequence[int]) -> None:
        tensors = self._torch.from_numpy(received), self._torch.from_numpy(sent)
        self._torch.distributed.all_to_all_single(*tensors, list(counts), list(sent_counts), group=self._group)


class MpiTransport:
    def __init__(self, communicator: Any) -> None:
        self._communicator, self._word = communicator, sys.modules["mpi4py.MPI"].INT64_T
        self.rank, self.size = communicator.Get_rank(), communicator.Get_size()

    def all_to_all(self, sent: Array, sent_counts: Sequence[int], received: Array, counts: Sequence[int]) -> None:
        self._communicator.Alltoallv(
            [sent, (sent_counts, [0, *accumulate(sent_counts[:-1])]), self._word],
            [received, (counts, [0, *accumulate(counts[:-1])]), self._word],
        )


def transport_for(group: Any) -> Transport:
    """The group's transport. Neither library is imported here, since whoever made the group has imported it."""
    mpi, torch = sys.modules.get("mpi4py.MPI"), sys.modules.get("torch.distributed")
    if mpi is not None and isinstance(group, mpi.Intracomm):
        return MpiTransport(group)
    if torch is not None and torch.is_initialized() and (group is None or isinstance(group, torch.ProcessGroup)):
        return TorchTransport(group)
    if group is None:
        raise ValueError(
            'there is no group of ranks; call torch.distributed.init_process_group("gloo") first, '
            "or pass an mpi4py communicator such as MPI.COMM_WORLD"
        )
    raise TypeError(f"group must be a torch.distributed group or an mpi4py communicator, not {shown(group)}")

"""A lookup in PyTorch's autograd, and handing its gradient to the trainer when the backward pass has ended.

PyTorch has no public way to act at the end of a backward pass. The private functions used here are the ones on which
its own `DistributedDataParallel` and `torch.utils.checkpoint` are built.
"""

import zlib
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch

from ..batch import Batch
from ..engine import Engine
from ..training.run import Observation, Run
from .torch_gradient import Anchor, StandIn
from .torch_refusals import refuse


def in_backward_pass() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)  # noqa: SLF001


class _Pass:
    """The gradients that one backward pass has produced so far.

    Only autograd keeps this alive, as a callback for the end of the pass. If the pass fails, the gradients go with it.
    """

    def __init__(self) -> None:
        self.observations: list[tuple[Anchor, Observation]] = []  # with the parameter of the module that looked up

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def finish(self) -> None:
        if (enclosing := torch._C._current_autograd_node()) is not None:  # noqa: SLF001
            # A node of another pass began this one, as reentrant checkpointing does. That pass is not over yet.
            self._hook = enclosing.register_hook(self._join_enclosing_pass)
            return
        fused, waiting = dict[Run, list[Observation]](), dict[StandIn, None]()
        for anchor, observation in self.observations:
            if isinstance(anchor, StandIn):
                anchor.run.accumulate(observation)
                waiting[anchor] = None
            else:
                fused.setdefault(anchor.run, []).append(observation)
        for stand_in in waiting:
            stand_in.end_backward()
        for run, observations in fused.items():
            with run.model.peers.operation("step"):
                run.step(observations)

    def _join_enclosing_pass(self, *_gradients: object) -> None:
        self._hook.remove()
        _current_pass().observations += self.observations


_passes = WeakValueDictionary[int, _Pass]()


def _current_pass() -> _Pass:
    task = torch._C._current_graph_task_id()  # noqa: SLF001
    if (current := _passes.get(task)) is None:
        current = _passes[task] = _Pass()
        queue = torch.autograd.Variable._execution_engine.queue_callback  # noqa: SLF001
        # Queuing twice puts it behind the callbacks that are added later, such as a reduction over ranks that may fail.
        queue(partial(queue, current.finish))
    return current


def _checksum(batch: Batch) -> int:
    crc = 0
    for array in (batch.ids, batch.offsets, batch.weights):
        crc = crc if array is None else zlib.crc32(array.tobytes(), crc)
    return crc


class Lookup(torch.autograd.Function):  # type: ignore[misc]
    """`anchor` is the module's parameter. With `may_vary`, preparing the batch again could give other rows."""

    @staticmethod
    def forward(context: Any, anchor: Any, trains: bool, engine: Engine, prepared: Batch, may_vary: bool) -> Any:
        context.anchor, context.trains, context.prepared, context.checksums = anchor, trains, prepared, []
        if may_vary:
            # Activation checkpointing repeats the lookup. One kind replaces saved tensors with the repeat's. The other
            # keeps nothing of the first lookup to compare, and runs the repeat's `backward`, which None then refuses.
            context.save_for_backward(torch.tensor(checksum := _checksum(prepared), device="cpu"))
            context.checksums = [None if in_backward_pass() else checksum]
        return torch.from_numpy(engine.lookup(prepared))

    @staticmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def backward(context: Any, grad: Any) -> tuple[Any, None, None, None, None]:
        if context.checksums != [saved.item() for saved in context.saved_tensors]:
            refuse("checkpointing")
        if context.trains and context.anchor.requires_grad:  # it may have been frozen since
            try:
                torch._C._will_engine_execute_node(context.next_functions[0][0])  # noqa: SLF001
            except RuntimeError:  # it raises only for a leaf whose gradient is to be returned
                refuse("autograd.grad")
            # DistributedDataParallel averages the dense half's gradients over the processes too. Dividing also makes a
            # copy, which is needed because the node that made `grad` may fill the same buffer again.
            run = context.anchor.run
            values = grad.numpy(force=True) / run.model.peers.size
            _current_pass().observations.append((context.anchor, run.observation(context.prepared, values, None)))
        return torch.zeros_like(context.anchor), None, None, None, None

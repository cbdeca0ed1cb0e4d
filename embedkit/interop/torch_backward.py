"""A lookup in PyTorch's autograd, and handing its gradient to the trainer when the backward pass has ended.

PyTorch has no public way to act at the end of a backward pass. The private functions used here are the ones on which
its own `DistributedDataParallel` and `torch.utils.checkpoint` are built.
"""

from functools import partial
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch

from ..batch import Batch
from ..engine import Engine
from ..training.run import Observation, Run


class Recipient(NamedTuple):
    """Who gets a lookup's gradient."""

    run: Run
    fused: bool  # whether the gradient makes a step at once, or waits for the optimizer


def in_backward_pass() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)  # noqa: SLF001


class _Pass:
    """The gradients that one backward pass has produced so far.

    Only autograd keeps this alive, as a callback for the end of the pass. If the pass fails, the gradients go with it.
    """

    def __init__(self) -> None:
        self.observations: dict[Recipient, list[Observation]] = {}

    def finish(self) -> None:
        if (enclosing := torch._C._current_autograd_node()) is not None:  # noqa: SLF001
            # A node of another pass began this one, as reentrant checkpointing does. That pass is not over yet.
            self._hook = enclosing.register_hook(self._join_enclosing_pass)
            return
        for (run, fused), observations in self.observations.items():
            if fused:
                with run.model.peers.operation("step"):
                    run.step(observations)
            else:
                for observation in observations:
                    run.accumulate(observation)

    def _join_enclosing_pass(self, *_gradients: object) -> None:
        self._hook.remove()
        for recipient, observations in self.observations.items():
            _current_pass().observations.setdefault(recipient, []).extend(observations)


_passes = WeakValueDictionary[int, _Pass]()


def _current_pass() -> _Pass:
    task = torch._C._current_graph_task_id()  # noqa: SLF001
    if (current := _passes.get(task)) is None:
        current = _passes[task] = _Pass()
        queue = torch.autograd.Variable._execution_engine.queue_callback  # noqa: SLF001
        # Queuing twice puts it behind the callbacks that are added later, such as a reduction over ranks that may fail.
        queue(partial(queue, current.finish))
    return current


def _refuse_autograd_grad(anchor_node: Any) -> None:
    try:
        torch._C._will_engine_execute_node(anchor_node)  # noqa: SLF001
    except RuntimeError:  # it raises only for a leaf whose gradient is to be returned
        raise RuntimeError("torch.autograd.grad cannot return the tables' gradient; use backward()") from None


class Lookup(torch.autograd.Function):  # type: ignore[misc]
    """`anchor` is a leaf that stands for the tables, so that autograd has a reason to call `backward`."""

    @staticmethod
    def forward(context: Any, anchor: Any, recipient: Recipient, engine: Engine, prepared: Batch) -> Any:
        context.anchor, context.recipient, context.prepared = anchor, recipient, prepared
        return torch.from_numpy(engine.lookup(prepared))

    @staticmethod
    def backward(context: Any, grad: Any) -> tuple[Any, None, None, None]:
        if context.anchor.requires_grad:  # it may have been frozen since the forward pass
            _refuse_autograd_grad(context.next_functions[0][0])
            # DistributedDataParallel averages the dense half's gradients over the processes too. Dividing also makes a
            # copy, which is needed because the node that made `grad` may fill the same buffer again.
            run = context.recipient.run
            values = grad.numpy(force=True) / run.model.peers.size
            observation = run.observation(context.prepared, values, None)
            _current_pass().observations.setdefault(context.recipient, []).append(observation)
        return torch.zeros_like(context.anchor), None, None, None

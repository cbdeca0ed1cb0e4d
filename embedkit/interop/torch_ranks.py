"""Noticing a `DistributedDataParallel` under which the tables would drift apart, or a rank would wait for ever."""

import weakref
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves

from .torch_refusals import refuse


def require_spanning(group: Any, spanned: int) -> None:
    if (ranks := torch.distributed.get_world_size(group)) > spanned:
        refuse("ranks", ranks, spanned)


def _check(wrapper: Any, spanned: int) -> None:
    require_spanning(wrapper.process_group, spanned)
    join = wrapper._join_config  # noqa: SLF001
    if spanned > 1 and join.enable and not join.throw_on_early_termination:
        refuse("join")


def check_wrapper(spanned: int) -> bool:
    """Check the wrapper that this call is inside, for tables on this many ranks. Returns whether there is one."""
    if (wrapper := DistributedDataParallel._get_active_ddp_module()) is not None:  # noqa: SLF001
        _check(wrapper, spanned)
    return wrapper is not None


def watch_later_wrappers(result: Any, spanned: int) -> None:
    """Until its backward pass, check any wrapper that a lookup's result goes into, as one of the dense layers alone."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return
    lookup = weakref.ref(result.grad_fn)

    def after_forward(module: Any, _inputs: object, output: Any) -> None:
        if isinstance(module, DistributedDataParallel):
            nodes, seen = list[Any](getattr(leaf, "grad_fn", None) for leaf in tree_leaves(output)), {None}
            while nodes:
                if (node := nodes.pop()) not in seen:
                    seen.add(node)
                    nodes += [earlier for earlier, _ in node.next_functions]
            if lookup() in seen - {None}:
                _check(module, spanned)

    if torch.distributed.get_world_size() > spanned:
        remove = torch.nn.modules.module.register_module_forward_hook(after_forward).remove
        result.register_hook(lambda _: remove())
        weakref.finalize(result.grad_fn, remove)

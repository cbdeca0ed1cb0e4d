"""A trainer as a `torch.optim.Optimizer`, and its step when another optimizer holds the module's parameter."""

from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..plugins.protocols import label
from .torch_backward import in_backward_pass
from .torch_gradient import StandIn
from .torch_refusals import refuse

_SETTINGS = ("lr", "betas", "momentum", "eps", "weight_decay")
_NOMINAL_RATE = 1.0  # every scheduler needs an "lr", even in the group of an optimizer that has none
_ROUNDING = 1e-12  # a schedule that falls to 0 may end this far below it


class _Group(dict[str, Any]):
    """A parameter group whose settings are the attributes of one of embedkit's optimizers, so the two never differ."""

    def __init__(self, optimizer: Any, entries: Mapping[str, Any]) -> None:
        settings = {name: getattr(optimizer, name) for name in _SETTINGS if hasattr(optimizer, name)}
        super().__init__({"lr": _NOMINAL_RATE} | settings)
        self._optimizer, self._settings = optimizer, set(settings)
        self.update(entries)

    def __getitem__(self, name: str) -> Any:
        return getattr(self._optimizer, name) if name in self._settings else super().__getitem__(name)

    def __setitem__(self, name: str, value: Any) -> None:
        if name == "lr":
            value = 0.0 if -_ROUNDING < value < 0 else float(value)
        if name in self._settings:
            if value != self[name]:  # a plugin's setting may be read-only
                setattr(self._optimizer, name, value)
        elif name == "lr" and value != _NOMINAL_RATE:
            refuse("schedule", label(self._optimizer))
        super().__setitem__(name, value)

    # A dict's own methods would bypass the two above.
    get, items, values = Mapping.get, Mapping.items, Mapping.values  # type: ignore[assignment]
    update, setdefault = MutableMapping.update, MutableMapping.setdefault

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self.items()),)


def _optimizers_of(stand_in: StandIn) -> list[Any]:
    """The distinct optimizers of the tables, and then that of the processors."""
    tables, processors = stand_in.trainer.optimizer, stand_in.trainer.processors
    optimizers = [*(tables.values() if isinstance(tables, dict) else [tables]), processors]
    return list({id(its): its for its in optimizers if its is not None}.values())


def _step(stand_in: StandIn) -> None:
    if in_backward_pass():
        refuse("hook")
    stand_in.apply_scaling()
    stand_in.trainer.step()


class TableOptimizer(torch.optim.Optimizer):  # type: ignore[misc]
    """Makes the trainer's step. It has a parameter group for each of the trainer's distinct optimizers."""

    _has_stepped = False

    def __init__(self, stand_in: StandIn) -> None:
        self._stand_in = stand_in
        super().__init__([stand_in], {})
        self._bind(self.param_groups)

    def _bind(self, groups: Sequence[Mapping[str, Any]]) -> None:
        """Tie the groups to the trainer's optimizers. Only the first has the parameter, as PyTorch requires."""
        self._stand_in.optimizers.add(self)
        self.param_groups = [
            _Group(optimizer, groups[place] if place < len(groups) else {"params": []})
            for place, optimizer in enumerate(_optimizers_of(self._stand_in) or [None])
        ]
        self.defaults |= {name: value for name, value in self.param_groups[0].items() if name in _SETTINGS}

    @property
    def in_use(self) -> bool:
        """Whether it has been stepped or scheduled, in which case the tables follow no other optimizer's schedule."""
        return self._has_stepped or "initial_lr" in self.param_groups[0]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """One update from all that was accumulated, which is then gone. Raises `ValueError` if that is not finite."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._has_stepped = True
        _step(self._stand_in)
        return loss

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self.param_groups:
            raise ValueError("this optimizer trains only the tables; give other parameters an optimizer of their own")
        super().add_param_group(param_group)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_stand_in": self._stand_in}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Unpickling and `load_state_dict` both bring plain dicts as the groups."""
        super().__setstate__(state)
        self._bind(self.param_groups)


def _step_for(holder: Any, group: dict[str, Any], stand_in: StandIn) -> None:
    """Make the tables' step on behalf of an optimizer that has their parameter in this group."""
    rate = float(group.get("lr") or 0)
    group["highest_lr"] = highest = max(rate, group.get("highest_lr", 0))  # for a schedule that records no start
    # An optimizer with a fused kernel is called by `GradScaler` in any case, and left to skip and to unscale.
    if getattr(holder, "found_inf", False) or not (stand_in.run.pending or in_backward_pass()):
        return
    if (scale := getattr(holder, "grad_scale", None)) is not None:
        torch._amp_foreach_non_finite_check_and_unscale_([stand_in.grad], torch.zeros_like(scale), 1 / scale)
    full_rate = float(group.get("max_lr") or group.get("initial_lr") or highest)
    follows = rate != full_rate and not any(own.in_use for own in stand_in.optimizers)
    rates = [(its := _Group(optimizer, {}), its["lr"]) for optimizer in _optimizers_of(stand_in) if follows]
    try:
        for its, own_rate in rates:
            its["lr"] = own_rate * rate / full_rate
        _step(stand_in)
    finally:
        for its, own_rate in rates:
            its["lr"] = own_rate


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _before_any_step(holder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The tables step first, so that their refusal stops the dense step, and the holder sees a `grad` of zero."""
    held = [(group, its) for group in holder.param_groups for its in group["params"] if isinstance(its, StandIn)]
    if not held or isinstance(holder, TableOptimizer):
        return None
    if isinstance(holder, torch.optim.LBFGS):
        refuse("LBFGS")
    closure = args[1] if len(args) > 1 and callable(args[1]) else kwargs.get("closure")

    def closure_and_step() -> Any:
        loss = closure and closure()
        for group, stand_in in held:
            _step_for(holder, group, stand_in)
        return loss

    return (args[:1], kwargs | {"closure": closure_and_step}) if closure else closure_and_step()


register_optimizer_step_pre_hook(_before_any_step)

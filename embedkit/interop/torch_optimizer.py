"""A trainer as a `torch.optim.Optimizer`."""

from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import torch

from .._checks.errors import warn
from ..plugins.protocols import label
from .torch_gradient import StandIn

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
            warn(f"the optimizer {label(self._optimizer)} has no attribute lr, so a schedule does not affect it")
            return
        super().__setitem__(name, value)

    # A dict's own methods would bypass the two above.
    get, items, values = Mapping.get, Mapping.items, Mapping.values  # type: ignore[assignment]
    update, setdefault = MutableMapping.update, MutableMapping.setdefault

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self.items()),)


class TableOptimizer(torch.optim.Optimizer):  # type: ignore[misc]
    """Makes the trainer's step. It has a parameter group for each of the trainer's distinct optimizers."""

    def __init__(self, stand_in: StandIn) -> None:
        self._stand_in = stand_in
        super().__init__([stand_in], {})
        self._bind(self.param_groups)

    def _bind(self, groups: Sequence[Mapping[str, Any]]) -> None:
        """Tie the groups to the trainer's optimizers. Only the first has the parameter, as PyTorch requires."""
        trainer = self._stand_in.trainer
        optimizers = list(trainer.optimizer.values()) if isinstance(trainer.optimizer, dict) else [trainer.optimizer]
        if trainer.processors is not None or not optimizers:
            optimizers.append(trainer.processors)
        distinct = {id(optimizer): optimizer for optimizer in optimizers}.values()
        self.param_groups = [
            _Group(optimizer, groups[place] if place < len(groups) else {"params": []})
            for place, optimizer in enumerate(distinct)
        ]
        self.defaults |= {name: value for name, value in self.param_groups[0].items() if name in _SETTINGS}

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """One update from all that was accumulated, which is then gone. Raises `ValueError` if that is not finite."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._stand_in.trainer.step()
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

"""The parameter through which PyTorch's tools reach the gradients that a trainer has accumulated.

The parameter has one element. Its `grad` keeps no value, and acts on the trainer's gradients instead:

    reading it                   gives the L2 norm of what was accumulated, or inf if that is not finite
    multiplying it in place      scales what was accumulated, which is all that clipping and `GradScaler` need
    zeroing it, or None          discards what was accumulated
    any other change or norm     raises, since one number cannot say what should happen to each row
"""

import copy
import math
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch

from .._checks.errors import warn
from ..engine.cpu_training import LARGEST_SUM
from ..training.run import Observation, Run
from ..training.trainer import Trainer, run_of


class _Accumulated:
    """A run's pending gradients. The trainer's own methods change them too, so what is known of them can expire."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self._known_grads: list[weakref.ref[Any]] = []
        self._norm: float | None = None
        self._unscaled = False

    def _remember_grads(self) -> None:
        self._known_grads = [weakref.ref(grad) for _, grad in self.run.pending]

    def _forget_if_changed(self) -> None:
        if [id(known()) for known in self._known_grads] != [id(grad) for _, grad in self.run.pending]:
            self._norm, self._unscaled = None, False
            self._remember_grads()

    def _measured_norm(self) -> float:
        largest = np.max([np.abs(grad).max(initial=0) for _, grad in self.run.pending], initial=0)
        peers = self.run.model.peers
        with peers.operation("gradient_norm"):  # all processes must skip a step if one must
            largest = np.max(peers.gather("finding the largest gradient", [np.array([largest], np.float64)]))
        if not np.isfinite(largest):
            return math.inf
        try:
            with peers.operation("gradient_norm"):
                norm = self.run.norm()
        except ValueError:
            if largest <= LARGEST_SUM:
                raise
            return math.inf  # a processor's gradient has overflowed
        return norm if norm <= float(np.finfo(np.float32).max) else math.inf

    def norm(self) -> float:
        """The gradients' L2 norm. Measuring it costs about as much as a step, so that is done on demand and cached."""
        self._forget_if_changed()
        if self._norm is None:
            self._norm = self._measured_norm()
        return self._norm

    def scale(self, factor: float) -> None:
        if factor == 1:
            return
        with self.run.model.lock, np.errstate(all="ignore"):
            self._forget_if_changed()
            self.run.pending[:] = [Observation(batch, grad * np.float32(factor)) for batch, grad in self.run.pending]
            self._remember_grads()
            self._norm = self._norm * factor if self._norm is not None and 0 <= factor < 1 else None
            if self._norm is not None and math.isnan(self._norm):
                self._norm = math.inf

    def unscale(self, factor: float) -> None:
        """`GradScaler` asks once for each optimizer that holds the parameter, and a dense one may hold it too."""
        self._forget_if_changed()
        if factor != 1 and not self._unscaled:
            self.scale(factor)
            self._unscaled = True


_SCALING = {"mul_", "multiply_", "__imul__", "_foreach_mul_"}
_DIVIDING = {"div_", "divide_", "true_divide_", "__itruediv__", "__idiv__", "_foreach_div_"}
_ZEROING = {"zero_", "_foreach_zero_"}
_UNSCALING = "_amp_foreach_non_finite_check_and_unscale_"
_NORMS = {"norm", "linalg_norm", "linalg_vector_norm", "_foreach_norm"}
_WITHOUT_VALUES = {"__get__", "requires_grad_", "detach_", "detach", "is_complex", "is_floating_point", "numel", "size"}
_OTHER_CHANGES = {"__set__", "__setitem__", "__iadd__", "__isub__", "__ipow__"}


def _refusal(action: str) -> RuntimeError:
    return RuntimeError(
        f"the tables' gradient is known to PyTorch only by its L2 norm, so it can be scaled or zeroed, but {action} "
        "is not possible. Use clip_grad_norm_ with norm_type=2, or pass only the dense parameters"
    )


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


class _Gradient(torch.Tensor):  # type: ignore[misc]
    """The parameter's `grad`, or a view of it. `__torch_function__` sees every operation that involves one."""

    owner: "StandIn"

    @classmethod
    def of(cls, owner: "StandIn", values: Any) -> Any:
        gradient = values.as_subclass(cls)
        gradient.owner = owner
        return gradient

    @classmethod
    def __torch_function__(
        cls, function: Any, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        name, kwargs = function.__name__, kwargs or {}
        operands = [each for value in (*args, *kwargs.values()) for each in _as_list(value) if isinstance(each, cls)]
        targets = [each for each in _as_list(args[0]) if isinstance(each, cls)] if args else []
        _require_possible(name, args, kwargs, targets)
        with torch._C.DisableTorchFunctionSubclass():  # noqa: SLF001
            if name not in _WITHOUT_VALUES and name not in _ZEROING:
                for gradient in operands:
                    gradient.fill_(gradient.owner.accumulated.norm())
            result = function(*args, **kwargs)
            for gradient in targets:
                if name in _ZEROING:
                    gradient.owner.discard()
                elif name == _UNSCALING:
                    gradient.owner.accumulated.unscale(float(args[2]))
                elif name in _SCALING or name in _DIVIDING:
                    factor = _factor_for(gradient, args[0], args[1] if len(args) > 1 else kwargs["other"])
                    gradient.owner.accumulated.scale(float(factor if name in _SCALING else factor.reciprocal()))
            if type(result) is torch.Tensor and targets and result.data_ptr() == targets[0].data_ptr():
                return cls.of(targets[0].owner, result)  # a view, such as `grad.data`, must act as the gradient does
        return result

    # A copy is a plain tensor with the norm.
    def __deepcopy__(self, memo: object) -> Any:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return f"<the tables' gradient, of norm {self.owner.accumulated.norm():g}>"


def _require_possible(name: str, args: Sequence[Any], kwargs: Mapping[str, Any], targets: list[Any]) -> None:
    if any(isinstance(each, _Gradient) for each in _as_list(kwargs.get("out"))):
        raise _refusal(f"{name} with out=")
    if not targets or name in {*_SCALING, *_DIVIDING, *_ZEROING, *_WITHOUT_VALUES, _UNSCALING}:
        return
    if name in _NORMS:
        order = args[1] if len(args) > 1 else kwargs.get("ord", kwargs.get("p"))
        if order not in (None, 2, "fro"):
            raise _refusal(f"a norm of order {order}")
    elif name in _OTHER_CHANGES or name.startswith(("clamp", "clip")) or (name.endswith("_") and name[-2] != "_"):
        raise _refusal(name)


def _factor_for(gradient: Any, targets: Any, factors: Any) -> Any:
    """The `_foreach` functions may have a factor for each of their tensors."""
    if isinstance(factors, list | tuple):
        factors = next(factor for target, factor in zip(targets, factors, strict=True) if target is gradient)
    return torch.as_tensor(factors, dtype=torch.float64, device="cpu")


class StandIn(torch.nn.Parameter):  # type: ignore[misc]
    """Stands for a trainer's tables and learning processors among a model's parameters. Its own value means nothing."""

    def __new__(cls, trainer: Trainer, requires_grad: bool = True) -> Any:
        return super().__new__(cls, torch.zeros(1, dtype=torch.float32, device="cpu"), requires_grad)

    def __init__(self, trainer: Trainer, requires_grad: bool = True) -> None:
        self.trainer, self.accumulated = trainer, _Accumulated(run_of(trainer))
        self._zeroed = False  # as opposed to set to None
        self._version_when_looked_up = self._version
        _stand_ins[id(trainer)] = self

    @property
    def grad(self) -> Any:
        if not (self.accumulated.run.pending or self._zeroed):
            return None
        return _Gradient.of(self, torch.zeros(1, dtype=torch.float32, device="cpu"))

    @grad.setter
    def grad(self, value: Any) -> None:
        if value is None:
            self.discard()
            self._zeroed = False
        elif not (isinstance(value, _Gradient) and value.owner is self):  # `grad *= 2` assigns it again
            raise _refusal("assigning another tensor")

    def note_lookup(self) -> None:
        self._version_when_looked_up = self._version

    def discard(self) -> None:
        if self.accumulated.run.pending and self._version != self._version_when_looked_up:
            warn(
                "another optimizer has stepped the module's parameter, which does not train the tables, and their "
                "gradient is now being dropped; call module.optimizer.step() before zero_grad()"
            )
        self.accumulated.run.discard()
        self._zeroed = True

    def register_hook(self, hook: Any) -> Any:
        warn("a hook on the module's parameter sees zeros, not the tables' gradient; put it on the module's output")
        return super().register_hook(hook)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return StandIn, (self.trainer, self.requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return type(self)(copy.deepcopy(self.trainer, memo), self.requires_grad)

    def __repr__(self) -> str:
        return f"<a parameter that stands for the tables of {self.trainer!r}>"


_stand_ins = weakref.WeakValueDictionary[int, StandIn]()


def stand_in_for(trainer: Trainer) -> StandIn:
    """A trainer's modules share one parameter, as tied weights do. With two, its gradient would be scaled twice."""
    existing = _stand_ins.get(id(trainer))
    return StandIn(trainer) if existing is None else existing.requires_grad_()

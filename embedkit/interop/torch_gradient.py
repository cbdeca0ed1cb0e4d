"""The parameter that stands for a trainer's tables, and the `grad` through which PyTorch reaches their gradient.

That `grad` holds the gradient's L2 norm, or inf if the gradient is not finite. Scaling it scales every row's gradient,
which is all that clipping and `GradScaler` need, and zeroing it drops the gradient.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakSet, WeakValueDictionary

import torch

from ..training.trainer import Trainer, run_of
from .torch_ranks import require_spanning
from .torch_refusals import refuse, refusing

_SCALING = {"mul_", "multiply_", "div_", "divide_", "true_divide_", "detach_", "requires_grad_"}
_UNSCALING = "_amp_foreach_non_finite_check_and_unscale_"
_NORMS = {"norm", "linalg_norm", "linalg_vector_norm"}


class _Valueless(torch.Tensor):  # type: ignore[misc]
    """The parameter, or a view of it. Its value means nothing, so it refuses the calls that average two models."""

    __torch_function__ = torch.nn.Parameter.__torch_function__
    copy_ = lerp_ = refusing("averaging")

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def add_(self, other: Any, **options: Any) -> Any:
        return refuse("averaging") if isinstance(other, _Valueless) else super().add_(other, **options)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def detach(self) -> Any:
        return super().detach().as_subclass(_Valueless)

    data = property(detach, torch.Tensor.data.__set__)


class Anchor(torch.nn.Parameter, _Valueless):  # type: ignore[misc]
    """A fused module's parameter. It makes autograd call `backward`, and lets a parent freeze the tables."""

    __deepcopy__ = None  # so that `copy` uses `__reduce_ex__`

    def __new__(cls, _trainer: Trainer, requires_grad: bool = True, data: Any = None) -> Any:
        data = torch.zeros(1, dtype=torch.float32, device="cpu") if data is None else data
        return super().__new__(cls, data, requires_grad)

    def __init__(self, trainer: Trainer, *_: object) -> None:
        self.trainer, self.run = trainer, run_of(trainer)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return type(self), (self.trainer, self.requires_grad, torch.zeros_like(self))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _get_grad(self) -> Any:
        """Zeros, since the step has been made. They still notice being reduced over ranks."""
        return None if (zeros := torch.Tensor.grad.__get__(self)) is None else _Gradient.of(self, zeros)

    grad = property(_get_grad, torch.Tensor.grad.__set__)


def _flat(values: Sequence[Any]) -> list[Any]:
    return [each for value in values for each in (value if isinstance(value, list | tuple) else [value])]


class _Gradient(torch.Tensor):  # type: ignore[misc]
    """The parameter's `grad`, or a view of it. `__torch_function__` sees every operation that involves one."""

    owner: Anchor
    __deepcopy__ = None  # so that `copy` uses `__reduce_ex__`

    @classmethod
    def of(cls, owner: Anchor, values: Any) -> Any:
        gradient = values.as_subclass(cls)
        gradient.owner = owner
        return gradient

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(
        cls, function: Any, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        name, kwargs = function.__name__.removeprefix("_foreach_"), kwargs or {}
        owners = {each.owner for each in _flat(args[:1]) if isinstance(each, cls)}
        if getattr(function, "__module__", None) == "torch.distributed.distributed_c10d":
            for owner in owners:
                require_spanning(kwargs.get("group"), owner.run.model.peers.size)
        stand_ins = [owner for owner in owners if isinstance(owner, StandIn)]
        if any(isinstance(each, cls) for each in _flat([kwargs.get("out")])):
            refuse("gradient", f"{name} with out=")
        if stand_ins and name in _NORMS:
            if (order := args[1] if len(args) > 1 else kwargs.get("ord", kwargs.get("p"))) not in (None, 2, "fro"):
                refuse("gradient", f"a norm of order {order}")
        elif stand_ins and name not in {*_SCALING, _UNSCALING, "zero_"}:
            in_place = name.endswith("_") and not name.endswith("__")
            if in_place or name.startswith(("clamp", "clip", "__set", "__ipow")):
                refuse("gradient", name)
        with torch._C.DisableTorchFunctionSubclass():  # noqa: SLF001
            result = function(*args, **kwargs)
            for owner in stand_ins:
                if name == "zero_":
                    owner.run.discard()
                owner.apply_scaling(unscaling=name == _UNSCALING)
                if type(result) is torch.Tensor and result.data_ptr() == owner.shown_norm.data_ptr():
                    return cls.of(owner, result)  # a view, such as `grad.data`, must act as the gradient does
            return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)  # a plain tensor with the norm


class StandIn(Anchor):
    """The parameter of a module that is not fused. `Run.known_norm` is the value that its `grad` last had."""

    register_hook = register_post_accumulate_grad_hook = refusing("hook")

    def __init__(self, trainer: Trainer, *_: object) -> None:
        super().__init__(trainer)
        self.optimizers = WeakSet[Any]()
        self.shown_norm = torch.zeros(1, dtype=torch.float32, device="cpu")
        self._has_grad = self._unscaled = False
        _stand_ins[id(trainer)] = self

    def end_backward(self) -> None:
        self._has_grad, self._unscaled = True, False
        if self.run.model.peers.size > 1:  # measuring takes all ranks, and one may read the `grad` by itself
            self._measure()

    def _measure(self) -> None:
        self.shown_norm = torch.tensor([self.run.norm_or_inf()], dtype=torch.float32, device=self.device)
        self.run.known_norm = self.shown_norm.item()

    def apply_scaling(self, *, unscaling: bool = False) -> None:
        """Scale the rows' gradients by as much as `shown_norm` has been scaled."""
        if (before := self.run.known_norm) is None or (after := self.shown_norm.item()) == before:
            return
        # `GradScaler` unscales once for each optimizer that holds the parameter, and two may hold it.
        if (unscaling and self._unscaled) or not 0 < abs(before) < math.inf:
            self.shown_norm.fill_(before)
        else:
            self.run.scale(after / before, after)
            self._unscaled |= unscaling

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _get_grad(self) -> Any:
        if not self.run.pending:
            return torch.zeros_like(self) if self._has_grad else None
        if self.run.known_norm is None:
            if self.run.model.peers.size > 1:
                refuse("unmeasured")
            self._measure()
        return _Gradient.of(self, self.shown_norm)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _set_grad(self, value: Any) -> None:
        if value is None:
            self.run.discard()
            self._has_grad = False
        elif self.run.pending and getattr(value, "owner", None) is not self:  # `grad *= 2` assigns it again
            refuse("gradient", "assigning another tensor")

    grad = property(_get_grad, _set_grad)


# `torch.compile` would otherwise take them for plain tensors, and bypass their methods.
getattr(torch._dynamo.config, "nontraceable_tensor_subclasses", set[type]()).update([Anchor, StandIn, _Gradient])  # noqa: SLF001

_stand_ins = WeakValueDictionary[int, StandIn]()


def stand_in_for(trainer: Trainer) -> StandIn:
    """A trainer's modules share one parameter, as tied weights do. With two, its gradient would be scaled twice."""
    existing = _stand_ins.get(id(trainer))
    return StandIn(trainer) if existing is None else existing.requires_grad_()

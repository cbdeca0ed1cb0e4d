"""The processors that learn: finding their parameters, and passing the weights' gradients back through them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._checks import faults
from .._checks.brevity import shown
from .._checks.coerce import Array
from .._checks.errors import blaming
from .._peers import Peers
from ..batch import Batch
from ..engine.chains import place_of
from ..engine.change import Change
from ..engine.cpu import CpuBackend
from ..engine.feature import Feature
from ..ops.gradients import as_gradient, require_finite
from ..plugins.members import parameters_of
from ..plugins.protocols import Example, Optimizer, label
from ..tables.table import Table


class Parameter(NamedTuple):
    owner: Any
    name: str
    values: Array

    def as_rows(self) -> Array:
        """The parameter as a table. Each value of a 1-D parameter is a row."""
        values = self.values
        return values.reshape((len(values), -1) if values.ndim and values.size else (values.size, 1))


def run_backward(processor: Any, batch: Batch, grad: Array) -> tuple[Array | None, dict[str, Array]]:
    """A processor's backward pass, with its results checked."""
    result, parameters = processor.backward(batch, grad), parameters_of(processor)
    if not isinstance(result, tuple) or len(result) != 2 or not isinstance(result[1], Mapping):
        raise ValueError("backward must return (the gradient of its input's weights or None, {name: gradient})")
    if result[1].keys() != parameters.keys():
        raise ValueError(f"backward gave gradients for {list(result[1])}, but the parameters are {list(parameters)}")
    grads = {}
    for name, values in parameters.items():
        grads[name] = as_gradient(result[1][name], values.shape, what := f"the gradient of {shown(name)}")
        require_finite(grads[name], what)
    if result[0] is None:
        return None, grads
    return as_gradient(result[0], batch.ids.shape, "the gradient of its input's weights"), grads


class Learners:
    """The processors with parameters, which end their chains. Each parameter is trained as a small table would be."""

    def __init__(
        self, features: Sequence[Feature], optimizer: Optimizer, state: Sequence[Mapping[str, Array]] = ()
    ) -> None:
        self._users: dict[int, tuple[Any, str]] = {}  # each processor that learns, with a feature that has it
        self.chains: dict[str, list[Any]] = {}  # by feature, its processors that learn
        found: dict[tuple[int, str], Parameter] = {}
        for feature in features:
            for place, processor in enumerate(feature.processors):
                with blaming(place_of(processor, [feature.name])):
                    parameters = parameters_of(processor)
                    if feature.name in self.chains and not parameters:
                        learner = label(feature.processors[place - 1])
                        raise ValueError(f"it follows {learner}, which learns and so must end its chain")
                if parameters:
                    self.chains.setdefault(feature.name, []).append(processor)
                    self._users[id(processor)] = processor, feature.name
                for name, values in parameters.items():
                    found.setdefault((id(processor), name), Parameter(processor, name, values))
        if not found:
            raise ValueError("processors gives an optimizer, but no feature has a processor that can learn")
        self.parameters, self.optimizer = list(found.values()), optimizer
        self._indexes = {key: index for index, key in enumerate(found)}
        names = [f"{label(p.owner)}.{p.name} ({index})" for index, p in enumerate(self.parameters)]
        self._tables = [
            Table(name, parameter.as_rows()) for name, parameter in zip(names, self.parameters, strict=True)
        ]
        self._training = CpuBackend().compile_training(
            [Feature(table.name, table) for table in self._tables],
            dict.fromkeys(names, optimizer),
            bad_ids="raise",
            threads=1,
            state=dict(zip(names, state, strict=False)),
        )

    @property
    def state(self) -> list[Mapping[str, Array]]:
        """The optimizer's state for each parameter."""
        return [self._training.state[table.name] for table in self._tables]

    def add_gradients(
        self, totals: dict[int, Array], feature: Feature, inputs: Sequence[Batch], pooled: Batch, weight_grads: Array
    ) -> None:
        """Add one feature's part to `totals`, which has a float64 gradient for each parameter's index.

        `inputs` are the batches that its learners were given. `weight_grads` belong to its final bags, `pooled`.
        """
        for processor in self.chains[feature.name]:
            for name, values in parameters_of(processor).items():
                totals.setdefault(self._indexes[id(processor), name], np.zeros(values.shape))
        grad: Array | None = None
        for processor, batch in reversed(list(zip(self.chains[feature.name], inputs, strict=True))):
            with blaming(place_of(processor, [feature.name])):
                kept = _kept_ids(feature, batch[batch.keys[0]], pooled)
                if grad is None:
                    grad = np.zeros(len(kept), np.float32)
                    grad[kept] = weight_grads
                grad, parameter_grads = run_backward(processor, batch, grad)
            for name, values in parameter_grads.items():
                totals[self._indexes[id(processor), name]] += values
            if grad is None:  # its result does not depend on the processors before it
                break

    def collect(self, own_totals: Mapping[int, Array], peers: Peers) -> None:
        """Every process adds all processes' totals in the same order, and so their parameters keep the same bits."""
        own = [own_totals[index].reshape(-1) if index in own_totals else None for index in range(len(self.parameters))]
        rate, totals = getattr(self.optimizer, "lr", None), dict[int, Array]()
        for its in peers.gather(f"adding the processors' gradients, learning rate {rate}", own):
            totals |= {index: totals.get(index, 0) + total for index, total in enumerate(its) if total is not None}
        examples = []
        for index, total in totals.items():
            table = self._tables[index]
            grad = as_gradient(total.reshape(table.data.shape), table.data.shape)
            if not np.isfinite(grad).all():
                raise ValueError("the gradient of a processor's parameter is too large for float32")
            examples.append(Example(Batch([table.name], np.arange(table.rows)[:, None], None), grad))
        self._training.collect(examples)

    def norm(self) -> float:
        return self._training.norm()

    def stage(self, step: int, change: Change) -> None:
        for processor, feature in self._users.values():
            change.require_own_processor(processor, feature)
        change.learn(self._training.stage(step, 0))


def _kept_ids(feature: Feature, given: Batch, pooled: Batch) -> Array:
    """Which of a learner's ids were pooled: all, unless a sequence left bad ones out."""
    kept = np.ones(len(given.ids), bool)
    if feature.pooling is None:
        kept = ~faults.outside(given.ids, feature.table.rows)
        given = given.keep(kept)
    same_bags = not len(pooled.ids) or np.array_equal(given.offsets, pooled.offsets)
    if not (np.array_equal(given.ids, pooled.ids) and same_bags):
        raise ValueError("it changed the ids or the bags; a processor that learns may change only weights")
    return kept

"""The processors that learn: finding them, and passing the weights' gradients back through them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._checks import faults
from .._checks.coerce import Array
from .._checks.errors import blaming
from ..batch import Batch
from ..engine.chains import can_learn
from ..engine.feature import Feature
from ..engine.preparation import LearnerInput
from ..ops.gradients import as_gradient, require_finite
from ..plugins.protocols import label


class Parameter(NamedTuple):
    owner: Any
    name: str
    values: Array


def parameters_of(processor: Any) -> dict[str, Array]:
    parameters = dict(processor.parameters()) if can_learn(processor) else {}
    for name, values in parameters.items():
        if not (isinstance(values, np.ndarray) and values.dtype == np.float32 and values.flags.carray):
            raise ValueError(f"its parameter {name!r} must be a writable, contiguous float32 array")
    return parameters


def run_backward(processor: Any, batch: Batch, grad: Array) -> tuple[Array | None, dict[str, Array]]:
    """A processor's backward pass, with its results checked."""
    result, parameters = processor.backward(batch, grad), parameters_of(processor)
    if not isinstance(result, tuple) or len(result) != 2 or not isinstance(result[1], Mapping):
        raise ValueError("backward must return (the gradient of its input's weights or None, {name: gradient})")
    if result[1].keys() != parameters.keys():
        raise ValueError(f"backward gave gradients for {list(result[1])}, but the parameters are {list(parameters)}")
    grads = {}
    for name, values in parameters.items():
        grads[name] = as_gradient(result[1][name], values.shape, what := f"the gradient of {name!r}")
        require_finite(grads[name], what)
    if result[0] is None:
        return None, grads
    return as_gradient(result[0], batch.ids.shape, "the gradient of its input's weights"), grads


def _place(feature: Feature, processor: object) -> str:
    return f"processor {label(processor)} on feature {feature.name!r}"


class Learners:
    """The processors at the end of each feature's chain that have parameters."""

    def __init__(self, features: Sequence[Feature]) -> None:
        self._features = features
        self.places: dict[int, list[int]] = {}  # for each feature that has any, their places in its chain, last first
        found: dict[tuple[int, str], Parameter] = {}
        for index, feature in enumerate(features):
            for place, processor in enumerate(feature.processors):
                with blaming(_place(feature, processor)):
                    parameters = parameters_of(processor)
                    if index in self.places and not parameters:
                        learner = label(feature.processors[place - 1])
                        raise ValueError(f"it follows {learner}, which learns and so must end its chain")
                if parameters:
                    self.places.setdefault(index, []).insert(0, place)
                for name, values in parameters.items():
                    found.setdefault((id(processor), name), Parameter(processor, name, values))
        if not found:
            raise ValueError("processors gives an optimizer, but no feature has a processor that can learn")
        self.parameters = list(found.values())
        self._indexes = {key: index for index, key in enumerate(found)}

    def add_gradients(
        self, totals: list[Array], inputs: Sequence[LearnerInput], pooled: Mapping[int, tuple[Batch, Array]]
    ) -> None:
        """Add to each parameter's total. `pooled` has each feature's bags as they were pooled, and their weights'."""
        given: dict[tuple[int, int], Batch] = {}
        for members, place, batch in inputs:
            for index, key in zip(members, batch.keys, strict=False):
                given[index, place] = batch if len(members) == 1 else batch[key]
        for index, places in self.places.items():
            feature, (bags, weight_grads) = self._features[index], pooled[index]
            grad: Array | None = None
            for place in places:
                processor, batch = feature.processors[place], given[index, place]
                with blaming(_place(feature, processor)):
                    kept = _kept_ids(feature, batch[batch.keys[0]], bags)
                    if grad is None:
                        grad = np.zeros(len(kept), np.float32)
                        grad[kept] = weight_grads
                    grad, parameter_grads = run_backward(processor, batch, grad)
                for name, values in parameter_grads.items():
                    totals[self._indexes[id(processor), name]] += values
                if grad is None:  # its result does not depend on the processors before it
                    break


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

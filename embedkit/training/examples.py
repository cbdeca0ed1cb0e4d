"""Turns a prepared batch and its gradient into the examples that a backend trains on.

As in a lookup, a sequence counts as a feature for each of its slots, and a shared sample is handled only once.
"""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from .._checks.coerce import Array
from ..batch import Batch
from ..engine.feature import Feature
from ..engine.request import split_shared
from ..engine.slots import Spreader
from ..ops.gradients import as_gradient, require_finite
from ..plugins.protocols import Example


class ExampleMaker:
    """Makes examples from batches with a key for each of `features`.

    `slots` maps each feature's name to the backend's names for its slots.
    """

    def __init__(self, features: Sequence[Feature], slots: Mapping[str, Sequence[str]]) -> None:
        self.features, self._slots = features, slots
        keys = tuple(slot for feature in features for slot in slots[feature.name])
        self._spread = None if all(feature.pooling for feature in features) else Spreader(features, keys)

    def examples(self, batch: Batch, grad: Array, weighted: Collection[str]) -> list[Example]:
        """One for the samples' own keys, and one for the shared sample if there is one.

        `weighted` names the features whose weights need gradients.
        """
        own, shared = split_shared(batch)
        keys = [slot for name in weighted for slot in self._slots[name]] if weighted else []
        examples = [Example(own if self._spread is None else self._spread(own), grad, keys)]
        if shared is not None:
            require_finite(grad)
            total = as_gradient(grad.sum(axis=0, dtype=np.float64, keepdims=True), (1, grad.shape[1]))
            require_finite(total, "the sum over the samples of grad")
            examples.append(Example(shared if self._spread is None else self._spread(shared), total, keys))
        return examples

    def weight_grads(
        self, feature: Feature, batch: Batch, results: Sequence[Mapping[str, Array]]
    ) -> tuple[Batch, Array]:
        """The bags that a feature pooled, and the gradient of each id's weight, from the results for `examples`."""
        by_part = [np.concatenate([result[slot] for slot in self._slots[feature.name]]) for result in results]
        part = int(len(by_part) > 1 and len(by_part[1]) > 0)  # a feature's ids are all in one of the two examples
        pooled = split_shared(batch)[part]
        assert pooled is not None
        bags, grads = pooled[feature.name], by_part[part]
        if feature.length is not None:  # these came slot by slot, and the bags lie sample by sample
            shifts = feature.length - np.repeat(bags.lengths, bags.lengths) if feature.pad == "start" else 0
            grads[np.argsort(bags.positions + shifts, kind="stable")] = grads.copy()
        return bags, grads

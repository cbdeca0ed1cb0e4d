"""Describes a prepared batch and its gradient to the backward driver."""

from collections.abc import Collection, Sequence

import numpy as np

from .._checks.coerce import Array
from .._native.drivers.descriptors import FeatureUse, PooledFeature
from ..batch import Batch
from ..engine.chains import after_chains
from ..engine.feature import Feature
from ..engine.layout import OutputLayout
from ..engine.request import split_shared
from ..engine.sequences import as_pooled_features
from ..ops.gradients import as_gradient, require_finite
from ..tables.table import storage_of


class Pass:
    """One batch's uses of each table, by name, and the arrays in which its weights' gradients will be."""

    def __init__(self) -> None:
        self.uses: list[tuple[str, FeatureUse]] = []
        self.weighted: dict[int, tuple[Feature, Batch, list[Array]]] = {}

    def weight_grads(self) -> dict[int, tuple[Batch, Array]]:
        """For the features that were asked for, their bags and the gradient of each id's weight."""
        results = {}
        for index, (feature, bags, by_slot) in self.weighted.items():
            grads = np.concatenate(by_slot)
            if feature.length is not None:
                shifts = feature.length - np.repeat(bags.lengths, bags.lengths) if feature.pad == "start" else 0
                grads[np.argsort(bags.positions + shifts, kind="stable")] = grads.copy()
            results[index] = bags, grads
        return results


class Passes:
    """As in a lookup, a sequence counts as a feature for each slot, and a shared sample is handled once."""

    def __init__(self, features: Sequence[Feature]) -> None:
        self.features = after_chains(features)
        pooled, self._spread = as_pooled_features(self.features)
        columns = OutputLayout.of(pooled).columns
        slots = iter(
            PooledFeature(storage_of(f.table).block, str(f.pooling), f.padding_id, columns[f.name].start)
            for f in pooled
        )
        self._slots = [[next(slots) for _ in range(feature.length or 1)] for feature in self.features]

    def describe(self, batch: Batch, grad: Array, weighted: Collection[int]) -> Pass:
        """`weighted` has the indexes of the features whose weights need gradients."""
        result, (own, shared) = Pass(), split_shared(batch)
        self._add(result, own, grad, weighted)
        if shared is not None:
            require_finite(grad)
            total = as_gradient(grad.sum(axis=0, dtype=np.float64, keepdims=True), (1, grad.shape[1]))
            require_finite(total, "the sum over the samples of grad")
            self._add(result, shared, total, weighted)
        return result

    def _add(self, result: Pass, batch: Batch, grad: Array, weighted: Collection[int]) -> None:
        spread, key = batch if self._spread is None else self._spread(batch), 0
        for index, (feature, slots) in enumerate(zip(self.features, self._slots, strict=True)):
            by_slot: list[Array] = []
            for slot in slots:
                if index in weighted:
                    by_slot.append(np.empty(len(spread[spread.keys[key]].ids), np.float32))
                use = FeatureUse(slot, spread, key, grad, by_slot[-1] if by_slot else None)
                result.uses.append((feature.table.name, use))
                key += 1
            # With a shared sample, a feature's ids are in only one of the two batches.
            if index in weighted and (index not in result.weighted or any(map(len, by_slot))):
                result.weighted[index] = feature, batch[feature.name], by_slot

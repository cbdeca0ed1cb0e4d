"""The mark on a batch whose processors have run, and the check that they were an engine's own."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from .._checks.names import listing
from ..batch import Batch
from .feature import Feature
from .request import same_bags


class Recipe:
    """How an engine prepares batches. Engines have the same one if they have the very same processors.

    A processor that is pickled becomes another object, so a token stands for the recipe in other processes.
    """

    def __init__(self, features: Sequence[Feature], skip_bad_ids: bool) -> None:
        self.token = os.urandom(16)
        self._features = features  # which keeps the processors alive, and so their ids unique
        self._names = tuple(feature.name for feature in features)
        self._steps = [
            (f.name, f.key, f.padding_id, tuple(map(id, f.processors)), f.length and (f.length, skip_bad_ids))
            for f in features
        ]

    def __reduce__(self) -> tuple[Any, ...]:
        return Recipe, ((), False), {"token": self.token}

    def equals(self, other: "Recipe") -> bool:
        return other.token == self.token or other._steps == self._steps

    def unwrap(self, prepared: Batch) -> Batch:
        """The bags of a prepared batch, without the mark, if this recipe prepared it."""
        if not self.equals(prepared._preparation.recipe):
            raise ValueError("this batch was prepared by an engine with other features or processors; prepare it again")
        if prepared.keys != self._names:
            raise ValueError(
                f"a prepared batch needs a key for each feature, but this one has {listing(prepared.keys)}"
            )
        return same_bags(prepared)


class LearnerInput(NamedTuple):
    """What a processor that can learn was given, for its backward pass."""

    features: list[int]  # one for each key of the batch
    place: int  # among their processors
    batch: Batch


class Preparation(NamedTuple):
    recipe: Recipe
    learner_inputs: list[LearnerInput] | None  # None once the batch has been changed or pickled

    def after_change(self) -> "Preparation":
        return self._replace(learner_inputs=None)

"""Prepared batches: bags whose processors have run, with a record of whose processors those were."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from .._checks import coerce
from .._checks.coerce import Array
from ..batch import Batch, picking
from ..batch.jagged import view_as
from .feature import Feature
from .request import outdatings

# By feature, the batch that each of its learning processors was given, in the order of its chain.
LearnerInputs = Mapping[str, Sequence[Batch]]


class Recipe:
    """How a model prepares batches. Two models prepare a feature alike if it has the very same processors in both.

    A processor that is pickled becomes another object, so a token stands for the recipe in other processes.
    """

    def __init__(self, features: Sequence[Feature], skip_bad_ids: bool) -> None:
        self.token = os.urandom(16)
        self._processors = [f.processors for f in features]  # kept alive, so that no other object gets their ids
        self.steps = {
            f.name: (f.key, f.padding_id, tuple(map(id, f.processors)), f.length and (f.length, skip_bad_ids))
            for f in features
        }

    def __reduce__(self) -> tuple[Any, ...]:
        return Recipe, ((), False), {"token": self.token}

    def moment(self) -> object:
        """A token that stays equal while this model's prepared batches are up to date. Take it before preparing."""
        return self, outdatings.value

    def agrees_with(self, other: "Recipe", names: Iterable[str]) -> bool:
        if other.token == self.token:
            return True
        return all(name in self.steps and self.steps[name] == other.steps.get(name) for name in names)


class Preparation(NamedTuple):
    recipe: Recipe
    learner_inputs: LearnerInputs | None  # None once the bags have changed and no longer follow from the inputs
    moment: object = None  # `Recipe.moment` at the time
    # By feature, the stamp of its Vocabulary. A batch that was joined from several has a mapping for each part.
    stamps: Sequence[Mapping[str, Any]] = ()
    stamp_of_sample: Array | None = None  # None unless there are several stamps

    def mark(self, bags: Batch) -> "PreparedBatch":
        prepared = view_as(PreparedBatch, bags)
        prepared.plain, prepared.preparation, prepared.reweighted = bags, self, None
        return prepared


class PreparedBatch(Batch):
    """The result of `Engine.prepare`. What is made from it stays prepared, or its rows would pass for raw ids."""

    __slots__ = ("plain", "preparation", "reweighted")
    plain: Batch  # the same bags
    preparation: Preparation
    reweighted: "PreparedBatch | None"  # the latest copy with newer learned weights

    def __init__(self, *arguments: Any, **options: Any) -> None:
        raise TypeError("only Engine.prepare makes a prepared batch; use Batch")

    def __rewrap__(self, result: Batch) -> Any:
        preparation = self.preparation._replace(learner_inputs=None)
        if preparation.stamp_of_sample is not None and result.size != self.size:
            preparation = preparation._replace(stamp_of_sample=None)  # each stamp then counts for every sample
        return preparation.mark(result)

    def replace(self, **arrays: Any) -> Any:
        return self.__rewrap__(self.plain.replace(**arrays))

    def keep(self, mask: ArrayLike) -> Any:
        return self.__rewrap__(self.plain.keep(mask))

    def take(self, samples: ArrayLike | slice) -> Self:
        bags, preparation = picking.take(self.plain, samples), self.preparation
        if preparation.learner_inputs:
            inputs = {
                # An input of another size is the one shared sample, which counts for any choice of samples.
                name: [given.take(samples) if given.size == self.size else given for given in each]
                for name, each in preparation.learner_inputs.items()
            }
            preparation = preparation._replace(learner_inputs=inputs)
        if preparation.stamp_of_sample is not None:
            places = samples if isinstance(samples, slice) else coerce.integers(samples, "samples").reshape(-1)
            preparation = preparation._replace(stamp_of_sample=preparation.stamp_of_sample[places])
        return preparation.mark(bags)  # type: ignore[return-value]

    def __concat_batches__(self, batches: Sequence[Batch]) -> "PreparedBatch":
        recipe, parts = self.preparation.recipe, list[PreparedBatch]()
        for index, batch in enumerate(batches):
            if not isinstance(batch, PreparedBatch):
                raise ValueError(f"batches[{index}] is not prepared, and others are; prepare them all, or none")
            if batch.keys != self.keys or not recipe.agrees_with(batch.preparation.recipe, self.keys):
                raise ValueError(f"batches[{index}] was prepared by an engine with other features or processors")
            parts.append(batch)
        bags = picking.concat([part.plain for part in parts])
        return Preparation(recipe, _joined_inputs(parts), None, *_joined_stamps(parts)).mark(bags)

    def __reduce__(self) -> tuple[Any, ...]:
        return Preparation.mark, (self.preparation._replace(moment=None), self.plain)


def _joined_inputs(parts: Sequence[PreparedBatch]) -> LearnerInputs | None:
    columns: dict[str, list[Sequence[Batch]]] = {}
    for part in parts:
        if part.preparation.learner_inputs is None:
            return None
        for name, each in part.preparation.learner_inputs.items():
            repeated = [given if given.size == part.size else given.take(np.zeros(part.size, int)) for given in each]
            columns.setdefault(name, []).append(repeated)
    return {name: [picking.concat(list(same)) for same in zip(*rows, strict=True)] for name, rows in columns.items()}


def _joined_stamps(parts: Sequence[PreparedBatch]) -> tuple[Sequence[Mapping[str, Any]], Array | None]:
    if all(
        part.preparation.stamp_of_sample is None and part.preparation.stamps == parts[0].preparation.stamps
        for part in parts
    ):
        return parts[0].preparation.stamps, None
    stamps, of_samples = list[Mapping[str, Any]](), []
    for part in parts:
        own = part.preparation.stamp_of_sample
        if own is None and len(part.preparation.stamps) > 1:
            return [stamp for part in parts for stamp in part.preparation.stamps], None
        of_samples.append(len(stamps) + (np.zeros(part.size, int) if own is None else own))
        stamps += part.preparation.stamps
    return stamps, np.concatenate(of_samples)

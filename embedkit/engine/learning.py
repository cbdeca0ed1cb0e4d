"""Keeps a prepared batch's weights in step with the processors that learn them.

Such processors end their chains, and change only weights. So a prepared batch keeps what they were given, and they
run on that again if their parameters may have changed since. A batch can then be prepared once and used for ever.
"""

from collections.abc import Sequence

from .._checks.errors import blaming
from .._native.runtime.forks import cached_property
from ..batch import Batch
from ..batch.jagged import with_keys_from
from ..plugins.members import can_learn
from .chains import place_of, run_checked, sequence_stage
from .feature import Feature
from .preparation import LearnerInputs, PreparedBatch, Recipe


def first_learner(feature: Feature) -> int:
    """The index where the feature's trailing run of processors with parameters begins."""
    place = len(feature.processors)
    while place and can_learn(processor := feature.processors[place - 1]):
        with blaming(place_of(processor, [feature.name])):
            if not processor.parameters():  # type: ignore[attr-defined]
                break
        place -= 1
    return place


class Reweighter:
    """Reruns the learning processors at the ends of a model's chains, to refresh a prepared batch's weights."""

    def __init__(self, features: Sequence[Feature], skip_bad_ids: bool, recipe: Recipe) -> None:
        self._features, self._skip_bad_ids, self._recipe = features, skip_bad_ids, recipe

    @cached_property
    def _ends(self) -> dict[str, tuple[Feature, int]]:
        firsts = ((feature, first_learner(feature)) for feature in self._features)
        return {feature.name: (feature, first) for feature, first in firsts if first < len(feature.processors)}

    def inputs_in(self, trace: Sequence[tuple[list[int], int, Batch]], names: Sequence[str]) -> LearnerInputs:
        """Copies of the learners' inputs, from a `Preparer`'s trace over the features with these names."""
        inputs: dict[str, list[Batch]] = {}
        for indexes, place, batch in trace:
            for name in (names[index] for index in indexes):
                if name in self._ends and place >= self._ends[name][1]:
                    inputs.setdefault(name, []).append(batch[name] if len(indexes) > 1 else batch.take(slice(None)))
        return inputs

    def up_to_date(self, prepared: PreparedBatch) -> PreparedBatch:
        """`prepared`, or a copy whose weights come from the parameters as they are now."""
        if not (earlier_inputs := prepared.preparation.learner_inputs):
            return prepared
        moment = self._recipe.moment()
        for candidate in (prepared, prepared.reweighted):
            if candidate is not None and candidate.preparation.moment == moment:
                return candidate
        inputs, results = dict[str, list[Batch]](), []
        for name, (batch, *_) in earlier_inputs.items():
            feature, first = self._ends[name]
            for place in range(first, len(feature.processors)):
                inputs.setdefault(name, []).append(batch)
                combined_key = name if place == 0 and isinstance(feature.key, tuple) else None
                batch = run_checked(feature.processors[place], batch, combined_key)
            results.append(batch if feature.pooling else sequence_stage([feature], self._skip_bad_ids).run(batch))
        # The copy is kept, so that a step sees the very weights that the lookup before it saw.
        preparation = prepared.preparation._replace(learner_inputs=inputs, moment=moment)
        copy = preparation.mark(with_keys_from(prepared.plain, results))
        prepared.reweighted = copy
        return copy

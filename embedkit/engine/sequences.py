"""A sequence as `length` pooled features, one for each slot, whose bags have one id or none."""

from collections.abc import Sequence

from .feature import Feature, changed
from .slots import Spreader


def as_pooled_features(features: Sequence[Feature]) -> tuple[list[Feature], Spreader | None]:
    """Features with the same output columns and no sequence, and a function that gives a batch their keys."""
    if all(feature.pooling is not None for feature in features):
        return list(features), None
    pooled, taken = [], {feature.name for feature in features}
    for feature in features:
        if feature.length is None:
            pooled.append(feature)
            continue
        slot = changed(feature, pooling="sum", length=None, pad="end")
        for place in range(feature.length):
            name = f"{feature.name}[{place}]"
            while name in taken:
                name += "'"
            taken.add(name)
            pooled.append(changed(slot, name=name))
    return pooled, Spreader(features, tuple(feature.name for feature in pooled))

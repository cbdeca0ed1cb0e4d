"""Which models depend on a table or a processor, so that one model does not change it behind another's back."""

import gc
from weakref import WeakSet, WeakValueDictionary

_claims = WeakValueDictionary[int, WeakSet[object]]()  # by the `id` of a thing, which its claimants keep alive


def claim(thing: object, model: object) -> WeakSet[object]:
    """Note that `model` depends on `thing`. The model must keep the result, which lives as long as any claimant."""
    claimants = _claims.setdefault(id(thing), WeakSet())
    claimants.add(model)
    return claimants


def has_claims() -> bool:
    return bool(_claims)


def _others(thing: object, model: object) -> bool:
    claimants = _claims.get(id(thing), ())
    return len(claimants) > (model in claimants)


def is_claimed_by_another(thing: object, model: object) -> bool:
    if not _others(thing, model):
        return False
    gc.collect()  # only before a refusal, which must not depend on when the collector last ran
    return _others(thing, model)

"""Processors whose state can change: copying one, noticing a change, and putting a new state in place."""

import threading
import zlib
from collections.abc import Sequence
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np

from .._checks.coerce import Array
from ..plugins.members import can_learn, member, parameters_of
from ..plugins.protocols import ProcessorState, label
from ..plugins.registry import make_processor
from ..processors.id_mapping import IdMapping
from ..tables.held import Action
from .feature import Feature

_LOCKS = type(threading.Lock()), type(threading.RLock())


def by_place(features: Sequence[Feature]) -> dict[str, Any]:
    """Each feature's processors, by the names that deltas and state dicts use."""
    return {f"processors.{f.name}.{place}": its for f in features for place, its in enumerate(f.processors)}


def parameters(features: Sequence[Feature]) -> dict[str, Array]:
    return {
        f"{place}.{name}": values
        for place, processor in by_place(features).items()
        for name, values in parameters_of(processor).items()
    }


def observes(processor: object) -> bool:
    return member(processor, "observe") is not None


def copied(processor: Any, memo: dict[int, Any]) -> Any:
    """A deep copy, if the processor has a state. The copy shares its locks, which cannot be copied."""
    if not (
        hasattr(processor, "state") or hasattr(processor, "with_ids") or can_learn(processor) or observes(processor)
    ):
        return processor
    memo |= {id(value): value for value in getattr(processor, "__dict__", {}).values() if isinstance(value, _LOCKS)}
    return deepcopy(processor, memo)


def becoming(target: object, source: object) -> list[Action]:
    """The actions that give `target` the attributes of `source`, so that all who hold `target` see the change."""
    if not isinstance(target, type(source)):
        raise ValueError(f"a {label(target)} cannot take the state of a {label(source)}")
    state: Any = object.__getstate__(source)
    slots = state[1] if isinstance(state, tuple) else {}
    attributes = {"__dict__": vars(source)} if hasattr(source, "__dict__") else {}
    if attributes and type(target) is not type(source):  # a subclass keeps the attributes that it has added
        attributes = {"__dict__": vars(target) | vars(source)}
    return [partial(object.__setattr__, target, name, value) for name, value in (slots | attributes).items()]


def rebuilt(state: ProcessorState) -> Any:
    return make_processor(state.name, **state.options, **state.arrays)


def fingerprint(processor: Any) -> int:
    if parameters_of(processor):  # they are tracked on their own, and sent without the rest
        processor = copied(processor, {})
        for values in parameters_of(processor).values():
            values[...] = 0
    name, options, arrays = processor.state()
    arrays = {key: np.asarray(array) for key, array in arrays.items()}
    shapes = [(key, array.dtype.str, array.shape) for key, array in arrays.items()]
    crc = zlib.crc32(ascii((name, sorted(options.items()), shapes)).encode())
    for array in arrays.values():
        crc = zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, crc)
    return crc


def fingerprints(features: Sequence[Feature]) -> dict[str, int]:
    """By place, a checksum of each processor's `state()`. Id maps are left out, since their changes are tracked."""
    known, found = dict[int, int](), {}
    for place, processor in by_place(features).items():
        if hasattr(processor, "state") and not isinstance(processor, IdMapping):
            try:
                found[place] = known[id(processor)] = known.get(id(processor)) or fingerprint(processor)
            except (ValueError, TypeError, NotImplementedError):  # one that cannot be saved can still be used
                continue
    return found

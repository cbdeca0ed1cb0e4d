"""Reads what a processor says about itself. Every member is optional, and docs/plugins.md describes them all.

The built-in processors speak through these members too, so the engine never needs to know a processor's class.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from .._checks import require
from .._checks.brevity import shown
from .._checks.coerce import Array
from .._checks.errors import blaming
from ..batch import Batch
from ..batch.jagged import kind_codes
from ..batch.kinds import reject_kind
from .protocols import Processor, label

if TYPE_CHECKING:
    from ..engine.feature import Feature

KINDS = ("id", "text", "number")
FLAGS = ("pure", "keeps_ids", "keeps_small_ids")
METHODS = ("ids_of", "index_arrays", "known_mask", "observe", "row_mask", "with_ids")


def _owner(cls: type, name: str) -> type | None:
    return next((owner for owner in cls.__mro__ if name in vars(owner)), None)


@lru_cache(maxsize=1024)
def _describes(cls: Any, name: str, method: str = "__call__") -> bool:
    """Whether the class has the member `name`, and has not replaced the `method` that came with that member."""
    if (owner := _owner(cls, name)) is None:
        return False
    described = _owner(owner, method)
    if described is None or getattr(vars(described)[method], "__isabstractmethod__", False):
        return True
    return described is _owner(cls, method)


def member(processor: object, name: str) -> Any:
    """The member, or None. A subclass that replaces `__call__` inherits none, since they describe the old one."""
    if name in getattr(processor, "__dict__", ()):
        return getattr(processor, name)
    return getattr(processor, name, None) if _describes(type(processor), name) else None  # type: ignore[arg-type]


def merges(processor: object) -> bool:
    """Whether its class can run several instances as one. A merged processor might miss what one of them observes."""
    if member(processor, "observe") is not None:
        return False
    return _describes(type(processor), "merged") and callable(getattr(type(processor), "merged", None))  # type: ignore[arg-type]


def can_train(backend: object) -> bool:
    """A subclass that replaces `compile` may read copies of the tables, so it must restate `compile_training`."""
    if _owner(type(backend), "compile_training") is None:
        return hasattr(backend, "compile_training")
    return _describes(type(backend), "compile_training", "compile")  # type: ignore[arg-type]


def can_learn(processor: object) -> bool:
    return hasattr(processor, "parameters") and hasattr(processor, "backward")


def parameters_of(processor: Any) -> dict[str, Array]:
    parameters = dict(processor.parameters()) if can_learn(processor) else {}
    for name, values in parameters.items():
        if not (isinstance(values, np.ndarray) and values.dtype == np.float32 and values.flags.carray):
            raise ValueError(f"its parameter {shown(name)} must be a writable, contiguous float32 array")
    return parameters


def is_vocabulary(processor: object) -> bool:
    """Whether it maps raw ids to rows, and can tell which ids it does not know."""
    return callable(getattr(processor, "known_mask", None))


def known_mask(processor: Any, batch: Batch) -> Array:
    mask = np.asarray(processor.known_mask(batch))
    if mask.shape != batch.ids.shape or (mask.dtype != bool and mask.size):
        raise ValueError(
            f"known_mask must return {len(batch.ids)} booleans, one for each id, not {mask.dtype} of shape {mask.shape}"
        )
    return mask.astype(bool, copy=False)


def row_mask(processor: object, table_rows: int) -> Array:
    """Which rows stand for ids. Without a `row_mask`, all of the processor's rows do, or else all of the table's."""
    if (method := member(processor, "row_mask")) is None:
        stated = member(processor, "table_rows")
        return np.ones(table_rows if stated is None else stated, bool)
    mask = np.asarray(method())
    if mask.dtype != bool or mask.ndim != 1:
        raise ValueError(f"it must return 1-D booleans, not {mask.dtype} of shape {mask.shape}")
    return mask


def known_ids(vocabulary: Any, batch: Batch) -> Array:
    """`known_mask` outside a chain, for a batch of one key. A vocabulary that has ids refuses the wrong kind."""
    if member(vocabulary, "known_mask") is None:
        raise ValueError(f"{label(vocabulary)} has its own __call__, so it is not known which ids it lacks")
    with blaming(f"processor {label(vocabulary)}"):
        kinds = stated_kinds(vocabulary) or KINDS
        if len(batch.ids) and member(vocabulary, "table_rows") != 0 and batch.kinds[batch.keys[0]] not in kinds:
            reject_kind(batch.keys[0], (kind_codes(batch) or b"\0")[0], label(vocabulary))
        return known_mask(vocabulary, batch)


def check_members(processor: object) -> None:
    """Raise for a member of the wrong type. What a method returns is checked where it is called."""
    for name in FLAGS:
        if (flag := member(processor, name)) is not None and not isinstance(flag, bool | np.bool_):
            raise TypeError(f"{name} must be True or False, not {shown(flag)}")
    for name in METHODS:
        if (method := member(processor, name)) is not None and not callable(method):
            raise TypeError(f"{name} must be a method, not {shown(method)}")
    if (rows := member(processor, "table_rows")) is not None:
        require.whole_number(rows, "table_rows", high=2**64)
    if member(processor, "with_ids") is not None and member(processor, "known_mask") is None:
        raise TypeError("with_ids needs known_mask, which tells the new ids from the known ones")
    if (taken := member(processor, "takes_kinds")) is not None:
        for kinds in taken.values() if isinstance(taken, Mapping) else [taken]:
            if not (isinstance(kinds, tuple | list | set | frozenset) and kinds and all(k in KINDS for k in kinds)):
                raise TypeError(f"takes_kinds must be a tuple with some of {KINDS}, not {shown(kinds)}")


def stated_kinds(processor: object, key: str | None = None) -> frozenset[str] | None:
    """The processor's `takes_kinds` for this key.

    A processor that combines keys may give `{key: kinds}`, where the key None stands for all other keys.
    """
    kinds = member(processor, "takes_kinds")
    if isinstance(kinds, Mapping):
        kinds = kinds.get(key, kinds.get(None))
    return None if kinds is None else frozenset(kinds)


def kinds_taken(chain: Iterable[Processor], key: str | None = None) -> frozenset[str] | None:
    """What a key may hold to pass `chain` and name rows, or None if a processor does not say."""
    for processor in chain:
        if (kinds := stated_kinds(processor, key)) is not None:
            return kinds
        if not member(processor, "keeps_ids"):
            return None
    return frozenset({"id"})


def takes_numbers(chain: Sequence[Processor], key: str) -> bool:
    """Whether a column of floats is to be read as numbers, and not as whole ids."""
    return any("number" in (stated_kinds(one, key) or ()) for one in chain)


def kinds_of_keys(features: Iterable["Feature"]) -> dict[str, str]:
    """How to read each key from text, where the model settles it: as "id", "text" or "number"."""
    demands: dict[str, list[frozenset[str]]] = {}
    for feature in features:
        for key in feature.keys:
            kinds = kinds_taken(feature.processors, key) or frozenset(KINDS)
            if len(feature.keys) > 1 and stated_kinds(feature.processors[0], key) is None:
                kinds -= {"number"}  # one of the keys is likely to hold ids, which a float64 would round
            demands.setdefault(key, []).append(kinds)
    settled = {}
    for key, each in demands.items():
        # Where features disagree, one of them will refuse the column with the proper message.
        common = frozenset.intersection(*each) or min(each, key=lambda kinds: (len(kinds), "id" not in kinds))
        if common == {"id", "number"}:
            settled[key] = "number"
        elif len(common) == 1:
            settled[key] = next(iter(common))
    return settled


def rows_needed(chain: Iterable[Processor]) -> int | None:
    """The rows that a table needs for every id that `chain` can return, or None if that is not known."""
    needed = None
    for processor in chain:
        rows = member(processor, "table_rows")
        if rows is None:
            needed = needed if member(processor, "keeps_ids") else None
        elif needed is None or not member(processor, "keeps_small_ids"):
            needed = int(rows)
        else:
            needed = min(needed, int(rows))
    return needed

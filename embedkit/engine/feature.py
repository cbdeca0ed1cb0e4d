"""Features: which key of a batch is pooled from which table, and how."""

from collections.abc import Callable, Iterable, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any, NamedTuple

from .._checks import require
from .._checks.brevity import shown
from .._checks.errors import blaming
from ..batch import Batch
from ..tables.table import Table

LONGEST_SEQUENCE = 16_384


class Padding(NamedTuple):
    bits: int
    is_text: bool  # text is padding only in a key of text, and an integer only in the other kinds of key


def _check_combining(key: str | tuple[str, ...], processors: Sequence[object]) -> None:
    """A processor may say whether it `combines_keys`. One that does not say is checked when it runs."""
    several = isinstance(key, tuple)
    if several and not (processors and getattr(processors[0], "combines_keys", True)):
        raise ValueError("it reads a tuple of keys, so its first processor must combine them into one, as Cross does")
    for processor in processors[several:]:
        if getattr(processor, "combines_keys", False):
            raise ValueError(
                f"{shown(processor)} combines keys, so it must come first, and key must be a tuple of them"
            )


def _checked_padding(padding_id: object, processors: Sequence[object]) -> int | str | None:
    if not isinstance(padding_id, str):
        return require.padding(padding_id)
    if not processors:
        raise TypeError(f"padding_id is the text {shown(padding_id)}, but without a processor its key holds integers")
    _hash_of(padding_id)  # refuses a lone surrogate
    return str.__str__(padding_id)


def _hash_of(text: str) -> int:
    return int(Batch.from_lists({"padding_id": [text]}).ids[0])


@dataclass(frozen=True, init=False, repr=False, eq=False)
class Feature:
    """One block of an engine's output columns.

    Args:
        name: Unique within an engine.
        table: Whose rows it pools. Features may share one.
        pooling: "sum", "mean" or "max"; or None for a sequence, which is `length` rows side by side.
        key: The batch's key that it reads; by default, its own name. With a tuple of keys, the first
            processor combines them into one.
        processors: Functions from `Batch` to `Batch`, which run in order.
        padding_id: Ids equal to this are left out, before any processor. For a key of text, it is a string.
        length: Of a sequence.
        pad: Whether a short sequence has its zeros at the "end" or the "start".

    Example:
        >>> table, last_two = ek.Table("items", [[1.0], [2.0]]), ek.processors.Truncate(2, keep="last")
        >>> recent = ek.Feature("recent", table, key="seen", pooling=None, length=2, processors=[last_two])
        >>> ek.Engine([recent]).lookup({"seen": [[0, 1, 0], [1]]}).tolist()
        [[2.0, 1.0], [2.0, 0.0]]
    """

    name: str
    table: Table
    pooling: str | None
    key: str | tuple[str, ...]
    processors: tuple[Callable[[Batch], Batch], ...]
    padding_id: int | str | None
    # Pickles from before there were sequences lack these.
    length: int | None = None
    pad: str = "end"

    def __init__(
        self,
        name: str,
        table: Table,
        *,
        pooling: str | None = "sum",
        key: str | Sequence[str] | None = None,
        processors: Iterable[Callable[[Batch], Batch]] = (),
        padding_id: int | str | None = None,
        length: int | None = None,
        pad: str = "end",
    ) -> None:
        name = require.name(name, "a feature's name")
        with blaming(f"feature {name!r}"):
            if not isinstance(table, Table):
                raise TypeError(f"table must be a Table, not {type(table).__name__}; wrap it with Table(name, data)")
            if isinstance(processors, str) or not isinstance(processors, Iterable):
                raise TypeError(f"processors must be a list, such as [{shown(processors)}]")
            processors = tuple(require.ordered(processors, "processors"))
            for processor in processors:
                if not callable(processor) or isinstance(processor, type):
                    raise TypeError(
                        f"{shown(processor)} is not a processor; pass a function, an instance or make_processor(name)"
                    )
            key = (
                name
                if key is None
                else require.keys(key)
                if isinstance(key, list | tuple)
                else require.name(key, "key")
            )
            _check_combining(key, processors)
            if pooling is not None and (length is not None or pad != "end"):
                raise ValueError(f"length and pad are for sequences, which have pooling=None, not {shown(pooling)}")
            if pooling is None and length is None:
                raise ValueError("pooling=None makes a sequence, which needs a length")
            vars(self).update(
                name=name,
                table=table,
                pooling=None if pooling is None else require.choice(pooling, require.POOLINGS, "pooling"),
                key=key,
                processors=processors,
                padding_id=_checked_padding(padding_id, processors),
                length=None if length is None else require.whole_number(length, "length", 1, LONGEST_SEQUENCE),
                pad=require.choice(pad, ("end", "start"), "pad"),
            )

    @property
    def keys(self) -> tuple[str, ...]:
        """The keys that it reads: `key`, always as a tuple."""
        return (self.key,) if isinstance(self.key, str) else self.key

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _accepted=True)

    def __repr__(self) -> str:
        extras = [
            f", length={self.length}" if self.length else "",
            f", pad={self.pad!r}" if self.pad != "end" else "",
            f", key={self.key!r}" if self.key != self.name else "",
            f", processors={list(self.processors)}" if self.processors else "",
            f", padding_id={self.padding_id!r}" if self.padding_id is not None else "",
        ]
        return f"Feature({self.name!r}, {self.table!r}, pooling={self.pooling!r}{''.join(extras)})"


def is_accepted(feature: Feature) -> bool:
    """Whether it is a copy, or from a file or a pickle. Releases up to 0.2.0 stored some that a new engine refuses."""
    return "_accepted" in vars(feature)


def padding_of(feature: Feature) -> Padding | None:
    """The feature's `padding_id` as a batch holds it."""
    if isinstance(feature.padding_id, str):
        return Padding(_hash_of(feature.padding_id), is_text=True)
    return None if feature.padding_id is None else Padding(feature.padding_id, is_text=False)


def row_padding(feature: Feature) -> int | None:
    """The padding id that a backend leaves out. Text padding is removed before the backend runs."""
    return None if isinstance(feature.padding_id, str) else feature.padding_id


def changed(feature: Feature, **fields: Any) -> Feature:
    """An unchecked copy with other fields. `dataclasses.replace` would pass them all to a subclass's `__init__`."""
    result = copy(feature)
    vars(result).update(fields)
    return result


def tables_of(features: Sequence[Feature]) -> dict[str, Table]:
    """The tables by name, if these features can be one engine's."""
    if not features:
        raise ValueError("an engine needs at least one feature")
    tables: dict[str, Table] = {}
    for feature in require.by_name(features, Feature, "features", "; use key= to read one key twice").values():
        if tables.setdefault(feature.table.name, feature.table) is not feature.table:
            raise ValueError(f"feature {shown(feature.name)} brings a second table named {shown(feature.table.name)}")
    return tables

"""Checks on names, numbers and options. Each returns the value that passed."""

import math
import operator
from collections.abc import Collection, Iterable, Mapping
from numbers import Real
from typing import Any

import numpy as np

from .brevity import shortened, shown
from .names import listing, suggestion

POOLINGS = ("sum", "mean", "max")


def _listed(options: Iterable[str]) -> str:
    return shortened(", ".join(options), 800)


def choice(value: object, options: Collection[str], what: str) -> str:
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{what} must be one of {_listed(map(repr, options))}, not {shown(value)}")
    return value


def typed(value: Any, kind: Any, what: str) -> Any:
    """A value from a file, if it is of `kind`."""
    if not isinstance(value, kind) or (isinstance(value, bool) and kind is not bool):
        raise ValueError(
            f"{what} must be of type {kind.__name__ if isinstance(kind, type) else kind}, not {shown(value)}"
        )
    return value


def section(value: object, kinds: Mapping[str, Any], what: str, required: Iterable[str] = ()) -> Mapping[str, Any]:
    """A mapping from a file, if each of its entries is among `kinds` and of that kind, and none is missing."""
    if not isinstance(value, Mapping):
        raise ValueError(f"{what} must be a section with some of {_listed(kinds)}, not {shown(value)}")
    for entry, content in value.items():
        if entry not in kinds:
            raise ValueError(
                f"unknown entry {shown(entry)}{suggestion(entry, kinds)} in {what}; the entries are {_listed(kinds)}"
            )
        typed(content, kinds[entry], f"the entry {shown(entry)} of {what}")
    for entry in required:
        if entry not in value:
            raise ValueError(f"the entry {shown(entry)} is missing from {what}")
    return value


def as_integer(value: Any) -> int | None:
    """`value` as an int, or None if it is not one integer. Every array has `__index__`, so only calling it tells."""
    try:
        return None if isinstance(value, bool | np.bool_) else operator.index(value)
    except TypeError:
        return None


def whole_number(value: Any, what: str, low: int = 0, high: int = 2**63 - 1) -> int:
    if (integer := as_integer(value)) is None:
        raise TypeError(f"{what} must be an integer, not {shown(value)}")
    if not low <= integer <= high:
        raise ValueError(f"{what} must be from {low} to {high}, not {shown(integer)}")
    return integer


def as_float(value: Any) -> float:
    """`float(value)`, except that an integer beyond the largest float is infinite, for a range check to refuse."""
    try:
        return float(value)
    except OverflowError:
        return -math.inf if value < 0 else math.inf


def number(value: object, what: str) -> float:
    if type(value) is not float and (isinstance(value, bool) or not isinstance(value, Real)):
        raise TypeError(f"{what} must be a number, not {shown(value)}")
    return as_float(value)


def padding(value: Any) -> int | None:
    """Ids are compared by their 64 bits, so one from 2**63 up is returned as its negative twin."""
    return None if value is None else (whole_number(value, "padding_id", -(2**63), 2**64 - 1) + 2**63) % 2**64 - 2**63


def name(value: object, what: str) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{what} must be a string, not {type(value).__name__}")
    if not value:
        raise ValueError(f"{what} must not be empty")
    return str.__str__(value)  # not str(), which gives an enum member's name


def by_name(items: Iterable[Any], kind: type[Any], what: str, advice: str = "") -> dict[str, Any]:
    """The items by name, if all are of `kind` and no name repeats."""
    named: dict[str, Any] = {}
    for index, item in enumerate(items):
        if not isinstance(item, kind):
            raise TypeError(f"{what}[{index}] is a {type(item).__name__}, not a {kind.__name__}")
        if item.name in named:
            raise ValueError(f"{what}[{index}] repeats the name {shown(item.name)}{advice}")
        named[item.name] = item
    return named


def ordered(items: Any, what: str) -> Any:
    """`items`, unless it is a set of several, whose order changes from one process to the next."""
    if isinstance(items, set | frozenset) and len(items) > 1:
        raise TypeError(f"{what} must be a list, not a set, which has no order")
    return items


def table_names(by_table: Mapping[str, Any], tables: Collection[str]) -> Mapping[str, Any]:
    """A setting given as {table: value}, if it names only these tables."""
    for name in by_table:
        if name not in tables:
            raise ValueError(f"there is no table {shown(name)}; the tables are {listing(tables, near=name)}")
    return by_table


def weight_columns(weights: Any) -> dict[str, str]:
    try:
        return dict(weights or {})
    except (TypeError, ValueError):
        raise TypeError(f"weights must be {{key: the name of its weights' column}}, not {shown(weights)}") from None


def keys(value: Any) -> tuple[str, ...]:
    if isinstance(value, str | set | frozenset):
        raise TypeError(f"keys must be a list of names, in the order of the bags, not {shown(value)}")
    names = tuple(name(key, f"keys[{i}]") for i, key in enumerate(value))
    if not names:
        raise ValueError("a batch needs at least one key")
    if len(set(names)) < len(names):
        first_places: dict[str, int] = {}
        i = next(i for i, key in enumerate(names) if first_places.setdefault(key, i) != i)
        raise ValueError(f"keys[{i}] repeats {shown(names[i])}, which is also keys[{names.index(names[i])}]")
    return names

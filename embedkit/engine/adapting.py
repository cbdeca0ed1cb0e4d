"""Gives a backend its features in the form that it takes: pooled, and in the formats that it lists."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .._checks.brevity import shown
from ..batch import Batch
from ..plugins.protocols import Backend, label
from ..tables.formats import COMPACT, FORMATS, INT8
from .chains import after_chains
from .feature import Feature, changed, tables_of
from .sequences import as_pooled_features
from .slots import Spreader


def in_known_formats(features: Sequence[Feature], backend: Backend) -> Sequence[Feature]:
    """The features, with an exact int8 copy of each int8_compact table if the backend's list lacks that format."""
    known, tables = getattr(backend, "formats", FORMATS), tables_of(features)
    copies = {}
    for name, table in tables.items():
        if table.format in known:
            continue
        if table.format != COMPACT.name or INT8.name not in known:
            raise ValueError(
                f"table {shown(name)} is {table.format}, but the backend {label(backend)} takes only {', '.join(known)}"
            )
        copies[name] = table.astype(INT8.name)
    return [changed(f, table=copies[f.table.name]) if f.table.name in copies else f for f in features]


def as_backend_features(backend: Backend, features: Sequence[Feature]) -> tuple[list[Feature], Spreader | None]:
    """The features as this backend gets them, and the function that gives a prepared batch their keys, if needed."""
    return as_pooled_features(in_known_formats(after_chains(features), backend))


class Compiled(NamedTuple):
    lookup: Callable[[Batch, Any], int]
    out_types: tuple[type, ...]  # the types that `lookup` accepts for `out`, besides NumPy arrays
    # A collective backend's way to make several lookups in one call, since other ranks may have only one to make.
    together: Callable[[Sequence[tuple[Batch, Any]]], int] | None


def compile_for(backend: Backend, features: Sequence[Feature], bad_ids: str, threads: int | None) -> Compiled:
    """The backend's functions for prepared batches of these features."""
    pooled, spread = as_backend_features(backend, features)
    lookup = backend.compile(tuple(pooled), bad_ids=bad_ids, threads=threads)
    out_types, together = tuple(getattr(lookup, "out_types", ())), getattr(lookup, "__together__", None)
    if spread is None:
        return Compiled(lookup, out_types, together)
    return Compiled(
        lambda batch, out: lookup(spread(batch), out),
        out_types,
        None if together is None else lambda pairs: together([(spread(batch), out) for batch, out in pairs]),
    )

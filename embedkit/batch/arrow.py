"""Other libraries' tables, and the names of their columns. No such library is imported before it is used."""

import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache
from importlib import import_module
from typing import Any, Protocol

from .._checks.brevity import shown
from .._checks.names import listing


class _Stream(Protocol):
    def __arrow_c_stream__(self, requested_schema: Any = None) -> object: ...


class _Records(Protocol):
    def __arrow_c_array__(self, requested_schema: Any = None) -> object: ...


Frame = _Stream | _Records | Mapping[str, Any]  # the tables of pyarrow, Polars and pandas, or columns by name


def pyarrow(module: str = "") -> Any:
    try:
        return import_module("pyarrow" + module)
    except ImportError as error:
        raise ImportError("Arrow and Parquet input needs pyarrow: pip install pyarrow") from error


def require_columns(wanted: Sequence[str], present: Sequence[str]) -> None:
    counts = Counter(present)
    for name in wanted:
        if (count := counts[name]) != 1:
            fault = f"are {count} columns" if count else "is no column"
            raise ValueError(f"there {fault} {shown(name)} among {listing(present, near=name)}")


@lru_cache(maxsize=256)
def _is_subclass(kind: type, library: str, names: tuple[str, ...]) -> bool:
    module = sys.modules.get(library)
    return module is not None and issubclass(kind, tuple(getattr(module, name) for name in names))


def is_a(source: Any, library: str, *names: str) -> bool:
    """Whether `source` is of one of a library's classes, without importing the library."""
    return _is_subclass(type(source), library, names)  # type: ignore[arg-type]


def exports_arrow(source: Any) -> bool:
    return hasattr(source, "__arrow_c_stream__") or hasattr(source, "__arrow_c_array__")

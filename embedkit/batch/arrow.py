"""Tables that speak Arrow, and the names of their columns. pyarrow is imported on use."""

import sys
from collections import Counter
from collections.abc import Mapping, Sequence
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


def is_a(source: Any, library: str, *names: str) -> bool:
    """Whether `source` is of one of a library's classes, without importing the library."""
    module = sys.modules.get(library)
    return module is not None and isinstance(source, tuple(getattr(module, name) for name in names))


def exports_arrow(source: Any) -> bool:
    return hasattr(source, "__arrow_c_stream__") or hasattr(source, "__arrow_c_array__")


def is_table(source: Any) -> bool:
    return is_a(source, "pandas", "DataFrame") or exports_arrow(source)


def with_named_columns(source: Any) -> tuple[Any, Sequence[str]]:
    """A table and the names of its columns. A stream, which can be read only once, is read here."""
    if is_a(source, "pandas", "DataFrame") or is_a(source, "polars", "DataFrame"):
        return source, list(source.columns)
    if not is_table(source):
        raise TypeError(f"expected an Arrow table or a data frame, not {type(source).__name__}")
    table = source if isinstance(source, pyarrow().Table | pyarrow().RecordBatch) else pyarrow().table(source)
    return table, table.column_names


def whole_decimals(values: Any) -> Any:
    """Decimals as int64, or as uint64 if they need it. `ArrowInvalid` says that neither holds them."""
    pa, largest = pyarrow(), pyarrow(".compute").max(values).as_py()
    return values.cast(pa.uint64() if (largest or 0) >= 2**63 else pa.int64())

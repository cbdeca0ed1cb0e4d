"""Arrow's extension types, whose stored values need not be what they mean: January 2024 is stored as 648."""

import json
from typing import Any, NoReturn

from .brevity import shown

_MEAN_THEIR_STORAGE = ("arrow.json", "arrow.fixed_shape_tensor")
# Reading a UUID as either form would silently miss every row of a model that was made with the other.
UUID_ADVICE = "convert UUIDs to what the model was made with: text, as str(u) gives, or 16 bytes, as u.bytes gives"
_ADVICE = {
    "arrow.uuid": UUID_ADVICE,
    "pandas.period": "convert the periods to times with .dt.to_timestamp()",
}


def reject_extension(name: str, what: str) -> NoReturn:
    advice = _ADVICE.get(name, "convert it to integers, floats or text")
    raise TypeError(f"{what} has the extension type {shown(name)}; {advice}")


def _check_name(name: str | None, what: str) -> None:
    if name is not None and name not in _MEAN_THEIR_STORAGE:
        reject_extension(name, what)


def check_exported(name: str, metadata: str | None) -> None:
    """Raise unless a field that was exported with this extension's name and metadata means its stored values."""
    _check_name(name, "it")
    if name == "arrow.fixed_shape_tensor" and (dimensions := len(json.loads(metadata or "{}").get("shape", ()))) > 1:
        raise TypeError(f"it holds tensors of {dimensions} dimensions, but a bag has one")


def check_field(field: Any, what: str) -> None:
    """An extension type that pyarrow does not know shows only in the metadata of its field."""
    if (name := (field.metadata or {}).get(b"ARROW:extension:name")) is not None:
        _check_name(name.decode(errors="replace"), what)
    check_type(field.type, what)


def check_type(kind: Any, what: str) -> None:
    """Raise if an unknown extension type is anywhere in this pyarrow type."""
    if hasattr(kind, "extension_name"):
        _check_name(kind.extension_name, what)
        check_type(kind.storage_type, what)
    elif hasattr(kind, "index_type"):
        check_type(kind.value_type, what)
    else:
        for place in range(kind.num_fields):
            check_field(kind.field(place), what)


def check_column(column: Any, what: str) -> None:
    """Raise if a column of pyarrow, pandas or Polars has an unknown extension type. NumPy would take its storage."""
    dtype = getattr(column, "dtype", None)
    dtype = getattr(getattr(dtype, "categories", None), "dtype", dtype)
    while hasattr(dtype, "inner"):  # Polars' lists
        dtype = dtype.inner  # type: ignore[union-attr]
    if hasattr(dtype, "ext_name"):
        _check_name(dtype.ext_name(), what)  # type: ignore[union-attr]
    kind = getattr(column, "type", None) if dtype is None else getattr(dtype, "pyarrow_dtype", None)
    if hasattr(kind, "num_fields"):
        check_type(kind, what)

"""Takes columns out of pandas, Polars and other libraries' containers, for one of the two readers.

A source is a pyarrow array, which `arrow_arrays` reads, or else a Python list or NumPy array, which `lists` reads.
"""

import sys
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from .._checks import extensions, require
from .._checks.brevity import shown, shown_type
from . import objects
from .arrow import exports_arrow, is_a, pyarrow, require_columns, with_named_columns
from .arrow_arrays import is_array


def _holds_objects(value: Any) -> bool:
    """Whether this is an array or a pandas Series of Python objects or of text."""
    return getattr(getattr(value, "dtype", None), "kind", None) in ("O", "U", "S", "T")


def _is_pandas(column: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(
        column, pandas.Series | pandas.Index | pandas.api.extensions.ExtensionArray
    )


def _check_pandas(column: Any, what: str) -> None:
    """Refuse periods, intervals and other packages' dtypes, which may hand pyarrow their storage."""
    pandas, dtype = sys.modules["pandas"], column.dtype
    dtype = dtype.categories.dtype if isinstance(dtype, pandas.CategoricalDtype) else dtype
    if isinstance(dtype, pandas.PeriodDtype):
        extensions.reject_extension("pandas.period", what)
    is_own = type(dtype).__module__.partition(".")[0] == "pandas" and not isinstance(dtype, pandas.IntervalDtype)
    if not is_own and not isinstance(dtype, np.dtype | pandas.ArrowDtype):
        extensions.reject_extension(str(dtype), what)
    extensions.check_column(column, what)


def _from_pandas(series: Any, what: str) -> Any:
    """The source of a pandas column. NaN counts as null, as it does in pandas."""
    pa = pyarrow()
    _check_pandas(series, what)
    if is_a(series.dtype, "pandas", "SparseDtype"):
        series = series.sparse.to_dense()
    if not isinstance(series.dtype, np.dtype) or not _holds_objects(series):
        try:
            return pa.array(series, from_pandas=True)
        except (pa.ArrowException, OverflowError):  # such as long doubles, or categories of several types
            series = series.astype(object)
    cells = series.to_numpy(object)
    array = objects.to_arrow(cells, what, nan_is_null=True)
    if array is not None:
        return array
    return [None if is_null else cell for cell, is_null in zip(cells, series.isna(), strict=True)]


def _from_pandas_alone(column: Any, what: str, nan_is_null: bool) -> Any:
    """A Series, an Index or an array outside a frame needs pyarrow only where NumPy would lose its meaning."""
    pandas = sys.modules["pandas"]
    if isinstance(column, pandas.MultiIndex):
        return column.tolist()
    _check_pandas(column, what)
    series, dtype = pandas.Series(column, dtype=column.dtype, copy=False), column.dtype
    if isinstance(series.dtype, np.dtype):
        needs_arrow = dtype.kind == "M" or (dtype.kind == "f" and nan_is_null and series.hasnans)
    else:
        needs_arrow = isinstance(column, pandas.Series) or isinstance(dtype, pandas.ArrowDtype) or series.hasnans
    if needs_arrow:
        return _from_pandas(series, what)
    values = series.to_numpy()
    return values.tolist() if _holds_objects(values) else values


def _exportable(series: Any, what: str) -> Any:
    """A Polars series in a type that reaches pyarrow with its meaning. Arrow has no 128-bit integers."""
    polars, leaf, depth = sys.modules["polars"], series.dtype, 0
    while hasattr(leaf, "inner"):
        leaf, depth = leaf.inner, depth + 1
    if leaf.is_nested() or depth > 1:
        kind = shown_type(series.dtype)
        raise TypeError(f"{what} holds {kind}, not text, numbers or lists of numbers or text")
    if isinstance(series.dtype, polars.Array) and not leaf.is_numeric():
        return series.cast(polars.List(leaf))  # Polars 1.3 exports an Array of dates or enums as their codes
    if str(leaf) not in ("Int128", "UInt128"):
        return series
    for narrow in (polars.Int64, polars.UInt64):
        try:
            return series.cast(polars.List(narrow) if depth else narrow)
        except polars.exceptions.InvalidOperationError:
            continue
    raise ValueError(f"{what}: its {leaf} values must be all within int64 or all within uint64; cast it to String")


def _from_polars(columns: Sequence[Any], places: Sequence[str]) -> list[Any]:
    """Sources from equally long series. Arrow would get the addresses of an `Object` column's values."""
    pa, polars = pyarrow(), sys.modules["polars"]
    typed = {}
    for series, what in zip(columns, places, strict=True):
        extensions.check_column(series, what)
        if series.dtype != polars.Object:
            typed[series.name] = _exportable(series, what)
    frame = polars.DataFrame(typed)
    # Polars holds text as views, which pyarrow 15 lacks. `to_arrow` copies it to plain strings.
    arrays = iter((pa.table(frame) if hasattr(pa, "string_view") else frame.to_arrow()).columns)
    return [next(arrays) if series.name in typed else series.to_list() for series in columns]


def _from_exporter(column: Any, what: str) -> Any:
    pa = pyarrow()
    if hasattr(column, "__arrow_c_schema__"):
        extensions.check_field(pa.field(column), what)
    return pa.chunked_array(column) if hasattr(column, "__arrow_c_stream__") else pa.array(column)


def of_column(column: Any, what: str, *, nan_is_null: bool = False) -> Any:
    """The source of a column that stands alone, as in a dict."""
    is_numeric = type(column) is np.ndarray and column.ndim > 0 and not _holds_objects(column)
    if type(column) is list or is_numeric or is_array(column):
        return column
    if _is_pandas(column):
        return _from_pandas_alone(column, what, nan_is_null)
    if is_a(column, "polars", "Series"):
        return _from_polars([column], [what])[0]
    if exports_arrow(column) and not isinstance(getattr(column, "dtype", None), np.dtype):
        return _from_exporter(column, what)
    if isinstance(column, str | bytes | Mapping) or not isinstance(column, Collection):
        raise TypeError(f"{what} must be a list with one bag for each sample, not {type(column).__name__}")
    if getattr(column, "ndim", 1) == 0:
        raise TypeError(f"{what} must be a list with one bag for each sample, not a single value")
    return column.tolist() if _holds_objects(column) else require.ordered(column, what)  # type: ignore[attr-defined]


def of_bag(bag: Any, what: str) -> Any:
    """Another library's array, as a list wherever NumPy would misread it. pandas and Polars need no pyarrow here."""
    if _is_pandas(bag):
        _check_pandas(bag, what)
        return bag.tolist() if _holds_objects(bag) or np.any(bag.isna()) else bag
    extensions.check_column(bag, what)
    if is_a(bag, "polars", "Series"):
        return bag if bag.dtype.is_float() and not bag.null_count() else bag.to_list()
    if is_array(bag):
        return bag if pyarrow().types.is_floating(bag.type) and not bag.null_count else bag.to_pylist()
    return bag.tolist() if _holds_objects(bag) else bag


def _from_dict(column: Any, what: str) -> Any:
    """A column of the dict that `Batch.from_arrow` takes, where pyarrow's own conversions apply."""
    if is_a(column, "pandas", "Series"):
        return _from_pandas(column, what)
    source = of_column(column if isinstance(column, Collection) or exports_arrow(column) else list(column), what)
    array = None if is_array(source) else objects.to_arrow(source, what, nan_is_null=False)
    return source if array is None else array


def of_frame(frame: Any, wanted: Sequence[str] | None) -> dict[str, Any]:
    """The sources of the wanted columns, or of all. The others are not looked at, since they may not convert."""
    pyarrow()
    frame, present = (frame, list(frame)) if isinstance(frame, dict) else with_named_columns(frame)
    names = list(dict.fromkeys(wanted or present))
    require_columns(names, present)
    places = {name: f"column {shown(name)}" for name in names}
    if isinstance(frame, dict):
        return {name: _from_dict(frame[name], what) for name, what in places.items()}
    if is_a(frame, "pandas", "DataFrame"):
        return {str(name): _from_pandas(frame[name], what) for name, what in places.items()}
    if is_a(frame, "polars", "DataFrame"):
        return dict(zip(names, _from_polars(list(map(frame.get_column, names)), list(places.values())), strict=True))
    for name, what in places.items():
        extensions.check_field(frame.field(name), what)
    return {name: frame.column(name) for name in names}

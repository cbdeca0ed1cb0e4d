"""Takes columns out of pandas, Polars and other libraries' containers.

A source is an `ArrowColumn`, or else a Python list or a NumPy array.
"""

import sys
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from .._checks import extensions, require
from .._checks.brevity import shown_type
from . import objects
from .arrow import exports_arrow, is_a, pyarrow
from .exports import ArrowColumn

_EXPORTED_BADLY = frozenset({"Object", "Array", "Struct", "Map", "Int128", "UInt128"})  # Polars' types


def _is_pyarrow(column: Any) -> bool:
    return is_a(column, "pyarrow", "Array", "ChunkedArray")


def _from_exporter(column: Any) -> ArrowColumn:
    """pyarrow 15 cannot export a chunked array."""
    return ArrowColumn(column if exports_arrow(column) else column.combine_chunks())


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


def integers_or_same(series: Any) -> Any:
    """A pandas column as its NumPy array if it holds plain integers, which mean the same there."""
    return series.values if isinstance(dtype := series.dtype, np.dtype) and dtype.kind in "iu" else series


def _from_pandas(series: Any, what: str) -> Any:
    """The source of a pandas column. NaN counts as null, as it does in pandas."""
    if isinstance(series.dtype, np.dtype) and series.dtype.kind == "f" and not np.isnan(series.values).any():
        return series.values
    pa = pyarrow()
    _check_pandas(series, what)
    if is_a(series.dtype, "pandas", "SparseDtype"):
        series = series.sparse.to_dense()
    if not isinstance(series.dtype, np.dtype) or not _holds_objects(series):
        try:
            return _from_exporter(pa.array(series, from_pandas=True))
        except (pa.ArrowException, OverflowError):  # such as long doubles, or categories of several types
            series = series.astype(object)
    cells = series.to_numpy(object)
    array = objects.to_arrow(cells, what, nan_is_null=True)
    if array is not None:
        return _from_exporter(array)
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
    """A Polars series in a type that reaches Arrow with its meaning. Arrow has no 128-bit integers."""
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


def polars_exports_safely(dtypes: Sequence[Any]) -> bool:
    """Whether `_from_polars` would export each of these types as it is."""
    types, lists = set(map(type, dtypes)), sys.modules["polars"].List
    if lists in types:
        types.update([type(dtype.inner) for dtype in dtypes if type(dtype) is lists])
    return _EXPORTED_BADLY.isdisjoint([kind.__name__ for kind in types])


def _from_polars(series: Any, what: str) -> Any:
    """Arrow would get the addresses of an `Object` column's values."""
    is_objects = series.dtype == sys.modules["polars"].Object
    return series.to_list() if is_objects else ArrowColumn(_exportable(series, what))


def of_column(column: Any, what: str, nan_is_null: bool = False) -> Any:
    """The source of a column that stands alone, as in a dict."""
    is_numeric = type(column) is np.ndarray and column.ndim > 0 and not _holds_objects(column)
    if type(column) is list or is_numeric or isinstance(column, ArrowColumn):
        return column
    if _is_pandas(column):
        return _from_pandas_alone(column, what, nan_is_null)
    if is_a(column, "polars", "Series"):
        return _from_polars(column, what)
    if _is_pyarrow(column) or (exports_arrow(column) and not isinstance(getattr(column, "dtype", None), np.dtype)):
        return _from_exporter(column)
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
    if _is_pyarrow(bag):
        return bag if pyarrow().types.is_floating(bag.type) and not bag.null_count else bag.to_pylist()
    return bag.tolist() if _holds_objects(bag) else bag


def of_table_column(column: Any, what: str, _: bool = False) -> Any:
    """A column of a pandas frame, or of the dict that `Batch.from_arrow` takes, where pyarrow's conversions apply."""
    if is_a(column, "pandas", "Series"):
        return _from_pandas(column, what)
    source = of_column(column if isinstance(column, Collection) or exports_arrow(column) else list(column), what)
    if isinstance(source, ArrowColumn) or (isinstance(source, np.ndarray) and source.dtype.kind in "iuf"):
        return source
    array = objects.to_arrow(source, what, nan_is_null=False)
    return source if array is None else _from_exporter(array)

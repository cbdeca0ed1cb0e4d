"""Recognizes lists that Dask has turned into strings, as it does by default with every column of Python objects.

Only the text is left to go by, so a column is refused only if every cell is exactly as Python or NumPy prints a list.
"""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

_QUOTED = r"""b?(?:'(?:[^'\\]|\\.)*'|"[^"]*'[^"]*")"""  # double quotes appear only around an apostrophe
_NUMBER = r"-?\d[\d.e+-]*"


def _list_of(value: str) -> str:
    item = rf"(?:{value}|np\.\w+\({value}\)|None|nan|<NA>|\.\.\.)"
    return rf"^[\[({{]\s*(?:{item}(?:,?\s+{item})*,?\s*)?[\])}}]$"


def _matches(column: Any, pattern: str) -> Any:
    """The cells that match. pyarrow's expressions take linear time, whatever the text."""
    import pyarrow as pa
    from pyarrow import compute

    return column[compute.match_substring_regex(pa.array(column), pattern).to_numpy(zero_copy_only=False)]


def _cause(name: str, cell: str) -> str:
    return (
        f"column {name!r:.120} holds text such as {cell!r:.60}, which looks like a list that Dask has turned into a "
        "string. Give the column an Arrow dtype, such as pd.ArrowDtype(pa.list_(pa.string())), before Dask gets it, "
        "or set Dask's dataframe.convert-string to False. If it is text, give it the dtype pd.ArrowDtype(pa.string())"
    )


def _converted(partition: Any, names: Iterable[str]) -> dict[str, Any]:
    """The columns that have the dtype of Dask's conversion, without their nulls."""
    import pandas as pd

    columns = {name: partition[name] for name in names if name in partition}
    return {
        name: column.dropna()
        for name, column in columns.items()
        if isinstance(column, pd.Series) and isinstance(column.dtype, pd.StringDtype)
    }


def refuse_lists_of_text(partition: Any, names: Iterable[str]) -> None:
    """Raise for a column of nothing else, and warn for one that has them among other text."""
    for name, column in _converted(partition, names).items():
        lists = _matches(column, _list_of(_QUOTED))
        if len(with_text := _matches(lists, "'")):
            if len(lists) == len(column):
                raise TypeError(_cause(name, with_text.iloc[0]))
            warnings.warn(_cause(name, with_text.iloc[0]), stacklevel=1)


def refuse_lists_of_numbers(partition: Any, names: Iterable[str]) -> None:
    """For a partition whose text the model has refused. Elsewhere "[0, 10]" may well be a label."""
    for name, column in _converted(partition, names).items():
        if len(lists := _matches(column, _list_of(_NUMBER))):
            raise TypeError(_cause(name, lists.iloc[0])) from None


@contextmanager
def refused(partition: Any, names: Sequence[str]) -> Iterator[None]:
    """Both checks, around the code that gives these columns to the model."""
    refuse_lists_of_text(partition, names)
    try:
        yield
    except TypeError:
        refuse_lists_of_numbers(partition, names)
        raise

"""Refuses values that Dask has turned into strings, as it does by default with every column of Python objects.

The model would take the text "7" or "['tea']" for an id of its own. A frame from pandas still has the objects, so it is
checked exactly. For other frames only the text is left to go by.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import dask

_QUOTED = r"""b?(?:'(?:[^'\\]|\\.)*'|"[^"]*'[^"]*")"""  # double quotes appear only around an apostrophe
_NUMBER = r"-?\d[\d.e+-]*"
_SCALAR = r"^(-?(0|[1-9]\d*)(\.\d+)?(e[+-]\d+|E[+-]\d+)?|True|False|\d{4}-\d\d-\d\d( \d\d:[\d:.+-]+)?)$"


def _list_of(value: str) -> str:
    item = rf"(?:{value}|np\.\w+\({value}\)|None|nan|<NA>|\.\.\.)"
    return rf"^[\[({{]\s*(?:{item}(?:,?\s+{item})*,?\s*)?[\])}}]$"


def _matches(column: Any, pattern: str) -> Any:
    """The cells that match. pyarrow's expressions take linear time, whatever the text."""
    import pyarrow as pa
    from pyarrow import compute

    return column[compute.match_substring_regex(pa.array(column), pattern).to_numpy(zero_copy_only=False)]


def _refusal(name: str, value: Any, what: str) -> TypeError:
    text = " ".join(str(value)[:60].split())
    return TypeError(
        f"column {name!r:.120} holds {text!r}, which looks like {what} that Dask has turned into a string. "
        "Give the column a dtype, such as int64 or pd.ArrowDtype(pa.list_(pa.string())), before Dask gets it, or set "
        "Dask's dataframe.convert-string to False. If it is text, give it the dtype pd.ArrowDtype(pa.string())"
    )


def _objects(source: Any) -> dict[str, Any]:
    """The first value that is not text, for each column of a pandas frame whose Python objects have one."""
    import pandas as pd

    columns = {name: its.dropna() for name, its in pd.DataFrame(source).items() if its.dtype == object}
    return {
        name: next(value for value in column if not isinstance(value, str))
        for name, column in columns.items()
        if len(column) and pd.api.types.infer_dtype(column) not in ("string", "bytes")
    }


def _reads_files(source: Any) -> bool:
    """Whether it is Dask's own reader of Parquet or CSV, which turns no numbers or lists into strings."""
    reader = next((operand.func for operand in source.operands if isinstance(operand, partial)), None)
    return type(source).__name__.startswith("ReadParquet") or getattr(reader, "__module__", "").endswith(".io.csv")


def _converted(frame: Any, names: list[str]) -> list[str]:
    """The columns that have the dtype of Dask's conversion."""
    import pandas as pd

    return [name for name in names if isinstance(frame.dtypes.get(name), pd.StringDtype)]


class Strings(NamedTuple):
    """The columns that a model reads, and what their text may have been before."""

    names: list[str]
    may_hide: set[str]  # "numbers", "lists" or both

    @classmethod
    def of(cls, frame: Any, names: list[str]) -> "Strings":
        """Raise if a pandas frame behind `frame` shows that one of these columns was not text."""
        import pandas as pd

        if dask.config.get("dataframe.convert-string", None) is False:
            return cls([], set())
        may_hide = set()
        # Dask has no public way to tell a frame's sources, so any that is not recognized counts as doubtful.
        for source in (step for step in frame.expr.walk() if not step.dependencies()):
            if type(source).__name__ == "FromPandas":
                for name, value in _objects(source.frame.iloc[:]).items():
                    is_list = pd.api.types.is_list_like(value)
                    if name in _converted(frame, names):
                        raise _refusal(name, value, "a list" if is_list else f"a value of type {type(value).__name__}")
                    may_hide.add("lists" if is_list else "numbers")  # the column may have been renamed since
            elif not _reads_files(source):
                may_hide |= {"lists", "numbers"}
        return cls(names, may_hide)

    @contextmanager
    def checked(self, partition: Any) -> Iterator[None]:
        """Check a partition's text, around the code that gives it to the model."""
        columns = {name: partition[name].dropna() for name in _converted(partition, self.names)}
        for name, column in columns.items():
            if len(lists := _matches(_matches(column, _list_of(_QUOTED)), "'")):
                raise _refusal(name, lists.iloc[0], "a list")
            if "numbers" in self.may_hide and 0 < len(column) == len(_matches(column, _SCALAR)):
                raise _refusal(name, column.iloc[0], "a number or a date")
            if "lists" in self.may_hide and 0 < len(column) == len(_matches(column, _list_of(_NUMBER))):
                raise _refusal(name, column.iloc[0], "a list")
        try:
            yield
        except TypeError:
            # Only now that the model has refused the text, since one "[1]" among other text may well be a title.
            for name, column in columns.items():
                if len(lists := _matches(column, _list_of(_NUMBER))):
                    raise _refusal(name, lists.iloc[0], "a list") from None
            raise

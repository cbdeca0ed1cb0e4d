"""Arrow columns that survive `to_parquet` and `read_parquet`.

pyarrow stores `str(dtype)` in the file, and pandas parses it on reading. pandas cannot parse the name that it gives
to an Arrow list, so a file with such a column fails to open. Python objects are no way out: Dask cannot infer their
Parquet type.
"""

from functools import cache
from typing import Any

import pandas as pd
from dask.dataframe.extensions import make_array_nonempty


class StorableDtype(pd.ArrowDtype):  # type: ignore[misc]
    """An Arrow dtype that is stored as "object", which is how pandas reads a list column from any other writer."""

    def __str__(self) -> str:
        return "object"

    def __eq__(self, other: object) -> bool:
        return bool(pd.ArrowDtype(self.pyarrow_dtype) == _plain(other))

    def __hash__(self) -> int:
        return hash(pd.ArrowDtype(self.pyarrow_dtype))

    @classmethod
    def construct_array_type(cls) -> type["StorableArray"]:
        return StorableArray


def _plain(dtype: Any) -> Any:
    return pd.ArrowDtype(dtype.pyarrow_dtype) if isinstance(dtype, StorableDtype) else dtype


@cache
def _is_parsable(name: str) -> bool:
    try:
        pd.api.types.pandas_dtype(name)
    except (TypeError, NotImplementedError):
        return False
    return True


class StorableArray(pd.arrays.ArrowExtensionArray):  # type: ignore[misc]
    """An Arrow column whose dtype is a `StorableDtype` wherever the usual one could not be read back."""

    @property
    def dtype(self) -> Any:
        dtype = super().dtype
        return dtype if _is_parsable(dtype.name) else StorableDtype(dtype.pyarrow_dtype)


# Dask looks a dtype up by its exact class when it makes sample data, such as for a Parquet schema.
make_array_nonempty.register(
    StorableDtype, lambda dtype: StorableArray(make_array_nonempty(_plain(dtype)).__arrow_array__())
)

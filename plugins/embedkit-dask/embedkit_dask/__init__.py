"""embedkit on Dask: models larger than one worker, and lookups and recommendations over a Dask DataFrame."""

from .backend import DaskBackend
from .frames import lookup_partitions
from .recommending import recommend_partitions

__all__ = ["DaskBackend", "lookup_partitions", "recommend_partitions"]

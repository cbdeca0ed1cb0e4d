"""embedkit on Dask: models larger than one worker, and lookups over a Dask DataFrame."""

from .backend import DaskBackend
from .frames import lookup_partitions

__all__ = ["DaskBackend", "lookup_partitions"]

"""Fast, checked embedding lookups for recommenders on CPUs."""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

from . import _moved, backends, processors
from .batch import Batch
from .engine import Engine
from .engine.feature import Feature
from .engine.filters import Filter
from .ops import (
    embedding,
    embedding_bag,
    embedding_bag_backward,
    from_bfloat16,
    prepack,
    to_bfloat16,
    unary_embedding_bag,
    unary_embedding_bag_backward,
    unpack,
)
from .plugins.hooks import hookimpl
from .plugins.protocols import Backend, Processor, ProcessorState
from .plugins.registry import make_processor
from .search import Index, Recommendations, score, top_k
from .storage.model import load, save
from .tables.choice import choose_formats
from .tables.table import Table, TableSpec

__version__ = "0.3.0"
__all__ = [
    "Backend",
    "Batch",
    "Engine",
    "Feature",
    "Filter",
    "Index",
    "Processor",
    "ProcessorState",
    "Recommendations",
    "Table",
    "TableSpec",
    "backends",
    "choose_formats",
    "distributed",
    "embedding",
    "embedding_bag",
    "embedding_bag_backward",
    "from_bfloat16",
    "hookimpl",
    "interop",
    "load",
    "make_processor",
    "models",
    "pipeline",
    "prepack",
    "processors",
    "save",
    "score",
    "serving",
    "sharding",
    "testing",
    "to_bfloat16",
    "top_k",
    "training",
    "unary_embedding_bag",
    "unary_embedding_bag_backward",
    "unpack",
]

_moved.install()

if TYPE_CHECKING:
    from . import distributed, interop, models, pipeline, serving, sharding, testing, training
else:

    def __getattr__(name: str) -> ModuleType:
        # A server that only loads a model should not wait for these.
        if name in ("distributed", "interop", "models", "pipeline", "serving", "sharding", "testing", "training"):
            return import_module(f".{name}", __name__)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

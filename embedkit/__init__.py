"""Fast, checked embedding lookups for recommenders on CPUs."""

from . import backends, processors
from .batch import Batch
from .engine import Engine
from .feature import Feature
from .ops import embedding, embedding_bag, from_bfloat16, prepack, to_bfloat16, unary_embedding_bag, unpack
from .protocols import ProcessorState, hookimpl
from .registry import make_processor
from .table import Table, TableSpec

"""The kernels as functions on arrays."""

from .gradients import embedding_bag_backward, unary_embedding_bag_backward
from .lookups import embedding, embedding_bag
from .packing import from_bfloat16, prepack, to_bfloat16, unpack
from .unary import unary_embedding_bag

__all__ = [
    "embedding",
    "embedding_bag",
    "embedding_bag_backward",
    "from_bfloat16",
    "prepack",
    "to_bfloat16",
    "unary_embedding_bag",
    "unary_embedding_bag_backward",
    "unpack",
]

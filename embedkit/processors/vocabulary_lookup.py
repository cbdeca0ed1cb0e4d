"""Lookups through vocabularies, which run the kernel of `Remap` over their live hash tables."""

from ..batch import Batch
from ..batch.kinds import Kind, reject_kind
from .changes import KINDS
from .kernels import RemapKernel
from .remap import Unknown
from .vocabulary_core import Store

_TAKERS = {"id": "a Vocabulary of integers", "text": "a Vocabulary of strings", None: "a Vocabulary"}


def check_kinds(batch: Batch, store: Store) -> None:
    """Raise if a key holds what the vocabulary cannot take."""
    settled = KINDS[store.form]
    for key, kind in batch.kinds.items():
        if (kind == "number" or settled not in (None, kind)) and len(batch[key].ids):
            reject_kind(key, next(code for code in Kind if code.public_name == kind), _TAKERS[settled])


def kernel_for(vocabularies: list[tuple[Store, Unknown]]) -> RemapKernel:
    """A kernel that looks key `k` up in `vocabularies[k]`, and sees all their later changes."""
    return RemapKernel([(store.id_map, unknown, store) for store, unknown in vocabularies])

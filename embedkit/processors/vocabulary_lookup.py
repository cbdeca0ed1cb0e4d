"""Lookups through vocabularies, which run the kernel of `Remap` over their live hash tables."""

from collections.abc import Sequence
from typing import Any

from ..batch import Batch
from ..batch.kinds import Kind, reject_kind
from .changes import KINDS
from .kernels import RemapKernel
from .remap import Unknown
from .vocabulary_core import Store

_TAKERS = {"id": "a Vocabulary of integers", "text": "a Vocabulary of strings", None: "a Vocabulary"}


def check_kinds(batch: Batch, stores: Sequence[Store]) -> None:
    """Raise if key `k` holds what `stores[k]` cannot take. A single store stands for every key."""
    each = list(stores) * len(batch.keys) if len(stores) == 1 else stores
    for (key, kind), store in zip(batch.kinds.items(), each, strict=False):
        settled = KINDS[store.form]
        if (kind == "number" or settled not in (None, kind)) and len(batch[key].ids):
            reject_kind(key, next(code for code in Kind if code.public_name == kind), _TAKERS[settled])


class _SettlingKernel(RemapKernel):
    """For vocabularies of which some have no kind yet, because a `RemapKernel` fixes the kinds when it is made."""

    vocabularies: list[tuple[Store, Unknown]]
    settled: RemapKernel | None = None

    def __call__(self, batch: Any) -> Any:
        if self.settled is None and all(store.form for store, _ in self.vocabularies):
            self.settled = kernel_for(self.vocabularies)
        if self.settled is not None:
            return self.settled(batch)
        if isinstance(batch, Batch):
            check_kinds(batch, [store for store, _ in self.vocabularies])
        return super().__call__(batch)


def kernel_for(vocabularies: list[tuple[Store, Unknown]]) -> RemapKernel:
    """A kernel that looks key `k` up in `vocabularies[k]`, and sees all their later changes."""
    options = [(store.id_map, unknown, KINDS[store.form]) for store, unknown in vocabularies]
    if all(store.form for store, _ in vocabularies):
        return RemapKernel(options)
    kernel = _SettlingKernel(options)
    kernel.vocabularies = vocabularies
    return kernel

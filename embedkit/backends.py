"""What a backend may build on: the CPU backend, and its checks."""

from collections.abc import Callable

from .engine.cpu import CpuBackend, TrustingCpuBackend, check_batch, output_columns
from .plugins.hooks import hookimpl
from .plugins.protocols import Backend

__all__ = ["CpuBackend", "check_batch", "output_columns"]


@hookimpl
def embedkit_backends() -> dict[str, Callable[[], Backend]]:
    return {"cpu": TrustingCpuBackend}

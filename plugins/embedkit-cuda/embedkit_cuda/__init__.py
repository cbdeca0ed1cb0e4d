"""Registers `Engine(backend="cuda")`. CuPy is imported only when that is asked for."""

from collections.abc import Callable
from typing import Any

import embedkit as ek

__all__: list[str] = []


def _backend() -> Any:
    from .backend import CudaBackend

    return CudaBackend()


@ek.hookimpl
def embedkit_backends() -> dict[str, Callable[[], Any]]:
    return {"cuda": _backend}

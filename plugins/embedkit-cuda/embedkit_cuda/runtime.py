"""Getting CuPy, a GPU and the kernel, with advice for each that is missing."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.resources import files
from typing import Any

SOURCE = files(__package__).joinpath("lookup.cu").read_text()
OPTIONS = ("--std=c++17",)
_NO_DRIVER = (34, 35)  # cudaErrorStubLibrary, cudaErrorInsufficientDriver


def working_cupy() -> Any:
    """The cupy module, once it has found a GPU."""
    try:
        import cupy
    except ImportError as error:
        raise ImportError(
            'backend="cuda" needs CuPy: install the build for your CUDA version, such as '
            '`pip install "cupy-cuda12x[ctk]"`'
        ) from error
    try:
        if cupy.cuda.runtime.getDeviceCount():
            return cupy
    except cupy.cuda.runtime.CUDARuntimeError as error:
        if error.status in _NO_DRIVER:
            raise RuntimeError(
                f'backend="cuda" found no NVIDIA driver that is new enough ({error}); '
                'install or update it, or use backend="cpu"'
            ) from error
        cause = f" ({error})"
    else:
        cause = ""
    raise RuntimeError(
        f'backend="cuda" found no GPU{cause}; check nvidia-smi and CUDA_VISIBLE_DEVICES, or use backend="cpu"'
    )


def compile_kernel(cupy: Any) -> Any:
    return cupy.RawModule(code=SOURCE, options=OPTIONS).get_function("lookup")


@contextmanager
def needing_memory(cupy: Any, what: str, size: int, advice: str) -> Iterator[None]:
    try:
        yield
    except cupy.cuda.memory.OutOfMemoryError as error:
        free, total = cupy.cuda.runtime.memGetInfo()
        raise MemoryError(
            f"{size:,} bytes for {what} do not fit on the GPU, which has {free:,} of {total:,} free; {advice}"
        ) from error

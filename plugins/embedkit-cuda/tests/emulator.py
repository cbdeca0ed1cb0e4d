"""As much of CuPy as the plugin uses, on host memory, with kernels run through shim.cpp.

Copies and launches wait in their stream until it is synchronized, so a missing wait gives wrong results.
"""

import ctypes
import subprocess
import threading
import weakref
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np


class OutOfMemoryError(MemoryError):
    pass


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        self.status = status


class Stream(threading.local):
    def __init__(self):
        self.queue = []

    def synchronize(self):
        queue, self.queue = self.queue, []
        for action in queue:
            action()


STREAM = Stream()


class Device(nullcontext):
    def __init__(self, id=0):
        super().__init__()
        self.id = id


class DeviceArray:
    def __init__(self, array):
        self.array, self.device, self.data = array, Device(), SimpleNamespace(ptr=array.ctypes.data)
        self.shape, self.strides, self.dtype, self.itemsize = array.shape, array.strides, array.dtype, array.itemsize

    def __len__(self):
        return len(self.array)

    def __getitem__(self, index):
        return DeviceArray(self.array[index])

    def _copy(self, target, source):
        assert (target.shape, target.dtype) == (source.shape, source.dtype)
        STREAM.queue.append(lambda: np.copyto(target, source))

    def set(self, arr, stream=None):
        self._copy(self.array, arr)

    def get(self, stream=None, out=None, blocking=True):
        out = np.empty_like(self.array) if out is None else out
        self._copy(out, self.array)
        if blocking:
            STREAM.synchronize()
        return out


def build_shim(source, folder):
    Path(folder, "kernel.cu").write_text(source)
    flags = ["-std=c++17", "-O1", "-shared", "-fPIC", "-fno-strict-aliasing", f'-DKERNEL_SOURCE="{folder}/kernel.cu"']
    flags.append("-Werror=switch")  # a format that the kernel's switch leaves out
    traps = ["-fsanitize=undefined", "-fsanitize-undefined-trap-on-error"]
    subprocess.run(["c++", *flags, *traps, Path(__file__).with_name("shim.cpp"), "-o", f"{folder}/shim.so"], check=True)
    return ctypes.CDLL(f"{folder}/shim.so")


class Emulator:
    ndarray = DeviceArray

    def __init__(self, shim):
        self.shim, self.capacity, self.launches = shim, 1 << 30, 0
        self.allocations = {}
        self.cuda = SimpleNamespace(
            Device=Device,
            get_current_stream=lambda: STREAM,
            alloc_pinned_memory=lambda size: bytearray(b"\xff" * size),
            memory=SimpleNamespace(OutOfMemoryError=OutOfMemoryError),
            runtime=SimpleNamespace(
                CUDARuntimeError=CUDARuntimeError, getDeviceCount=lambda: 1, memGetInfo=lambda: (self.capacity,) * 2
            ),
        )

    def empty(self, shape, dtype):
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        if size > self.capacity:
            raise OutOfMemoryError
        memory = np.full(size + 256, 0xFF, np.uint8)
        array = np.ndarray(shape, dtype, memory, -memory.ctypes.data % 256)
        self.allocations[array.ctypes.data] = array.ctypes.data + size
        weakref.finalize(memory, self.allocations.pop, array.ctypes.data, None)
        return DeviceArray(array)

    def asarray(self, values):
        result = self.empty(values.shape, values.dtype)
        result.set(values)
        return result

    def RawModule(self, *, code, options):
        return SimpleNamespace(get_function={"lookup": self._launch}.__getitem__)

    def _launch(self, grid, block, args):
        (blocks,), (threads,) = grid, block
        assert 0 < blocks < 2**31 and 0 < threads <= 1024
        values = np.array([int(argument) % 2**64 for argument in args], np.uint64)
        sizes = np.array([*(argument.itemsize for argument in args), 0], np.int32)
        self.launches += 1

        def run():
            ranges = np.array([*self.allocations.copy().items(), (0, 0)], np.uint64)
            faults = self.shim.launch(blocks, threads, values.ctypes, sizes.ctypes, ranges.ctypes)
            assert not faults, "a load was unaligned or outside every allocation, or an argument had the wrong size"

        STREAM.queue.append(run)

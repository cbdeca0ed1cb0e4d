"""Uploads an engine's tables once, and launches one kernel for each batch."""

import os
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

import embedkit as ek

from . import layout
from .runtime import compile_kernel, needing_memory, working_cupy

BLOCK_THREADS = 256


class _Staging:
    """Pinned host memory and its twin on the GPU, which grow as needed."""

    def __init__(self, cupy: Any) -> None:
        self.cupy = cupy
        self.capacity = 0
        self.host: Any = None
        self.device: Any = None

    def reserve(self, size: int) -> tuple[Any, Any]:
        if size > self.capacity:
            self.capacity, capacity = 0, size + size // 4
            self.device = self.host = None
            with needing_memory(self.cupy, "a batch", capacity, "use smaller batches"):
                self.device = self.cupy.empty(capacity, np.uint8)
            self.host = np.frombuffer(self.cupy.cuda.alloc_pinned_memory(capacity), np.uint8, capacity)
            self.capacity = capacity
        return self.host[:size], self.device[:size]


class _CudaLookup:
    def __init__(self, cupy: Any, features: Sequence[ek.Feature], bad_ids: str) -> None:
        self.cupy, self.features, self.bad_ids = cupy, features, bad_ids
        self.out_types = (cupy.ndarray,)
        self.width = ek.backends.output_columns(features)[features[-1].name].stop
        self.device_id = cupy.cuda.Device().id
        self.kernel = compile_kernel(cupy)
        tables = {feature.table.name: feature.table for feature in features}
        sizes = {name: table.rows * layout.pitch_of(table.spec) for name, table in tables.items()}
        with needing_memory(cupy, "the tables", sum(sizes.values()), 'try engine.astype("int8"), or backend="cpu"'):
            self.tables = {name: cupy.empty(size, np.uint8) for name, size in sizes.items()}
            descriptors, owners = layout.describe(features, {name: rows.data.ptr for name, rows in self.tables.items()})
            self.descriptors, self.owners = cupy.asarray(descriptors.view(np.int64)), cupy.asarray(owners)
        for name, table in tables.items():
            for offset, chunk in layout.padded_chunks(table):
                self.tables[name][offset : offset + len(chunk)].set(chunk)
        cupy.cuda.get_current_stream().synchronize()  # later calls may use other streams
        self.inputs, self.outputs = _Staging(cupy), _Staging(cupy)
        self.lock, self.process = threading.Lock(), os.getpid()

    def _check_out(self, out: Any, size: int) -> None:
        if out.dtype.name not in layout.FORMATS[:3]:
            raise TypeError(f"out must have dtype float32, float16 or bfloat16, not {out.dtype}")
        if out.shape != (size, self.width):
            raise ValueError(f"out must have shape {(size, self.width)}, not {out.shape}")
        if not size:
            return
        if out.device.id != self.device_id:
            raise ValueError(f"out is on GPU {out.device.id}, but the tables are on GPU {self.device_id}")
        if self.width > 1 and out.strides[1] != out.itemsize:
            raise ValueError(f"out must be contiguous along its last axis, but has strides {out.strides}")
        if size > 1 and abs(out.strides[0]) < self.width * out.itemsize:
            raise ValueError(f"the rows of out must not overlap each other, but it has strides {out.strides}")
        if (out.data.ptr | out.strides[0]) % out.itemsize:
            raise ValueError(f"out must be aligned to its {out.itemsize}-byte values")

    def _upload(self, batch: ek.Batch, stream: Any) -> tuple[Any, Any, list[int]]:
        """One copy to the GPU: a zeroed counter of bad ids, then offsets, ids and weights."""
        ids, offsets, weights = batch.ids, batch.offsets, batch.weights
        ids_at = 8 * (1 + len(offsets))
        weights_at = ids_at + 8 * len(ids)
        host, device = self.inputs.reserve(weights_at + (0 if weights is None else weights.nbytes))
        host[:8] = 0
        staged_offsets, staged_ids = host[8:ids_at].view(np.int64), host[ids_at:weights_at].view(np.int64)
        staged_offsets[:], staged_ids[:] = offsets, ids
        if weights is not None:
            host[weights_at:].view(np.float32)[:] = weights
        # The kernel trusts offsets, so check the copy, which the caller can no longer change.
        ek.Batch(batch.keys, staged_ids, staged_offsets)
        device.set(host, stream=stream)
        base = device.data.ptr
        return host[:8], device[:8], [base + ids_at, base + 8, 0 if weights is None else base + weights_at]

    def _launch(self, size: int, inputs: list[int], out: int, out_stride: int, out_format: str, counter: int) -> None:
        groups = len(self.owners)
        # CuPy passes a NumPy scalar by value at its own width, so each has the type of its parameter.
        arguments = (
            np.uint64(self.descriptors.data.ptr),
            np.uint64(self.owners.data.ptr),
            np.int64(groups),
            np.int64(size),
            *map(np.uint64, inputs),
            np.uint64(out),
            np.int64(out_stride),
            np.int32(layout.FORMATS.index(out_format)),
            np.uint64(counter),
        )
        self.kernel((-(-groups * size // BLOCK_THREADS),), (BLOCK_THREADS,), arguments)

    def _run(self, batch: ek.Batch, out: Any) -> int:
        stream = self.cupy.cuda.get_current_stream()
        try:
            count, counter, inputs = self._upload(batch, stream)
            if isinstance(out, np.ndarray):
                host, target = self.outputs.reserve(out.size * out.itemsize)
                self._launch(
                    batch.size, inputs, target.data.ptr, self.width * out.itemsize, out.dtype.name, counter.data.ptr
                )
                target.get(stream=stream, out=host, blocking=False)
            else:
                self._launch(batch.size, inputs, out.data.ptr, out.strides[0], out.dtype.name, counter.data.ptr)
            counter.get(stream=stream, out=count, blocking=False)
        finally:
            stream.synchronize()  # a bad id has to raise in this call, and the next one reuses the staging
        if isinstance(out, np.ndarray):
            out[...] = host.view(out.dtype).reshape(out.shape)
        return int(count.view(np.uint64)[0])

    def __call__(self, batch: ek.Batch, out: Any) -> int:
        if not isinstance(out, np.ndarray):
            self._check_out(out, batch.size)
        if not batch.size:
            return 0
        if os.getpid() != self.process:  # checked before the lock, which the fork may have copied while it was held
            raise RuntimeError("CUDA does not survive a fork; build the engine in the child, or spawn it")
        with self.lock, self.cupy.cuda.Device(self.device_id):
            bad = self._run(batch, out)
        if bad and self.bad_ids == "raise":
            ek.backends.check_batch(self.features, batch)
            raise ValueError("the ids were changed while they were being read")
        return bad


class CudaBackend:
    """Runs on the GPU that is current when the engine is built."""

    formats = layout.FORMATS

    def compile(self, features: Sequence[ek.Feature], *, bad_ids: str, threads: int | None) -> _CudaLookup:
        return _CudaLookup(working_cupy(), features, bad_ids)

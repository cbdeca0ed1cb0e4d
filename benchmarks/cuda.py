"""The CUDA backend beside a loop over PyTorch's CUDA embedding_bag, and beside the card's copy bandwidth.

Usage: python -m benchmarks.cuda
"""

import statistics
from functools import partial

import numpy as np
from embedkit_cuda.runtime import working_cupy

import embedkit as ek

from .timing import Ratio, markdown, race, verdict, versus
from .workloads import BAG_LENGTHS, BATCHES, batches, dlrm_tables, engine_of, random_table


def against_pytorch(cupy, torch):
    """Both start from ids in host memory and leave the result on the GPU."""
    tables = dlrm_tables("float32")
    engine, weights = engine_of(tables, backend="cuda"), [torch.from_numpy(table.data).cuda() for table in tables]

    def loop(ids, offsets, bounds):
        ids, offsets = ids.cuda(non_blocking=True), offsets.cuda(non_blocking=True)
        pooled = torch.cat([
            torch.nn.functional.embedding_bag(ids[bounds[i] : bounds[i + 1]], table, offsets[i], mode="sum")
            for i, table in enumerate(weights)
        ], dim=1)  # fmt: skip
        torch.cuda.synchronize()
        return pooled

    for size in (2048, 65536):
        for shape, lengths in BAG_LENGTHS.items():
            some, out = batches(tables, lengths, size), cupy.empty((size, engine.width), np.float32)
            starts = some[0].offsets[:-1].reshape(len(tables), size)
            offsets, bounds = torch.tensor(starts - starts[:, :1]).pin_memory(), some[0].offsets[::size].tolist()
            contenders = {
                "embedkit": [partial(engine.lookup, batch, out=out) for batch in some],
                "PyTorch": [partial(loop, torch.tensor(batch.ids).pin_memory(), offsets, bounds) for batch in some],
            }
            np.testing.assert_allclose(contenders["embedkit"][0]().get(), contenders["PyTorch"][0]().cpu(), atol=1e-3)
            yield versus(f"float32, batch {size}, {shape}", race(contenders), ["PyTorch"], 3 if size == 2048 else None)


def against_copying(cupy):
    """Bytes moved a second, over the whole call: the upload of the ids counts against the lookup."""
    table, rng = random_table("t", 2_000_000, 512, "float32"), np.random.default_rng(0)
    engine, out = engine_of([table], backend="cuda"), cupy.empty((65536, table.dim), np.float32)
    some = [ek.Batch(["f0"], rng.integers(0, table.rows, (len(out), 32)), None) for _ in range(BATCHES)]
    moved = len(some[0].ids) * table.spec.row_bytes + out.nbytes
    source, target = cupy.zeros(moved // 2, np.uint8), cupy.zeros(moved // 2, np.uint8)

    def copy():
        target.data.copy_from_device_async(source.data, source.nbytes)
        cupy.cuda.get_current_stream().synchronize()

    times = race({"lookup": [partial(engine.lookup, batch, out=out) for batch in some], "copy": [copy]})
    ratio = Ratio.of(times["copy"], times["lookup"])
    speeds = {name: f"{moved / statistics.median(seconds) / 1e9:.0f} GB/s" for name, seconds in times.items()}
    yield {
        "Workload": "2M × 512 float32, 65,536 bags of 32",
        **speeds,
        "Ratio": ratio,
        "Target": verdict(ratio.median, 0.6),
    }


def main():
    try:
        cupy = working_cupy()
    except (ImportError, RuntimeError) as error:
        return print(f"Skipped: {error}")
    import torch

    print(f"{torch.cuda.get_device_name()}, CuPy {cupy.__version__}, PyTorch {torch.__version__}\n")
    print(markdown(list(against_pytorch(cupy, torch))), markdown(list(against_copying(cupy))), sep="\n\n")


if __name__ == "__main__":
    main()

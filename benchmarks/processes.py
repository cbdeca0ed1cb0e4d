"""Measuring whole processes, and making the large files that they read. Linux only."""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import embedkit as ek


def memory(pid="self"):
    """Bytes by the name in /proc: RssAnon is private memory, VmHWM the peak with mapped files."""
    fields = re.findall(r"(\w+):\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return {name: int(kilobytes) * 1024 for name, kilobytes in fields}


def megabytes(size):
    return f"{size / 1e6:.0f} MB"


def run(*arguments):
    """Run Python. Returns its seconds, its peak of private memory (sampled every 2 ms), and its output."""
    start, peak = time.perf_counter(), 0
    with subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.PIPE, text=True) as process:
        while process.poll() is None:
            peak = max(peak, memory(process.pid).get("RssAnon", 0))
            time.sleep(0.002)
        assert process.returncode == 0
        return time.perf_counter() - start, peak, process.stdout.read()


def forget_pages(path):
    """Drop a synced file that nobody has mapped from the page cache."""
    descriptor = os.open(path, os.O_RDONLY)
    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
    os.close(descriptor)


def write_large_checkpoint(path, rows, dim=64):
    """A float32 table `t.weight` whose first column tells its rows apart, written a block at a time."""
    header = {"t.weight": {"dtype": "F32", "shape": [rows, dim], "data_offsets": [0, 4 * rows * dim]}}
    block = np.random.default_rng(0).standard_normal((100_000, dim), np.float32)
    with open(path, "wb") as file:
        file.write((248).to_bytes(8, "little") + json.dumps(header).encode().ljust(248))
        for start in range(0, rows, len(block)):
            block[:, 0] = np.arange(start, start + len(block)) / rows
            file.write(block[: rows - start])


def write_large_model(path, rows):
    write_large_checkpoint(checkpoint := f"{path}.checkpoint", rows)
    ek.save(ek.interop.from_checkpoint(checkpoint, {"features": {"f0": {"table": "t", "pooling": "sum"}}}), path)
    os.unlink(checkpoint)

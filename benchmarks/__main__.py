"""Measures every suite, or those named, and rewrites their tables in docs/performance.md and the chart.

Usage: python -m benchmarks [SUITE ...]
"""

import os
import platform
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from embedkit._native.isa import selected as isa

from . import chart
from .timing import markdown

PAGE = Path(__file__).parents[1] / "docs/performance.md"
TABLE = re.compile(r"(<!-- (\w+)\.(\w+) -->\n)(.*?)(<!-- end -->)", re.DOTALL)


def machine():
    fields = dict(re.findall(r"^(.*?)\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    cpu = f"{fields.get('model name', platform.machine())} (family {fields.get('cpu family', 'unknown')})"
    virtual = ", virtual machine" if "hypervisor" in fields.get("flags", "") else ""
    versions = ", ".join(
        f"{name} {metadata.version(name)}" for name in ("numpy", "torch", "fbgemm-gpu-cpu", "torchrec")
    )
    yield {
        "Hardware": f"{cpu}, {os.cpu_count()} cores{virtual}",
        "Kernels": isa.active,
        "Software": f"{platform.system()}, Python {platform.python_version()}, {versions}",
    }


def measure(module, suite):
    if suite == "machine":
        return markdown(list(machine())) + "\n"
    # A process for each suite, so that none inherits another's heap or threads.
    code = f"from benchmarks import {module}, timing; print(timing.markdown(list({module}.{suite}())))"
    return subprocess.check_output([sys.executable, "-W", "ignore", "-c", code], cwd=PAGE.parents[1], text=True)


def main(wanted):
    suites = {suite: module for _, module, suite, _, _ in TABLE.findall(PAGE.read_text())}
    if unknown := set(wanted) - set(suites):
        sys.exit(f"unknown suite {unknown.pop()!r}; the suites are {', '.join(suites)}")
    for suite in wanted or suites:
        table = measure(suites[suite], suite)
        print(suite, table, sep="\n", flush=True)
        page = PAGE.read_text()
        match = next(match for match in TABLE.finditer(page) if match[3] == suite)
        PAGE.write_text(page[: match.start(4)] + table + page[match.end(4) :])
    chart.draw({match[3]: match[4] for match in TABLE.finditer(PAGE.read_text())}, PAGE.with_name("speed.svg"))


if __name__ == "__main__":
    main(sys.argv[1:])

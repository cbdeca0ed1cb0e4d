"""Measures every suite, or those named, and rewrites their tables, the summaries of them and the chart.

Usage: python -m benchmarks [SUITE ...]
"""

import json
import os
import platform
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from embedkit._native.isa import selected as isa

from . import chart, summary
from .timing import markdown

PAGE = Path(__file__).parents[1] / "docs/performance.md"
README = Path(__file__).parents[1] / "README.md"
SCORECARD = Path(__file__).with_name("README.md")
TABLE = re.compile(r"(<!-- (\w+)\.(\w+) -->\n)(.*?)(<!-- end -->)", re.DOTALL)
PEERS = ("numpy", "torch", "fbgemm-gpu-cpu", "torchrec", "faiss-cpu", "lightfm-next", "implicit")
# The environment variable without which a suite cannot run.
NEEDS = dict.fromkeys(["trained", "hybrid_model", "replay"], "RATINGS")
NEEDS |= {"released": "RELEASE", "single_requests": "FREE_THREADED"}


def processor():
    fields = dict(re.findall(r"^(.*?)\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    cpu = f"{fields.get('model name', platform.machine())} (family {fields.get('cpu family', 'unknown')})"
    virtual = ", virtual machine" if "hypervisor" in fields.get("flags", "") else ""
    return f"{cpu}, {os.cpu_count()} cores{virtual}"


def machine():
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in PEERS)
    yield {
        "Kernels": isa.active + (f" with {isa.byte_dot}" if isa.byte_dot else ""),
        "Software": f"{platform.system()}, Python {platform.python_version()}, {versions}",
    }


def measure(module, suite):
    """The suite's rows, from a process of its own, so that no suite inherits another's heap or threads."""
    if suite == "machine":
        return list(machine())
    code = f"import json; from benchmarks import {module}; print(json.dumps(list({module}.{suite}()), default=str))"
    return json.loads(subprocess.check_output([sys.executable, "-W", "ignore", "-c", code], cwd=PAGE.parents[1]))


def put_table(page, suite, rows, footer=""):
    text = page.read_text()
    match = next(match for match in TABLE.finditer(text) if match[3] == suite)
    page.write_text(f"{text[: match.start(4)]}{markdown(rows)}\n{footer}{text[match.end(4) :]}")


def suites_in(page):
    return {suite: module for _, module, suite, _, _ in TABLE.findall(page.read_text()) if module != "summary"}


def summarize():
    tables = {match[3]: match[4] for match in TABLE.finditer(PAGE.read_text())}
    put_table(PAGE, "at_a_glance", list(summary.at_a_glance(tables)))
    put_table(README, "at_a_glance", list(summary.at_a_glance(tables, "docs/performance.md")))
    chart.draw(tables, PAGE.with_name("speed.svg"))


def main(wanted):
    suites = suites_in(PAGE)
    if unknown := set(wanted) - set(suites):
        sys.exit(f"unknown suite {unknown.pop()!r}; the suites are {', '.join(suites)}")
    for suite in wanted or suites:
        if suite in NEEDS and not os.environ.get(NEEDS[suite]):
            print(f"{suite} is left as it was, because {NEEDS[suite]} is not set")
            continue
        if suite.endswith("_on_avx2") and isa.active != "avx2":
            print(f"{suite} is left as it was, because the kernels in use are {isa.active}")
            continue
        rows = measure(suites[suite], suite)
        print(suite, markdown(rows), sep="\n", flush=True)
        verdicts = [dict([next(iter(row.items()))], Target=target) for row in rows if (target := row.pop("Target", ""))]
        put_table(PAGE, suite, rows, f"\n<sub>{processor()}</sub>\n")  # a run of some suites may be on another machine
        if suite in suites_in(SCORECARD):
            put_table(SCORECARD, suite, verdicts)
    summarize()


if __name__ == "__main__":
    main(sys.argv[1:])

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

ROOT = Path(__file__).parents[1]
PAGE, README, OWN_PAGE = ROOT / "docs/performance.md", ROOT / "README.md", ROOT / "benchmarks/README.md"
# A suite's table goes to the first of these that has a place for it. The last has all the targets.
PAGES = PAGE, ROOT / "docs/models.md", OWN_PAGE
TABLE = re.compile(r"(<!-- (\w+)\.(\w+) -->\n)(.*?)(<!-- end -->)", re.DOTALL)
PEERS = "numpy torch fbgemm-gpu-cpu torchrec faiss-cpu implicit irspack lightfm-next vowpalwabbit scikit-learn fastapi"
# The environment variables without which a suite cannot run.
NEEDS = {
    "RATINGS": {"trained", "replay", "als_with_given_settings", "als_tuning_itself", "als_with_tags", "click_training"},
    "GOWALLA": {"als_with_given_settings", "als_tuning_itself", "als_quality", "als_costs", "service"},
    "FREE_THREADED": {"single_requests"},
    "RELEASE": {"released"},
}


def processor():
    fields = dict(re.findall(r"^(.*?)\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    name = fields.get("model name", platform.machine())
    cpu = f"{name} (family {fields.get('cpu family', 'unknown')}, model {fields.get('model', 'unknown')})"
    virtual = ", virtual machine" if "hypervisor" in fields.get("flags", "") else ""
    return f"{cpu}, {os.cpu_count()} cores{virtual}"


def machine():
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in PEERS.split())
    yield {
        "Machine": processor(),
        "Kernels": isa.active + (f" with {isa.byte_dot}" if isa.byte_dot else ""),
        "Software": f"{platform.system()}, Python {platform.python_version()}, {versions}",
    }


def measure(module, suite):
    """The suite's rows, from a process of its own, so that no suite inherits another's heap or threads."""
    if suite == "machine":
        return list(machine())
    code = f"import json; from benchmarks import {module}; print(json.dumps(list({module}.{suite}()), default=str))"
    return json.loads(subprocess.check_output([sys.executable, "-W", "ignore", "-c", code], cwd=ROOT))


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


def publish(suite, rows):
    pages = [page for page in PAGES if suite in suites_in(page)]
    footer = "" if suite == "machine" or f"| {processor()} |" in PAGE.read_text() else f"\n<sub>{processor()}</sub>\n"
    verdicts = [dict([next(iter(row.items()))], Target=row["Target"]) for row in rows if row.get("Target")]
    if pages[0] != OWN_PAGE or not verdicts:
        rows = [{name: cell for name, cell in row.items() if name != "Target"} for row in rows]
    put_table(pages[0], suite, rows, footer)
    for page in pages[1:]:
        put_table(page, suite, verdicts)


def main(wanted):
    published = {suite: module for page in PAGES for suite, module in suites_in(page).items()}
    suites = published | {"released": "released"}
    if unknown := set(wanted) - set(suites):
        sys.exit(f"unknown suite {unknown.pop()!r}; the suites are {', '.join(suites)}")
    for suite in wanted or published:
        if unset := [name for name, its in NEEDS.items() if suite in its and not os.environ.get(name)]:
            print(f"{suite} is left as it was, because {unset[0]} is not set")
            continue
        rows = measure(suites[suite], suite)
        print(suite, markdown(rows), sep="\n", flush=True)
        if suite in published:
            publish(suite, rows)
    summarize()


if __name__ == "__main__":
    main(sys.argv[1:])

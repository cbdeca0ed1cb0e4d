"""Runs each page's examples in order, in an empty folder.

A block that starts with "# file: NAME" is written there, and a `console` block is run line by line.
"""

import os
import re
import shlex
import subprocess
import sys
from importlib.util import find_spec

import pytest
from reference import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(?:<!-- needs: ([^\n]*) -->\n)?```(python|toml|console)\n(.*?)```", re.DOTALL)


def can_run(need):
    return not need or (need.isidentifier() and find_spec(need))


@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=lambda page: page.name)
def test_examples(page, tmp_path):
    blocks = [(kind, code) for need, kind, code in BLOCK.findall(page.read_text()) if can_run(need)]
    if not blocks:
        pytest.skip("its examples need something that is absent")
    site, script = tmp_path / "site", ""

    def run(*arguments):
        environment = os.environ | {"PYTHONPATH": str(site), "PIP_TARGET": str(site), "PIP_NO_DEPS": "1"}
        command = [sys.executable, "-P", *arguments]
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=240)
        assert result.returncode == 0, result.stdout + result.stderr

    for kind, code in blocks:
        if name := re.match(r"# file: (.*)", code):
            (tmp_path / name[1]).parent.mkdir(exist_ok=True)
            (tmp_path / name[1]).write_text(code)
        elif kind == "console":
            run("-c", script)
            script = ""
            for line in code.splitlines():
                run("-m", *shlex.split(line))
        else:
            script += code
    run("-c", script)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]

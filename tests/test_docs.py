"""Runs each page's examples in order, in an empty folder.

A block that starts with "# file: NAME" is written there, and a `console` block is run line by line. An `embedkit serve`
goes on in the background, on a free port, which the `curl` lines after it then ask.
"""

import codeop
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

import pytest
from reference import ROOT

import embedkit as ek

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
OTHER_PAGES = [ROOT / name for name in ("CHANGELOG.md", "benchmarks/README.md", "embedkit/_native/README.md")]
BLOCK = re.compile(r"(?:<!-- needs: ([^\n]*) -->\n)?```(python|toml|console)\n(.*?)```", re.DOTALL)
TUTORIAL = ROOT / "docs/tutorial.md"
WITH_EXAMPLES = [page for page in PAGES if BLOCK.search(page.read_text())]
# For each reply that a page's curl lines get, its source, or else its first member.
SOURCES = {
    "tutorial.md": ["model", "popular", "model", "popular"],
    "serving.md": ["model", "vectors", "popular"],
    "implicit-lightfm.md": ["model"],
}


def can_run(need):
    return not need or (need.isidentifier() and find_spec(need))


class Terminal:
    def __init__(self, folder, stack):
        self.folder, self._stack, self.replies = folder, stack, []
        site, path = str(folder / "site"), f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        self._environment = os.environ | {"PATH": path, "PYTHONSAFEPATH": "1", "no_proxy": "127.0.0.1"}
        self._environment |= {"PYTHONPATH": site, "PIP_TARGET": site, "PIP_NO_DEPS": "1"}

    def run(self, *command):
        options = {"cwd": self.folder, "env": self._environment, "timeout": 240}
        result = subprocess.run(command, capture_output=True, text=True, **options)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def enter(self, line):
        if line.startswith("embedkit serve"):
            from servers import serving

            arguments = shlex.split(re.sub(r" --workers \d+", "", line))[2:]
            self._model, self._server = arguments[0], self._stack.enter_context(serving(self.folder, *arguments))
        elif line.startswith("curl"):
            from servers import eventually

            eventually(lambda: self._server.facts()["version"] == ek.load(self.folder / self._model).version)
            self.replies.append(json.loads(self.run("sh", "-c", line.replace(":8000", f":{self._server.port}"))))
        else:
            self.run("sh", "-c", line)


def run_examples(page, folder):
    blocks = [(kind, code) for need, kind, code in BLOCK.findall(page.read_text()) if can_run(need)]
    if not blocks:
        pytest.skip("its examples need something that is absent")
    (folder / "examples").symlink_to(ROOT / "examples")
    with ExitStack() as stack:
        terminal, script = Terminal(folder, stack), ""
        for kind, code in blocks:
            if name := re.match(r"# file: (.*)", code):
                (folder / name[1]).parent.mkdir(exist_ok=True)
                (folder / name[1]).write_text(code)
            elif kind == "console":
                terminal.run("python", "-c", script)
                script = ""
                for line in code.splitlines():
                    terminal.enter(line)
            else:
                script += code
        terminal.run("python", "-c", script)
    assert [reply.get("source", next(iter(reply))) for reply in terminal.replies] == SOURCES.get(page.name, [])


@pytest.mark.slow
@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
def test_examples(page, tmp_path):
    run_examples(page, tmp_path)


@pytest.mark.slow
@pytest.mark.skipif(not os.environ.get("RATINGS"), reason="set RATINGS to MovieLens' ratings.csv")
def test_the_tutorial_on_movielens(tmp_path):
    (tmp_path / "data").mkdir()
    for name in ("ratings.csv", "movies.csv"):
        shutil.copy(Path(os.environ["RATINGS"]).with_name(name), tmp_path / "data")
    run_examples(TUTORIAL, tmp_path)


def test_the_tutorial_can_be_pasted_at_a_prompt():
    """There, only a blank line ends a function or a loop, and it always does."""
    for block in re.findall(r"```python\n(.*?)```", TUTORIAL.read_text(), re.DOTALL):
        pending = []
        for line in block.splitlines():
            pending = [] if codeop.compile_command("\n".join([*pending, line])) else [*pending, line]
        assert not pending


@pytest.mark.parametrize("page", [*PAGES, *OTHER_PAGES], ids=lambda page: page.name)
def test_links(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]

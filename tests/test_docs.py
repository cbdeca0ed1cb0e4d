"""Runs each page's examples in order, in an empty folder.

A block that starts with "# file: NAME" is written there, and a `console` block is run line by line.
"""

import codeop
import os
import re
import shlex
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from reference import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(?:<!-- needs: ([^\n]*) -->\n)?```(python|toml|console)\n(.*?)```", re.DOTALL)
TUTORIAL = ROOT / "docs/tutorial.md"
WITH_EXAMPLES = [page for page in PAGES if page != TUTORIAL and BLOCK.search(page.read_text())]


def can_run(need):
    return not need or (need.isidentifier() and find_spec(need))


def run_examples(text, folder):
    blocks = [(kind, code) for need, kind, code in BLOCK.findall(text) if can_run(need)]
    if not blocks:
        pytest.skip("its examples need something that is absent")
    site, script = folder / "site", ""
    (folder / "examples").symlink_to(ROOT / "examples")

    def run(*arguments):
        environment = os.environ | {"PYTHONPATH": str(site), "PIP_TARGET": str(site), "PIP_NO_DEPS": "1"}
        command = [sys.executable, "-P", *arguments]
        result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=240)
        assert result.returncode == 0, result.stdout + result.stderr

    for kind, code in blocks:
        if name := re.match(r"# file: (.*)", code):
            (folder / name[1]).parent.mkdir(exist_ok=True)
            (folder / name[1]).write_text(code)
        elif kind == "console":
            run("-c", script)
            script = ""
            for program, *arguments in map(shlex.split, code.splitlines()):
                run(*([] if program == "python" else ["-m", program]), *arguments)
        else:
            script += code
    run("-c", script)


@pytest.mark.slow
@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
def test_examples(page, tmp_path):
    run_examples(page.read_text(), tmp_path)


# These stand for what the tutorial's reader does in other terminals.
START_SERVER = """```python
import runpy, types
from fastapi.testclient import TestClient
serve = types.SimpleNamespace(**runpy.run_path("examples/serve.py"))
follower = serve.DeltaFollower(ek.load("data/model.safetensors"), "data/deltas")
client = TestClient(serve.make_app(follower.engine, follower))
reply = client.post("/recommend", json=REQUEST).json()
assert reply["known_user"] is False and reply["items"] == [], reply
```
"""
ASK_AGAIN = """```python
follower.catch_up()
reply = client.post("/recommend", json=REQUEST | {"history": seen["10"]}).json()
assert reply["known_user"] is True and reply["items"] == recommend(served, ["10"], 3)[0].tolist(), reply
```
"""


@pytest.mark.slow
@pytest.mark.parametrize("data", ["generated", "RATINGS"])
def test_the_tutorial_with_its_server(data, tmp_path):
    pytest.importorskip("fastapi")
    if data == "RATINGS":
        if not os.environ.get(data):
            pytest.skip("set RATINGS to MovieLens' ratings.csv")
        (tmp_path / "data").mkdir()
        shutil.copy(os.environ[data], tmp_path / "data/ratings.csv")
        shutil.copy(Path(os.environ[data]).with_name("movies.csv"), tmp_path / "data")
    text = TUTORIAL.read_text()
    request = re.search(r"^curl .* -d '(.*)'$", text, re.MULTILINE)[1]
    for heading, block in [("## Take in new users", START_SERVER), ("## From the command line", ASK_AGAIN)]:
        assert heading in text
        text = text.replace(heading, block.replace("REQUEST", request) + heading)
    run_examples(text, tmp_path)
    assert pq.read_table(tmp_path / "data/best.parquet").num_rows > 600


def test_the_tutorial_can_be_pasted_at_a_prompt():
    """There, only a blank line ends a function or a loop, and it always does."""
    for block in re.findall(r"```python\n(.*?)```", TUTORIAL.read_text(), re.DOTALL):
        pending = []
        for line in block.splitlines():
            pending = [] if codeop.compile_command("\n".join([*pending, line])) else [*pending, line]
        assert not pending


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]

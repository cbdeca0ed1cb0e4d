"""Copies the manual to build/manual, from which the site is built. The pages' links are written for the repository."""

import re
import shutil
from pathlib import Path

ROOT = Path(__file__).parents[1]
TARGET = ROOT / "build/manual"
ROOT_PAGES = {"README.md": "index.md", "CHANGELOG.md": "changelog.md"}
OUTSIDE_DOCS = re.compile(r"\]\(\.\./([^)#]+)(#[^)]*)?\)")


def source_page(name):
    """A page that shows one of the repository's files. Search leaves it out, so that it finds the manual first."""
    path = ROOT / name
    if path.suffix == ".md":
        return path.read_text().replace("../" * name.count("/") + "docs/", "../")
    language = "cython" if path.suffix == ".pxi" else path.suffix[1:]
    return f"---\nsearch: {{exclude: true}}\n---\n# `{name}`\n\n````{language}\n{path.read_text()}````\n"


def page_for(name):
    return ROOT_PAGES.get(name, f"source/{name.replace('/', '-').lstrip('.')}.md")


def main():
    pages = {path.name: path.read_text() for path in (ROOT / "docs").glob("*.md")}
    for name, page in ROOT_PAGES.items():
        pages[page] = re.sub(r"\]\((?!https:|#)", "](../", (ROOT / name).read_text()).replace("](../docs/", "](")
    linked = {name for text in pages.values() for name, _ in OUTSIDE_DOCS.findall(text)} - ROOT_PAGES.keys()
    pages = {
        page: OUTSIDE_DOCS.sub(lambda to: f"]({page_for(to[1])}{to[2] or ''})", text) for page, text in pages.items()
    }
    shutil.rmtree(TARGET, ignore_errors=True)
    (TARGET / "source").mkdir(parents=True)
    shutil.copy(ROOT / "docs/speed.svg", TARGET)
    for page, text in (pages | {page_for(name): source_page(name) for name in linked}).items():
        # GitHub needs a bar in a table's code to be escaped, and Python-Markdown would show the backslash.
        (TARGET / page).write_text(re.sub(r"(?m)^\|.*", lambda row: row[0].replace("\\|", "|"), text))


if __name__ == "__main__":
    main()

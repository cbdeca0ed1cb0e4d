"""MkDocs hooks. The pages are written to be read in the repository, and these make their links work on the site too."""

import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]
ROOT_PAGES = {"README.md": "index.md", "CHANGELOG.md": "changelog.md"}
OUTSIDE_DOCS = re.compile(r"\]\(\.\./([^)#]+)\)")


def source_page(name):
    """A page that shows one of the repository's files. Search leaves it out, so that it finds the manual first."""
    path = ROOT / name
    language = "cython" if path.suffix == ".pxi" else path.suffix[1:]
    return f"---\nsearch: {{exclude: true}}\n---\n# `{name}`\n\n````{language}\n{path.read_text()}````\n"


def on_files(files, config):
    for name, page in ROOT_PAGES.items():
        text = re.sub(r"\]\((?!https:|#)", "](../", (ROOT / name).read_text()).replace("](../docs/", "](")
        files.append(File.generated(config, page, content=text))
    linked = {name for page in files.documentation_pages() for name in OUTSIDE_DOCS.findall(page.content_string)}
    for name in sorted(linked - ROOT_PAGES.keys()):
        files.append(File.generated(config, f"source/{name}.md", content=source_page(name)))
    return files


def on_page_markdown(markdown, **_):
    return OUTSIDE_DOCS.sub(lambda link: f"]({ROOT_PAGES.get(link[1], f'source/{link[1]}.md')})", markdown)


def on_page_content(html, **_):
    """GitHub needs a bar in a table's code to be escaped, and Python-Markdown would show the backslash."""
    return re.sub(r"<td>.*?</td>", lambda cell: cell[0].replace("\\|", "|"), html)

"""Holds docs/api.md to the docstrings. Run this file to rewrite that page."""

import dataclasses
import doctest
import inspect
import re
import textwrap
from importlib.util import find_spec
from pathlib import Path

import numpy as np

import embedkit as ek

PAGE = Path(__file__).parent.parent / "docs/api.md"
INTRODUCTION = """# API reference

Every public name, from the docstrings. The examples assume `import numpy as np` and `import embedkit as ek`.
The package ships type annotations. `embedkit_dask` adds
`DaskBackend(client, plan=None, *, timeout=60.0)`,
`lookup_partitions(frame, path, *, keep=(), weights=None, bad_ids="raise")` and `recommend_partitions`; see
[Sharding](sharding.md#dask).
"""
VALUES = {
    "hookimpl": "The decorator that marks a plugin's hooks.",
    "Processor": "The type of a function from `Batch` to `Batch`.",
    "Strategy": "The type of a function from a `TableSpec` and workers to an iterable of lists of `Block`.",
    "record": "The step whose value is the record itself.",
}
# Not made by users, or compiled without a signature that Python can read.
CONSTRUCTORS = {"Backend": "", "Step": "", "Plan": "", "Shard": "", "Batch": "(keys, ids, offsets, weights=None)"}


def signature(function):
    parameters = [
        p.replace(annotation=p.empty, default=... if type(p.default) is object else p.default)
        for p in inspect.signature(function).parameters.values()
        if p.name != "self"
    ]
    return str(inspect.Signature(parameters)).replace("Ellipsis", "...")


def as_markdown(section):
    title, _, body = section.partition(":\n")
    if title == "Example":
        return f"```pycon\n{textwrap.dedent(body)}\n```"
    if title == "Returns":
        return f"**Returns:** {' '.join(body.split())}"
    if title not in ("Args", "Raises"):
        return section
    entries = [" ".join(entry.split()).partition(": ") for entry in re.split(r"\n(?=\S)", textwrap.dedent(body))]
    if title == "Raises":
        return " ".join(["**Raises**", *(f"`{name}`: {text}" for name, _, text in entries)])
    return "\n".join(f"- `{name}`: {text}" for name, _, text in entries)


def text_of(thing, name):
    text = inspect.getdoc(thing)
    assert text and not text.startswith(f"{name}("), f"{name} has no docstring"
    return "\n\n".join(map(as_markdown, text.split("\n\n")))


def members(cls, described):
    """A list of those that one paragraph describes, and then a section for each of the others.

    `described` has the class under which each member stands, so that an inherited one stands only once.
    """
    fields = [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    fields = fields or getattr(cls, "_fields", [])
    short, long = [f"- Fields: {', '.join(f'`{field}`' for field in fields)}"] if fields else [], []
    shared, owners = {}, [owner for owner in cls.__mro__ if owner.__module__.startswith("embedkit")]
    owners = owners[:1] if issubclass(cls, ek.pipeline.Step) else owners
    for name in dict.fromkeys(name for owner in owners for name in vars(owner)):
        if name.startswith("_") or name in fields:
            continue
        member = getattr(cls, name)
        if isinstance(member, int | float | tuple):  # a default, or an attribute of a plugin protocol
            short += [f"- `.{name}`: `{member!r}`"] if member else []
            continue
        call, text = signature(member) if callable(member) else "", text_of(member, name)
        if (first := described.setdefault((name, call, text), cls.__name__)) != cls.__name__:
            shared.setdefault(first, []).append(f"`.{name}`")
        elif "\n\n" in text:
            long.append(f"#### `{cls.__name__}.{name}{call}`\n\n{text}")
        else:
            short.append(f"- `.{name}{call}`: {' '.join(text.split())}")
    short += [f"- As in `{first}`: {', '.join(names)}" for first, names in shared.items()]
    return ["Members:", "\n".join(short), *long] if short else long


def sections(module, described):
    yield f"## {module.__name__}"
    things = {name: getattr(module, name) for name in module.__all__}
    for name, thing in things.items():
        if name in VALUES:
            yield f"### `{name}`\n\n{VALUES[name]}"
        elif not inspect.ismodule(thing):
            parameters = CONSTRUCTORS[name] if name in CONSTRUCTORS else signature(thing)
            yield f"### `{name}{parameters}`\n\n{text_of(thing, name)}"
            if inspect.isclass(thing):
                yield from members(thing, described)
    for thing in things.values():
        if inspect.ismodule(thing):
            yield from sections(thing, described)


def reference():
    return "\n".join([INTRODUCTION, "\n\n".join(sections(ek, {})), ""])


def test_the_public_names_are_those_of_the_reference():
    assert reference() == PAGE.read_text()


def test_the_examples_give_what_they_show(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples, runner = re.findall(r"```pycon\n(.*?)```", PAGE.read_text(), re.DOTALL), doctest.DocTestRunner()
    for example in examples:
        if not re.search("(import|from) torch", example) or find_spec("torch"):
            runner.run(doctest.DocTestParser().get_doctest(example, {"np": np, "ek": ek}, "api.md", None, 0))
    assert runner.failures == 0 and len(examples) > 30


if __name__ == "__main__":
    PAGE.write_text(reference())

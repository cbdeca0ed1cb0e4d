"""Holds docs/api.md to the docstrings. Run this file to rewrite that page."""

import dataclasses
import inspect
from pathlib import Path

import embedkit as ek

PAGE = Path(__file__).parent.parent / "docs/api.md"
INTRODUCTION = """# API reference

Every public name, from the docstrings. The package ships type annotations. `embedkit_dask` adds
`DaskBackend(client, plan=None, *, timeout=60.0)` and
`lookup_partitions(frame, path, *, keep=(), weights=None, bad_ids="raise")`; see [Sharding](sharding.md#dask).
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


def text_of(thing, name):
    text = inspect.getdoc(thing)
    assert text and not text.startswith(f"{name}("), f"{name} has no docstring"
    return text


def members(cls):
    fields = [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    fields = fields or getattr(cls, "_fields", [])
    if fields:
        yield f"- Fields: {', '.join(f'`{field}`' for field in fields)}"
    owners = [owner for owner in cls.__mro__ if owner.__module__.startswith("embedkit")]
    owners = owners[:1] if issubclass(cls, ek.pipeline.Step) else owners
    for name in dict.fromkeys(name for owner in owners for name in vars(owner)):
        if not name.startswith("_") and name not in fields:
            member = getattr(cls, name)
            call = signature(member) if callable(member) else ""
            yield f"- `.{name}{call}`: {' '.join(text_of(member, name).split())}"


def sections(module):
    yield f"## {module.__name__}"
    things = {name: getattr(module, name) for name in module.__all__}
    for name, thing in things.items():
        if name in VALUES:
            yield f"### `{name}`\n\n{VALUES[name]}"
        elif not inspect.ismodule(thing):
            parameters = CONSTRUCTORS[name] if name in CONSTRUCTORS else signature(thing)
            yield f"### `{name}{parameters}`\n\n{text_of(thing, name)}"
            if inspect.isclass(thing) and (listed := "\n".join(members(thing))):
                yield listed
    for thing in things.values():
        if inspect.ismodule(thing):
            yield from sections(thing)


def reference():
    return "\n".join([INTRODUCTION, "\n\n".join(sections(ek)), ""])


def test_the_public_names_are_those_of_the_reference():
    assert reference() == PAGE.read_text()


if __name__ == "__main__":
    PAGE.write_text(reference())

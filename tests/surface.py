"""The public names, parameters and flags as plain data, and the ways in which a change to them breaks a caller."""

import dataclasses
import inspect

import embedkit as ek
from embedkit.cli.main import build_parser

REQUIRED = "required"
BY_POSITION = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
VARIADIC = ("VAR_POSITIONAL", "VAR_KEYWORD")


def parameters(function):
    """[name, kind, default] for each parameter, or None if it cannot be called or Python cannot tell."""
    try:
        found = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return None
    return [[p.name, p.kind.name, _default(p.default)] for p in found if p.name != "self"]


def _default(value):
    return REQUIRED if value is inspect.Parameter.empty else "..." if type(value) is object else repr(value)


def _members(cls):
    fields = [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    yield from ((field, None) for field in fields)
    for owner in cls.__mro__:
        for name in vars(owner) if owner.__module__.startswith("embedkit") else ():
            if not name.startswith("_") or name in ("__call__", "__getitem__", "__contains__", "__iter__"):
                yield name, parameters(getattr(cls, name))


def names(module=ek):
    """(dotted name, parameters) for all that `module` exports, members of classes included."""
    for name in module.__all__:
        thing, dotted = getattr(module, name), f"{module.__name__}.{name}"
        if inspect.ismodule(thing):
            yield from names(thing)
        elif inspect.isclass(thing):
            yield dotted, parameters(thing)
            yield from ((f"{dotted}.{member}", its_parameters) for member, its_parameters in _members(thing))
        else:
            yield dotted, parameters(thing) if inspect.isfunction(thing) else None


def commands():
    """(command, its arguments as parameters). A flag is a keyword, whose kind includes how it takes values."""
    for name, parser in build_parser()._subparsers._group_actions[0].choices.items():
        arguments = [
            [
                flag,
                f"flag {type(action).__name__} {action.nargs}",
                REQUIRED if action.required else repr(action.default),
            ]
            if action.option_strings
            else [action.dest, "POSITIONAL_ONLY", REQUIRED]
            for action in parser._actions
            for flag in action.option_strings or [action.dest]
        ]
        flags = [action for action in parser._actions if action.option_strings]
        choices = [[f"{flag.option_strings[-1]} {c}", "choice", ""] for flag in flags for c in flag.choices or ()]
        yield f"command {name}", arguments + choices


def describe():
    return dict([*names(), *commands()])


def _broken_calls(released, current):
    now = {name: (kind, default) for name, kind, default in current}
    for name, kind, default in released:
        if name not in now:
            yield f"lost {name}"
        elif now[name][0] != kind or default not in (REQUIRED, now[name][1]):
            yield f"changed {name} from {(kind, default)} to {now[name]}"
    before, after = ([name for name, kind, _ in side if kind in BY_POSITION] for side in (released, current))
    if after[: len(before)] != before:
        yield f"takes {after} by position, not {before}"
    for name in now.keys() - {name for name, _, _ in released}:
        if now[name][1] == REQUIRED and now[name][0] not in VARIADIC:
            yield f"now requires {name}"


def breaks(released, current):
    """What a program that was written against `released` would trip over."""
    for name, its_parameters in released.items():
        if name not in current:
            yield f"{name} is gone"
        elif its_parameters is not None:
            yield from (f"{name} {change}" for change in _broken_calls(its_parameters, current[name] or []))


def short_name(described_break):
    """The function, member or command that one of `breaks` is about, without its module or class."""
    return described_break.removeprefix("command ").split()[0].rpartition(".")[2]

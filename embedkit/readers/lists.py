"""Lists that a program printed into one cell. Items come back as text, so that the model decides what they are."""

import ast
import json
import re
import warnings
from collections.abc import Callable
from functools import partial

from .._checks.brevity import shown

Items = list[str | None]

_NUMERAL = r"(np\.\w+\()?[+-]?[0-9.][0-9.e+-]*\)?"
# Patterns for Python's `re` and for pyarrow alike. They pass over titles such as "[REC]" and "(500) Days".
LOOKS_LIKE_A_LIST = "(?s)^(" + "|".join([
    r"""\[\s*(["'].*["']\s*)?\]|\[np\..*\]""",
    r"\[[^\[\]]*,[^\[\]]*\]",
    rf"\[\s*{_NUMERAL}(\s+{_NUMERAL})+\s*\]",
    r"""\{\}|\{[^{}:]*,[^{}:]*\}|\{[^{}"':][^{}]*,[^{}]*\}|\{"[^"]*"(,.*)?\}|\{'[^']*'(,.*)?\}""",
    rf"""\(\)|c?\(["'].*["'],(\s*["'].*["'])?\)|c?\({_NUMERAL}(,|(,\s*{_NUMERAL})+)\)""",
]) + ")$"  # fmt: skip
MAY_BE_A_LIST_OF_ONE = r"^(\[[^\[\]]+\]|\{[^{}:]+\})$"

_POSTGRES_ITEM = re.compile(r'\s*+(?:"(?P<quoted>(?:[^"\\]|\\.)*+)"\s*|(?P<bare>[^"{},\\]++))(?:,(?!\Z)|\Z)', re.DOTALL)
_POSTGRES_BOUNDS = re.compile(r"\A\[-?[0-9]+:-?[0-9]+\]=")
_PYTHON_ITEM = re.compile(
    r"""\s*+(?P<call>np\.\w+\()?"""
    r"""(?:(?P<quoted>'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")|(?P<bare>[\w.+<>-]++))"""
    r"""(?(call)\))(?:\s*+,\s*+|\s++|\Z)"""
)
_PYTHON_NULLS = ("None", "nan", "NA", "<NA>")
_BRACKETS = ("[]", "{}", "()")


def _inside(cell: str, *brackets: str) -> str:
    if len(cell) < 2 or cell[0] + cell[-1] not in brackets:
        raise ValueError("it lacks the brackets")
    return cell[1:-1]


def _matches(item: re.Pattern[str], text: str) -> list[re.Match[str]]:
    """One match after another, which together must cover the text."""
    matches, place = [], 0
    while place < len(text):
        if not (match := item.match(text, place)):
            raise ValueError(f"it cannot be read from {shown(text[place:])} on")
        matches.append(match)
        place = match.end()
    return matches


def _json(cell: str) -> Items:
    try:
        items = json.loads(cell, parse_int=str, parse_float=str, parse_constant=str)
    except (ValueError, RecursionError):
        raise ValueError("it is not valid JSON") from None
    if not isinstance(items, list) or not all(item is None or isinstance(item, str) for item in items):
        raise ValueError("it holds more than numbers and strings")
    return items


def _postgres(cell: str) -> Items:
    items: Items = []
    for match in _matches(_POSTGRES_ITEM, _inside(_POSTGRES_BOUNDS.sub("", cell), "{}").strip()):
        if match["bare"] is None:
            items.append(re.sub(r"(?s)\\(.)", r"\1", match["quoted"]))
        else:
            items.append(None if (bare := match["bare"].strip()).upper() == "NULL" else bare)
    return items


def _python_string(literal: str) -> str:
    if "\\" not in literal:
        return literal[1:-1]
    try:
        with warnings.catch_warnings(action="ignore"):  # about an unknown escape, which keeps its backslash
            return str(ast.literal_eval(literal))
    except SyntaxError:
        raise ValueError(f"{literal:.20} has a broken escape") from None


def _python(cell: str) -> Items:
    """A printed list's items. `ast.literal_eval` on the whole cell would join NumPy's ['a' 'b'] into one string."""
    items: Items = []
    for match in _matches(_PYTHON_ITEM, _inside(cell.removeprefix("c"), *_BRACKETS).strip()):
        if match["bare"] == "...":
            raise ValueError("NumPy left items out when it printed the array; write lists with json.dumps")
        if match["bare"] is None:
            items.append(_python_string(match["quoted"]))
        else:
            items.append(None if match["bare"] in _PYTHON_NULLS else match["bare"])
    return items


def _bracketed(form: str, cell: str) -> Items:
    inside = _inside(cell, form[0] + form[-1])
    return [None if item in ("", "null", "NULL") else item for item in inside.split(form[1:-1])] if inside else []


_NAMED_FORMS: dict[str, tuple[Callable[[str], Items], str]] = {
    "json": (_json, 'a JSON list, such as [1, 2] or ["a", "b"]'),
    "postgres": (_postgres, "a PostgreSQL array, such as {a,b}"),
    "python": (_python, "a Python list, such as ['a', 'b']"),
    "numpy": (_python, "a NumPy array, such as [1 2]"),
    "spark": (partial(_bracketed, "[, ]"), "a Spark array, such as [a, b]"),
}


def is_separator(form: str) -> bool:
    """Whether `form` is only what stands between the items. The other forms have brackets."""
    return form not in _NAMED_FORMS and not (len(form) > 2 and form[0] + form[-1] in _BRACKETS)


def read_list(cell: str, form: str) -> Items:
    read, example = _NAMED_FORMS.get(form) or (partial(_bracketed, form), f"a list of the form {form:.20}")
    try:
        items = read(cell)
        if "\\" in cell:  # only an escape can spell half of a surrogate pair, which UTF-8 cannot hold
            "".join(filter(None, items)).encode()
    except UnicodeEncodeError:
        raise ValueError(f"{shown(cell)} has a lone surrogate, which is not a character") from None
    except ValueError as error:
        raise ValueError(f"{shown(cell)} is not {example}: {error}") from None
    return items


def form_of(cell: str) -> str | None:
    """The form to suggest for a cell, if one reads it."""
    if cell[1:].startswith(("'", '"', "np.")):
        forms = ["json", "postgres", "python"] if "'" not in cell[:2] else ["python"]
    elif "," in cell:
        forms = ["json", "postgres", "spark" if ", " in cell else "[,]", "python"]
    else:
        forms = ["json", "postgres", "spark" if re.match(r"\[\s*[^\s0-9.+-]", cell) else "numpy"]
    for form in forms:
        try:
            read_list(cell, form)
        except ValueError:
            continue
        return form
    return None

"""The files that `train` and `update` read whole: a log, and perhaps catalogues of users and items."""

import re
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from .._checks.brevity import shown
from .._checks.errors import context_of
from ..batch.arrow import pyarrow
from ..readers.whole import KINDS, WholeInput
from . import inputs
from .common import assignments, refuse_overwriting

LOG, CATALOGUES = "log", ("users", "items")
_ROW = re.compile(r"(?<=, )row ([0-9]+)(?=:)|(?<= in )row ([0-9]+)\b")


def add_catalogue_arguments(parser: ArgumentParser) -> None:
    for role in CATALOGUES:
        parser.add_argument(f"--{role}", metavar="FILE", help=f"a row for each {role[:-1]}: its id, and side features")
        parser.add_argument(f"--{role}-names", metavar="A,B,C", help=f"as --names, for the file of --{role}")


def _as_labels(column: Any) -> Any:
    """CSV has booleans only as words."""
    if "string" not in str(column.type):
        return column
    compute = pyarrow(".compute")
    words = compute.utf8_lower(column.cast("string"))
    is_word = compute.is_in(words, pyarrow().array(["true", "false", "0", "1"]))
    return words.cast("bool") if compute.all(is_word).as_py() else column


class Frames:
    """`required` has the columns of each file that may be given, by its role. `with_others` are read in full."""

    def __init__(
        self, arguments: Namespace, required: Mapping[str, Sequence[str]], with_others: Sequence[str] = ()
    ) -> None:
        flags = {flag: assignments(getattr(arguments, flag), f"--{flag}") for flag in ("column", "type", "list")}
        renamed, types, forms = flags.values()
        options, self._inputs = inputs.reading_options(arguments), dict[str, WholeInput]()
        options.empty_rows = options.empty_rows or "skip"  # a row without a user, an item or a label teaches nothing
        for role, names in required.items():
            if (path := getattr(arguments, role)) is not None:
                refuse_overwriting(arguments.model, path)
                own = options
                if role != LOG:
                    own = replace(options, names=inputs.names_in(getattr(arguments, f"{role}_names")))
                self._inputs[role] = WholeInput(path, names, role in with_others, renamed, types, forms, own)
        read = {name for its in self._inputs.values() for name in its.names}
        found = {name for its in self._inputs.values() for name in its.renamed}
        for flag, given in flags.items():
            if unused := given.keys() - (found if flag == "column" else read):
                name = min(unused)
                raise ValueError(f"--{flag} {shown(f'{name}={given[name]}')} is for no column that is read")

    def read(self, kinds: Mapping[str, str], ids: Sequence[str] = (), label: str | None = None) -> dict[str, Any]:
        """The table of each file that has rows, by role.

        A column that `kinds` lacks is what its cells hold. A column of `ids` is of one kind in all the files.
        """
        found = {
            role: its.kinds([name for name in its.names if name not in kinds and name not in its.types])
            for role, its in self._inputs.items()
        }
        kinds = dict(kinds)
        for name in set(ids) - kinds.keys():
            widest = max((its.get(name, KINDS[0]) for its in found.values()), key=KINDS.index)
            kinds[name] = "text" if widest == "text" else "id"  # pandas writes 7.0 in a column that has had gaps
        tables = {role: its.read(found[role] | kinds) for role, its in self._inputs.items()}
        if label is not None and (log := tables.get(LOG)) is not None:
            tables[LOG] = log.set_column(log.schema.get_field_index(label), label, _as_labels(log[label]))
        return {role: table for role, table in tables.items() if table is not None}

    @property
    def notes(self) -> list[str]:
        return [f"{its.path}: {note}" for its in self._inputs.values() for note in its.notes]

    @contextmanager
    def placing_errors(self) -> Iterator[None]:
        """Give a model's error the file and the line, in place of the table and the row."""
        try:
            yield
        except (ValueError, TypeError) as error:
            places, cause = context_of(error)
            role = next((place for place in places if place in CATALOGUES), LOG)
            if (source := self._inputs.get(role)) is None:
                raise
            cause = _ROW.sub(lambda match: source.place_of(int(match[1] or match[2])), cause)
            raise ValueError(": ".join([source.path, *(its for its in places if its != role), cause])) from None

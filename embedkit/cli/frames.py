"""The files that `train` and `update` read whole: a log, and perhaps catalogues of users and items."""

import re
from argparse import ArgumentParser, Namespace
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from .._checks.brevity import shown
from .._checks.errors import RowError, context_of
from ..engine.feature import Feature
from ..models import ALS, FactorizationMachine
from ..models.base import description_of
from ..readers.cells import BOOLEAN
from ..readers.whole import WHOLE, WholeInput
from . import inputs
from .common import assignments, refuse_overwriting
from .unknown_ids import IdCheck, first_vocabulary

LOG, CATALOGUES = "log", ("users", "items")
_ROW = re.compile(r"(?<=, )row ([0-9]+)(?=:)|(?<= in )row ([0-9]+)\b")


def add_catalogue_arguments(parser: ArgumentParser) -> None:
    for role in CATALOGUES:
        parser.add_argument(f"--{role}", metavar="FILE", help=f"a row for each {role[:-1]}: its id, and side features")
        parser.add_argument(f"--{role}-names", metavar="A,B,C", help=f"as --names, for the file of --{role}")


def booleans_of(model: ALS | FactorizationMachine, prefix: str = "") -> dict[str, str]:
    """The kind of each column that held booleans in the fit. `prefix` is that of its feature's name."""
    names = description_of(model.engine)["booleans"]
    return {name.removeprefix(prefix): BOOLEAN for name in names if name.startswith(prefix)}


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

    def read(self, kinds: Mapping[str, Mapping[str, str]], ids: Sequence[str] = ()) -> dict[str, Any]:
        """The table of each file that has rows, by role.

        A column that its role's `kinds` lack is what its cells hold. One of `ids` is of the same kind in all the files.
        """
        found = {
            role: its.kinds([name for name in its.names if name not in {*kinds.get(role, ()), *its.types}])
            for role, its in self._inputs.items()
        }
        of_ids = {
            name: "id" if {its.get(name, "id") for its in found.values()} <= {"id", WHOLE} else "text" for name in ids
        }
        tables = {}
        for role, its in self._inputs.items():
            own = {name: "number" if kind == WHOLE else kind for name, kind in found[role].items()}
            if (table := its.read({**own, **of_ids, **kinds.get(role, {})})) is not None:
                tables[role] = table
        return tables

    def require_known_spellings(
        self, role: str, table: Any, features: Iterable[Feature], unless: Collection[Any]
    ) -> None:
        """Refuse text that would pass for a new value, but is a known one in another spelling, or a list of them."""
        source = self._inputs[role]
        for feature in features:
            if first_vocabulary(feature) is not None and not {key := feature.keys[0], None} & set(unless):
                try:
                    IdCheck(key, feature, key not in source.types, is_filter=False).see(table[key])
                except RowError as error:
                    place = f"{source.path}: {source.place_of(error.row)}, column {shown(key)}"
                    raise ValueError(f"{place}: {error.cause}") from None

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

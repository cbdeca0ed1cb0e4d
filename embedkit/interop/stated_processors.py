"""Builds the processors that a config states, with options that may lie in files or in the checkpoint."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .._checks import require
from .._checks.brevity import shown
from .._checks.errors import blaming
from ..plugins.members import is_vocabulary, rows_needed
from ..plugins.protocols import Processor
from ..plugins.registry import make_processor
from ..tables.table import Table
from .state_dict import StateDict
from .value_files import ENTRIES, read_values


def _is_source(value: object) -> bool:
    return isinstance(value, Mapping) and ("file" in value or "tensor" in value)


def _made(name: str, options: Mapping[str, Any]) -> Processor:
    try:
        return make_processor(name, **options)
    except (TypeError, ValueError) as error:
        if not isinstance(ids := options.get("ids"), str):
            raise
        raise ValueError(f"{error}; to read the ids from a file, write ids = {{file = {ids!r:.200}}}") from None


class StatedProcessors:
    """Paths are relative to `folder`. `files` are those read so far."""

    def __init__(self, state: StateDict, folder: Path) -> None:
        self._state, self._folder = state, folder
        self.files: list[str] = []
        self._shared: dict[str, Processor] = {}
        self._rows_assumed: dict[int, str] = {}  # by id(), the vocabularies whose files say nothing of rows

    def _located(self, source: Mapping[str, Any]) -> dict[str, Any]:
        """The source in one spelling, without entries that are false, so that equal sources compare equal."""
        if "tensor" in source:
            return {"tensor": self._state.find(require.section(source, {"tensor": str}, "a tensor")["tensor"])}
        require.section(source, ENTRIES, "a file")
        path = self._folder / source["file"]
        # The file itself may be a link to one without a suffix, and the suffix says how to read it.
        entries = {**source, "file": path.parent.resolve() / path.name}
        return {entry: entries[entry] for entry in ENTRIES if entries.get(entry, False) is not False}

    def _loaded(self, option: str, source: Mapping[str, Any]) -> dict[str, Any]:
        """The option's values, and `rows` too if the source gives them."""
        if "tensor" in source:
            return {option: np.array(self._state.entries[source["tensor"]].read())}
        items, rows, files = read_values(source)
        self.files += files
        return {option: items} if rows is None else {option: items, "rows": rows}

    def _with_sources(self, name: str, options: dict[str, Any], sources: dict[str, dict[str, Any]]) -> Processor:
        places = {option: str(source.get("file") or source["tensor"]) for option, source in sources.items()}
        for option, source in sources.items():
            with blaming(places[option]):
                loaded = self._loaded(option, source)
                if twice := loaded.keys() & options.keys():
                    raise ValueError(f"{twice.pop()} is given twice")
            options = options | loaded
        with blaming(" and ".join(dict.fromkeys(places.values()))):
            processor = _made(name, options)
        files = [source for source in sources.values() if "file" in source]
        states_rows = "rows" in options or any("first_row" in source for source in files)
        if is_vocabulary(processor) and files and not states_rows:
            self._rows_assumed[id(processor)] = str(files[0]["file"])
        return processor

    def _live(self, name: str, options: dict[str, Any], table: str, key: object) -> Processor:
        """The vocabulary for a feature of this table and key.

        A row belongs to one id, so all features of a table need one vocabulary. Features of one key can share one too.
        """
        statements = [repr((name, sorted(options.items()), use)) for use in (("table", table), ("key", key))]
        known = [self._shared[statement] for statement in statements if statement in self._shared]
        vocabulary = known[0] if known else _made(name, options)
        for statement in statements:
            self._shared.setdefault(statement, vocabulary)
        return vocabulary

    def build(self, entry: object, table: str, key: object) -> Processor:
        """From a name, or from `{name = ..., OPTION = ...}`, for a feature of this table and key."""
        options = dict({"name": entry} if isinstance(entry, str) else require.typed(entry, Mapping, "a processor"))
        if "name" not in options:
            raise ValueError('it has no name; write it like {name = "truncate", length = 50}')
        name = require.typed(options.pop("name"), str, "a processor's name")
        verbatim = require.typed(options.pop("options", {}), Mapping, "options")
        sources = {key: self._located(options.pop(key)) for key in sorted(options) if _is_source(options[key])}
        if twice := verbatim.keys() & options.keys():
            raise ValueError(f"{twice.pop()} is given twice")
        options |= verbatim
        if not sources:
            return self._live(name, options, table, key) if name == "vocabulary" else _made(name, options)
        # NumPy's repr leaves out the middle of an array, so arrays are compared by identity.
        spelled = sorted((key, id(value) if hasattr(value, "shape") else value) for key, value in options.items())
        statement = repr((name, spelled, sources))
        if statement not in self._shared:
            self._shared[statement] = self._with_sources(name, options, sources)
        return self._shared[statement]

    def check_fit(self, chain: Sequence[Processor], table: Table) -> None:
        """A vocabulary and a table of different sizes are the only sign of ids that are off by a row."""
        needed = rows_needed(chain)
        if needed is None:
            return
        sizes = f"its processors give rows up to {needed - 1}, but table {shown(table.name)} has {table.rows} rows"
        if needed > table.rows:
            raise ValueError(f"{sizes}; a header or a comment in a list of ids counts as an id")
        for processor in chain:
            if id(processor) in self._rows_assumed and rows_needed([processor]) == needed < table.rows:
                raise ValueError(
                    f"{sizes}; beside the file {self._rows_assumed[id(processor)]}, set first_row to the row of its "
                    "first id: 0, or 1 if row 0 is reserved"
                )

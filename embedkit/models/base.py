"""What the ready models share. A fitted model is its engine, whose metadata describes it."""

import json
from collections.abc import Mapping
from typing import Any

from .._checks import require
from .._native.runtime.quota import usable_memory
from .._native.runtime.threads import check_threads
from .._system.files import StrPath
from .._system.text import show_bytes
from ..engine import Engine
from ..engine.engine import model_of
from ..engine.model import READY_MODEL
from ..storage.model import write_engine
from ..tables.formats import FORMATS
from ..tables.table import Table
from ..training.deltas import write_changes


def description_of(engine: Engine) -> dict[str, Any]:
    description: dict[str, Any] = require.typed(
        json.loads(engine.metadata[READY_MODEL]), dict, "the model's description"
    )
    return description


def tables_of_vectors(tables: Mapping[str, Table]) -> list[str]:
    """Those that a format is for. The others hold one count or bias in a row, which must stay exact."""
    return [name for name, table in tables.items() if table.dim > 1]


def require_memory(needed: int, advice: str) -> None:
    if needed > (limit := usable_memory()):
        raise MemoryError(f"this fit needs about {show_bytes(needed)}, but there is only {show_bytes(limit)}; {advice}")


def optional_number(value: Any, what: str, low: float, high: float) -> float | None:
    if value is not None and not low <= (value := require.number(value, what)) <= high:
        raise ValueError(f"{what} must be from {low:g} to {high:g}, or None, not {value}")
    return None if value is None else float(value)


class ReadyModel:
    def __init__(self, wanted: Mapping[str, Any], threads: int | None) -> None:
        check_threads(threads)
        self._wanted, self._threads = dict(wanted), threads
        self._fitted: Any = None  # one object with an `engine`, so that a new fit replaces the old in one step

    def _state(self) -> Any:
        if self._fitted is None:
            raise ValueError(f"this {type(self).__name__} has not been fitted; call fit, or ek.models.load")
        return self._fitted

    @property
    def engine(self) -> Engine:
        """The engine with the model's tables and vocabularies."""
        engine: Engine = self._state().engine
        return engine

    @property
    def version(self) -> str:
        """As `Engine.version`."""
        return self.engine.version

    @property
    def settings(self) -> dict[str, Any]:
        """The constructor's settings, with those that the fit has chosen in place of None."""
        return dict(self._wanted if self._fitted is None else self._wanted | description_of(self.engine)["settings"])

    @property
    def validation(self) -> dict[str, float]:
        """The figures on the part of the data by which the settings were chosen. It is empty if none were."""
        return dict(description_of(self.engine)["validation"])

    def _formats(self, format: str | None) -> dict[str, str]:
        if format is None:
            return {}
        return dict.fromkeys(tables_of_vectors(self.engine.tables), require.choice(format, FORMATS, "format"))

    def save(self, path: StrPath, *, format: str | None = None) -> None:
        """Write the whole model as one file, for `ek.models.load`, `ek.load` and the commands.

        Args:
            path: An old file there stays whole until the new one is.
            format: One to convert the vectors to. A model in a quantized format only answers and takes deltas.
        """
        write_engine(self.engine, path, formats=self._formats(format))

    def save_delta(self, path: StrPath, since: str, *, format: str | None = None) -> str:
        """Write the changes after an earlier `version`, as `Trainer.save_delta` does, and return the new version."""
        return write_changes(model_of(self.engine), path, since, self._formats(format))

    def apply(self, path: StrPath) -> bool:
        """Bring the model up to date from a delta, as `Engine.apply` does."""
        return self.engine.apply(path)

    def __repr__(self) -> str:
        settings = ", ".join(
            f"{name}={value:.3g}" if isinstance(value, float) else f"{name}={value!r}"
            for name, value in self.settings.items()
        )
        return f"{type(self).__name__}({settings})" + ("" if self._fitted is None else f", fitted on {self._fitted}")


def adopted(engine: Engine, description: Mapping[str, Any] | None = None) -> Engine:
    """Make an engine a ready model's: it tracks its changes, and takes deltas as well."""
    model = model_of(engine)
    if description is not None:
        model.metadata = {READY_MODEL: json.dumps(description)}
    model.relays = True
    model.track_changes()
    return engine

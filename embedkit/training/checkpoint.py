"""A model file with a trainer's state in it. docs/formats.md describes it."""

from collections.abc import Mapping
from typing import Any

from .._checks import require
from .._checks.coerce import Array
from .._system.files import StrPath
from ..engine import Engine
from ..engine.engine import options_of, with_metadata
from ..storage.container import Container
from ..storage.reader import ModelFile
from ..storage.writer import TrainingState, write_model
from .optimizers import OPTIMIZERS, Optimizer, settings_of

_FIELDS: dict[str, Any] = {"optimizers": list, "tables": int | dict, "processors": int | None, "bad_ids": str}


def write(
    path: StrPath,
    engine: Engine,
    optimizer: Optimizer | Mapping[str, Optimizer],
    processors: Optimizer | None,
    arrays: Mapping[str, Array],
) -> None:
    distinct: dict[Optimizer, int] = {}  # one that is used twice is still one after loading, with one `lr`

    def index(its: Optimizer) -> int:
        return distinct.setdefault(its, len(distinct))

    tables = (
        {name: index(its) for name, its in optimizer.items()} if isinstance(optimizer, Mapping) else index(optimizer)
    )
    settings: dict[str, Any] = {"tables": tables, "processors": processors and index(processors)}
    settings |= {"optimizers": list(map(settings_of, distinct)), "bad_ids": options_of(engine)["bad_ids"]}
    write_model(path, engine.features, {}, metadata=engine.metadata, training=TrainingState(settings, arrays))


def _optimizer(entry: object) -> Optimizer:
    entry = require.section(entry, {"name": str, "options": dict}, "an optimizer", ("name", "options"))
    return OPTIMIZERS[require.choice(entry["name"], OPTIMIZERS, "an optimizer")](**entry["options"])


class Checkpoint:
    def __init__(self, path: StrPath, threads: int | None) -> None:
        self._model = model = ModelFile(Container(path))
        if "training" not in model.manifest:
            raise ValueError(
                "a model with no training state; to train it afresh, give ek.load(path, mmap=False) to Trainer"
            )
        settings = require.section(model.manifest["training"], _FIELDS, "its training state", _FIELDS)
        model.verify()  # a trainer would spread any damage
        optimizers = list(map(_optimizer, settings["optimizers"]))

        def chosen(index: object) -> Optimizer:
            return optimizers[require.whole_number(index, "an optimizer's index", 0, len(optimizers) - 1)]

        tables = settings["tables"]
        self.optimizer = {name: chosen(i) for name, i in tables.items()} if isinstance(tables, dict) else chosen(tables)
        self.processors = None if settings["processors"] is None else chosen(settings["processors"])
        self.engine = Engine(model.features(mmap=False), bad_ids=settings["bad_ids"], threads=threads)
        with_metadata(self.engine, model.metadata)

    def fill(self, arrays: Mapping[str, Array]) -> None:
        for name, array in arrays.items():
            self._model.read_into(array, f"training.{name}")

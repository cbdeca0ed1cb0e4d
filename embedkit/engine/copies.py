"""Copies of a model, which share no writable memory with it: for `astype`, for `updated`, and in pickles."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..tables.held import Action
from ..tables.memory import own_copy
from ..tables.table import Table
from .feature import Feature, changed, tables_of
from .model import Model, Options
from .states import becoming, by_place, copied


def own_features(features: Sequence[Feature], copy_table: Callable[[Table], Table] = own_copy) -> list[Feature]:
    tables, memo = {name: copy_table(table) for name, table in tables_of(features).items()}, dict[int, Any]()
    return [
        changed(f, table=tables[f.table.name], processors=tuple(copied(its, memo) for its in f.processors))
        for f in features
    ]


def copy_of(
    model: Model,
    features: Sequence[Feature],
    copy_table: Callable[[Table], Table] = own_copy,
    options: Options | None = None,
) -> Model:
    """A model with copies of these features, and with the same metadata and version."""
    if not model.peers.whole_tables:
        raise ValueError(f"a model on a {model.backend_name} cannot be copied; save it, and load that file")
    with model.lock:
        version, records = model.version_for_export(features), model.records_for(features)
        features = own_features(features, copy_table)
    copy = Model(features, options or model.options)
    copy.metadata, copy.records, copy.version = model.metadata_for(features), records, version
    copy.recipe.token = model.recipe.token  # its processors are only copies, so it prepares batches alike
    return copy


class LastPart(dict[str, Any]):
    """The last part of a pickle of a model, which is unpickled as a dict.

    No lock can be held while `pickle` works through the earlier parts, so they may hold half a change. If there has
    been one since `writes`, the dict has a whole copy as "features", and all that `later()` gives.
    """

    def __init__(self, model: Model, later: Callable[[], Mapping[str, Any]] | None = None) -> None:
        with model.lock:
            self._model, self._later, self._writes = model, later, model.gate.writes

    def __reduce__(self) -> tuple[Any, ...]:
        model = self._model
        with model.lock:
            part: dict[str, Any] = {"version": model.version_for_export(model.features).settle().ends}
            # A trainer's pickle may follow one of its engine that was made earlier.
            if model.gate.writes != self._writes or (self._later and model.gate.writes != model.writes_when_pickled):
                part |= {"features": own_features(model.features), **(self._later() if self._later else {})}
            if self._later is None:
                model.writes_when_pickled = model.gate.writes
                part |= {"records": model.records_for(model.features)} if model.records else {}
        return dict, (part,)


def catching_up(features: Sequence[Feature], later: Sequence[Feature]) -> list[Action]:
    """The actions that give the tables and processors from a pickle's earlier parts the contents of its last."""
    old, new = ([*tables_of(its).values(), *by_place(its).values()] for its in (features, later))
    return [action for one, other in zip(old, new, strict=True) if one is not other for action in becoming(one, other)]

"""`Trainer.save_delta`: gathering what changed after a version."""

from collections.abc import Mapping
from dataclasses import replace

from .._checks.brevity import shown
from .._checks.coerce import Array
from .._checks.errors import RowError
from ..containers.delta_file import Delta, TableRows, VocabularyRows
from ..engine.engine import formats_by_table
from ..engine.model import PARAMETERS, Model
from ..storage.writer import first_not_finite, refuse_diverged
from ..tables import formats
from ..tables.table import Table, spread_of


def _table_rows(table: Table, rows: Array, values: Array, format: str) -> TableRows:
    spec, source = replace(table.spec, format=format), formats.LAYOUTS[table.format]
    if len(rows) and not source.quantized and (place := first_not_finite(values, source)) is not None:
        refuse_diverged(table, int(rows[place]))
    try:
        return TableRows(spec, rows, formats.converted(values, source, formats.LAYOUTS[format], table.dim))
    except RowError as error:
        raise ValueError(f"table {shown(table.name)}: row {rows[error.row]} {error.cause}") from None


def gather(model: Model, since: str, format: str | Mapping[str, str] | None) -> Delta:
    """Copies of all that changed after `since`. Hold the model's lock."""
    if model.tracker is None:
        raise ValueError("changes are not tracked; build the Trainer with track_changes=True before the first export")
    wanted, version = formats_by_table({} if format is None else format, model.tables), model.version.settle()
    changed = model.tracker.changed_since(since, version, model.tracker.stamps)
    tables, portions = [], {}
    for name, table in model.tables.items():
        rows = changed[f"tables.{name}"]
        if (spread := spread_of(table)) is None:
            values = table.data.take(rows, axis=0)
        else:
            rows, values, portions[name] = spread.picked(rows)
        tables.append(_table_rows(table, rows, values, wanted.get(name, table.format)))
    vocabularies = []
    for live in model.vocabularies:
        arrays = live.entries.read(changed[live.name])._asdict()
        vocabularies.append(VocabularyRows(live.features, arrays.pop("form"), arrays))
    parameters = model.parameters(model.features) if len(changed[PARAMETERS]) else {}
    copies = {name: values.copy() for name, values in parameters.items()}
    return Delta(since, version.ends, tables, vocabularies, copies, portions)

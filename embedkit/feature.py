"""Features: which key of a batch is pooled from which table, and how."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from ._checks import require
from ._checks.errors import blaming
from .batch import Batch
from .table import Table


@dataclass(frozen=True, init=False, repr=False, eq=False)
class Feature:
    """One block of an engine's output columns.

    It reads the batch key `key`, by default its own name, leaves out ids equal to `padding_id`,
    passes the bags through `processors` in order, and pools the rows by sum, mean or max.
    """

    name: str
    table: Table
    pooling: str
    key: str
    processors: tuple[Callable[[Batch], Batch], ...]
    padding_id: int | None

    def __init__(
        self,
        name: str,
        table: Table,
        *,
        pooling: str = "sum",
        key: str | None = None,
        processors: Iterable[Callable[[Batch], Batch]] = (),
        padding_id: int | None = None,
    ) -> None:
        name = require.name(name, "a feature's name")
        with blaming(f"feature {name!r}"):
            if not isinstance(table, Table):
                raise TypeError(f"table must be a Table, not {type(table).__name__}; wrap it with Table(name, data)")
            if isinstance(processors, str) or not isinstance(processors, Iterable):
                raise TypeError(f"processors must be a list, such as [{processors!r}]")
            processors = tuple(require.ordered(processors, "processors"))
            for processor in processors:
                if not callable(processor) or isinstance(processor, type):
                    raise TypeError(
                        f"{processor!r} is not a processor; pass a function, an instance or make_processor(name)"
                    )
            vars(self).update(
                name=name,
                table=table,
                pooling=require.choice(pooling, require.POOLINGS, "pooling"),
                key=name if key is None else require.name(key, "key"),
                processors=processors,
                padding_id=require.padding(padding_id),
            )

    def __repr__(self) -> str:
        extras = [
            f", key={self.key!r}" if self.key != self.name else "",
            f", processors={list(self.processors)}" if self.processors else "",
            f", padding_id={self.padding_id}" if self.padding_id is not None else "",
        ]
        return f"Feature({self.name!r}, {self.table!r}, pooling={self.pooling!r}{''.join(extras)})"


def tables_of(features: Sequence[Feature]) -> dict[str, Table]:
    """The tables by name, if these features can be one engine's."""
    if not features:
        raise ValueError("an engine needs at least one feature")
    tables: dict[str, Table] = {}
    for feature in require.by_name(features, Feature, "features", "; use key= to read one key twice").values():
        if tables.setdefault(feature.table.name, feature.table) is not feature.table:
            raise ValueError(f"feature {feature.name!r} brings a second table named {feature.table.name!r}")
    return tables

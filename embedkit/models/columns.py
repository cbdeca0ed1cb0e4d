"""A user's frame as columns by name, and the features that its columns become."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from .._checks import require
from .._checks.brevity import shown
from .._checks.errors import blaming
from .._checks.names import listing
from .._peers import Peers
from ..batch import Batch, reading, sources
from ..batch.arrow import exports_arrow, is_a, pyarrow, require_columns
from ..batch.kinds import AsNumbers, Kind
from ..batch.raw_ids import PackedTexts, flat_values
from ..engine import Engine
from ..engine.feature import Feature, changed
from ..engine.states import copied
from ..plugins import members
from ..processors import Bucketize, Remap
from ..processors.known_ids import RawIds, Texts
from ..tables.table import Table
from .ids import distinct_ids, joined_ids, remap_of

MOST_BUCKETS, ROWS_FOR_A_BUCKET = 32, 20
Columns = dict[str, Any]
Chains = Mapping[str | tuple[str, ...], Sequence[Any]]


def indexable(frame: Any, what: str) -> tuple[Any, list[str]]:
    """The frame as something that gives a column for a name, and those names."""
    if isinstance(frame, Mapping):
        return frame, list(frame)
    if is_a(frame, "pandas", "DataFrame") or is_a(frame, "polars", "DataFrame"):
        return frame, list(frame.columns)
    if not exports_arrow(frame):
        raise TypeError(f"{what} must be a data frame or a dict of columns, not {type(frame).__name__}")
    table = frame if is_a(frame, "pyarrow", "Table", "RecordBatch") else pyarrow().table(frame)
    return table, table.schema.names


def columns_of(frame: Any, what: str, names: Iterable[str] | None = None) -> Columns:
    """These columns, or all, in their own containers. Booleans become 0 and 1, since they are no ids."""
    frame, present = indexable(frame, what)
    with blaming(what):
        wanted = [require.typed(name, str, "a column's name") for name in (present if names is None else names)]
        require_columns(wanted := list(dict.fromkeys(wanted)), present)
        columns = {name: _with_integers(frame[name]) if holds_booleans(frame[name]) else frame[name] for name in wanted}
        for name, column in columns.items():
            if not hasattr(column, "__len__") or isinstance(column, str | bytes):
                raise TypeError(
                    f"column {shown(name)} must have a value for each row, not be one {type(column).__name__}"
                )
            if len(column) != (rows := len(columns[wanted[0]])):
                raise ValueError(f"column {shown(name)} has {len(column)} rows, but {shown(wanted[0])} has {rows}")
    return columns


def _type_name(column: Any) -> str:
    if isinstance(column, list | tuple):
        return type(next((value for value in column if value is not None), None)).__name__
    if is_a(column, "pandas", "Series") and column.dtype == object:
        return _type_name(column.dropna()[:1].tolist())
    return str(getattr(column, "dtype", None) or getattr(column, "type", "")).lower()


def holds_booleans(column: Any) -> bool:
    return _type_name(column).startswith("bool")


def _with_integers(column: Any) -> Any:
    if (values := np.asarray(column)).dtype == bool:
        return values.view(np.int8)
    return [int(value) if isinstance(value, bool | np.bool_) else value for value in values.tolist()]


def _is_numeric(column: Any, what: str) -> bool:
    """Whether the column holds floats or times, whose order means something."""
    if _type_name(column).lower().startswith(("date", "timestamp")):
        return True
    return reading.id_column(sources.of_column(column, what), what, AsNumbers.IF_FLOATS).kind >= Kind.NUMBERS


def _buckets(column: Any, what: str, peers: Peers) -> Bucketize | None:
    read = reading.id_column(sources.of_column(column, what), what, AsNumbers.ALWAYS)
    numbers = (read if read.nulls is None else read.without(read.nulls)).values.view(np.float64)
    numbers = numbers[~np.isnan(numbers)]
    sample = np.sort(numbers)[:: 1 + len(numbers) // 100_000]
    numbers = np.concatenate([its for (its,) in peers.gather(f"the numbers of {what}", [sample])])
    return Bucketize.fit(numbers, min(2 + len(numbers) // ROWS_FOR_A_BUCKET, MOST_BUCKETS)) if len(numbers) else None


def values_in(column: Any, what: str) -> RawIds:
    """The distinct ids or texts in a column of values or of lists."""
    values = flat_values(column, what).values
    return distinct_ids(Texts(*values) if isinstance(values, PackedTexts) else values)[0]


def _categories(column: Any, what: str, peers: Peers) -> Remap | None:
    own = values_in(column, what)
    arrays = [*own[:2], np.array([own.binary], np.uint8)] if isinstance(own, Texts) else [own]
    gathered = peers.gather(f"the values of {what}", arrays)
    parts = [Texts(its[0], its[1], bool(its[2][0])) if len(its) > 1 else its[0] for its in gathered]
    remap = remap_of(distinct_ids(joined_ids(parts, what))[0])
    return remap if remap.count else None


def _usual_processor(column: Any, what: str, peers: Peers) -> Bucketize | Remap | None:
    """None for a column without any value."""
    is_numeric = any(peers.gather_json(f"the kind of {what}", _is_numeric(column, what)))
    return _buckets(column, what, peers) if is_numeric else _categories(column, what, peers)


def _completed(chain: list[Any], key: Any, columns: Columns, peers: Peers) -> list[Any] | None:
    """A chain that ends in rows. One that does not say how many it needs gets the column's usual processor too."""
    what = f"column {shown(key)}"
    if members.rows_needed(chain) is not None:
        return chain
    if isinstance(key, str) and all(members.member(its, "keeps_ids") or members.can_learn(its) for its in chain):
        return None if (usual := _usual_processor(columns[key], what, peers)) is None else [usual, *chain]
    results = list[Batch]()

    def record(batch: Batch) -> Batch:
        results.append(batch.take(slice(None)))
        return batch.replace(ids=np.zeros(len(batch.ids), np.int64))

    with blaming(what):
        Engine([Feature("trial", Table("trial", [[0.0]]), key=key, processors=[*chain, record])]).prepare(columns)
        if "text" in results[0].kinds.values():  # the chain has left the column's texts as they were
            last = _categories(columns[key if isinstance(key, str) else key[0]], what, peers)
        else:
            last = _categories(results[0].ids, what, peers)
    return None if last is None else [*chain, last]


def keys_in(chains: Chains | None) -> list[str]:
    if not isinstance(chains, Mapping | None):
        raise TypeError(f"processors must be {{column: [processors]}}, not a {type(chains).__name__}")
    return [name for key in chains or () for name in (key if isinstance(key, tuple) else [key])]


def features_for(
    columns: Columns, names: Sequence[str], chains: Chains | None, peers: Peers, prefix: str, dim: int, **table: Any
) -> list[Feature]:
    """A feature for each of the named columns that has a value, and for each tuple of columns that has a chain.

    The processors are copies, so that a fit never changes the user's own or an earlier model's. `table` has more
    arguments of `Table.random`.
    """
    chains, features, memo = chains or {}, [], dict[int, Any]()
    keys: list[Any] = [*names, *(key for key in chains if isinstance(key, tuple) and set(key) <= columns.keys())]
    for key in keys:
        given = require.ordered(chains.get(key, ()), f"the processors of {shown(key)}")
        if (chain := _completed([copied(its, memo) for its in given], key, columns, peers)) is not None:
            name = prefix + (key if isinstance(key, str) else " and ".join(key))
            rows = Table.random(name, members.rows_needed(chain) or 0, dim, **table)
            features.append(Feature(name, rows, key=key, pooling="mean", processors=chain))
    return features


def refuse_unused(chains: Chains | None, usable: Iterable[Iterable[str]]) -> None:
    """Raise for processors of a column that is a feature in none of the frames, each of which has these names."""
    frames = list(map(set, usable))
    for key in chains or ():
        if not any(set(keys_in({key: ()})) <= names for names in frames):
            features = listing(sorted(set().union(*frames)))
            raise ValueError(f"processors names {shown(key)}, which is no column of features; those are {features}")


def fresh_copies(features: Sequence[Feature], std: float, seed: int) -> list[Feature]:
    """The features with new random tables and with processors of their own, for another run."""
    memo = dict[int, Any]()
    return [
        changed(
            feature,
            table=Table.random(feature.name, feature.table.rows, feature.table.dim, std=std, seed=seed),
            processors=tuple(copied(its, memo) for its in feature.processors),
        )
        for feature in features
    ]

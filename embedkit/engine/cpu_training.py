"""The CPU backend's training: `collect` sums the rows' gradients, and `stage` readies the change to the rows."""

import hashlib
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from operator import setitem
from typing import TypeVar

import numpy as np

from .._checks import faults
from .._checks.brevity import shown
from .._checks.coerce import Array
from .._checks.errors import blaming
from .._native.drivers.backward import Backward, run_together
from .._native.drivers.descriptors import ASSIGN, WRITE_OUT, FeatureUse, PooledFeature, Rule, TableUpdate
from .._native.runtime.forks import PerProcess
from ..batch import Batch
from ..ops.gradients import as_gradient, require_finite
from ..plugins import optimizing
from ..plugins.protocols import Example, Optimizer
from ..tables import formats
from ..tables.overlap import overlapping_pairs
from ..tables.table import Table, storage_of
from .feature import Feature, row_padding, tables_of
from .layout import OutputLayout
from .overflow import LARGEST_VALUES, fused_rule, stays_in_range

LARGEST_SUM = 1e17  # for the largest gradient, times the largest weight, times the number of a table's ids
KEPT_LAYOUTS = 64
_Key = TypeVar("_Key")


def require_floats(table: Table) -> None:
    if formats.LAYOUTS[table.format].quantized:
        raise ValueError(
            f"table {shown(table.name)} is {table.format}, and a quantized table can only stay fixed; "
            "convert it with astype, or give the optimizer as {table: optimizer} without it"
        )


def _require_trainable(tables: Mapping[str, Table], trained: Mapping[str, object]) -> None:
    for table in map(tables.__getitem__, trained):
        require_floats(table)
        if not table.data.flags.writeable:
            raise ValueError(f"table {shown(table.name)} is read-only; load with mmap=False, or copy it with astype")
        if table.rows > 1 and table.data.strides[0] < table.spec.row_bytes:
            raise ValueError(f"the rows of table {shown(table.name)} overlap each other; copy it with astype")
    for pair in overlapping_pairs(tables.values()):
        if any(table.name in trained for table in pair):
            first, second = sorted(table.name for table in pair)
            raise ValueError(f"the tables {shown(first)} and {shown(second)} share memory; use one Table for both")


def bitmap(rows: Array, count: int) -> Array:
    bits = np.zeros(count // 8 + 1, np.uint8)
    np.bitwise_or.at(bits, rows >> 3, (1 << (rows & 7)).astype(np.uint8))
    return bits


def rounding_seed(step: int, seed: int) -> int:
    return int.from_bytes(hashlib.blake2s(b"%d %d" % (seed, step), digest_size=8).digest(), "little")


def require_small_sums(backward: Backward) -> None:
    if not backward.largest_sum() <= LARGEST_SUM:
        raise ValueError(
            f"a row's gradient could reach {LARGEST_SUM:g}, where its square overflows float32; clip or scale it"
        )


def written_out(
    backward: Backward, touched: Mapping[_Key, int], dims: Mapping[_Key, int]
) -> dict[_Key, tuple[Array, Array]]:
    """The distinct rows and summed gradients of the tables in `dims`. `touched` has each collected table's count."""
    arrays, updates = {}, dict[_Key, TableUpdate]()
    for key, dim in dims.items():
        rows, grads = arrays[key] = np.empty(touched[key], np.int64), np.empty((touched[key], dim), np.float32)
        updates[key] = WRITE_OUT, (grads,), 0, rows
    if dims:
        backward.apply([updates.get(key) for key in touched])
    return arrays


def sum_of_squares(gradients: Iterable[tuple[Array, Array]]) -> float:
    return sum(float(np.einsum("ij,ij->", grads, grads, dtype=np.float64)) for _, grads in gradients)


class CpuTraining:
    """`CpuBackend.compile_training` describes the arguments, and `protocols.Training` the methods."""

    def __init__(
        self,
        features: Sequence[Feature],
        optimizers: Mapping[str, Optimizer],
        check_batch: Callable[[Sequence[Feature], Batch, str], None],
        *,
        bad_ids: str,
        threads: int | None,
        fixed_rows: Mapping[str, Array],
        state: Mapping[str, Mapping[str, Array]],
    ) -> None:
        self._features, self._tables = {feature.name: feature for feature in features}, tables_of(features)
        _require_trainable(self._tables, optimizers)
        self._optimizers, self._check_batch, self._bad_ids = dict(optimizers), check_batch, bad_ids
        self._fixed = {name: bitmap(rows, self._tables[name].rows) for name, rows in fixed_rows.items() if len(rows)}
        self.state: Mapping[str, Mapping[str, Array]] = {
            name: self._state_for(self._tables[name], state.get(name)) for name in optimizers
        }
        # A table's place goes into its rounding noise, above the row number that the kernel adds.
        self._places = {name: place for place, name in enumerate(self._tables)}
        self._alike = {
            name: (id(its), self._tables[name].dim, self._tables[name].format) for name, its in optimizers.items()
        }
        self._rounds = any(self._tables[name].format != "float32" for name in optimizers)
        self._loans = [loan for table in self._tables.values() if (loan := storage_of(table).loan)]
        self._layouts: dict[tuple[str, ...], tuple[list[tuple[str, PooledFeature]], int]] = {}
        # A child that is forked during a step needs scratch memory that is not half written.
        self._backward = PerProcess(partial(Backward, threads))
        self._touched: dict[str, int] = {}  # for each table in the held gradient, its number of distinct rows

    def _state_for(self, table: Table, given: Mapping[str, Array] | None) -> Mapping[str, Array]:
        if given is None:
            return optimizing.initial_state(self._optimizers[table.name], table.rows, table.dim)
        optimizing.require_state(self._optimizers[table.name], given, table.rows, table.dim)
        return given

    def _layout(self, keys: tuple[str, ...]) -> tuple[list[tuple[str, PooledFeature]], int]:
        """For each key, its table's name and its descriptor; and the width of the gradient."""
        if keys not in self._layouts:
            if len(self._layouts) >= KEPT_LAYOUTS:
                self._layouts.clear()
            features = [self._features[key] for key in keys]
            layout = OutputLayout.of(features)
            described = [
                (f.table.name, PooledFeature(storage_of(f.table).block, str(f.pooling), row_padding(f), columns.start))
                for f, columns in zip(features, layout.columns.values(), strict=True)
            ]
            self._layouts[keys] = described, layout.width
        return self._layouts[keys]

    def collect(self, examples: Sequence[Example]) -> list[dict[str, Array]]:
        for loan in self._loans:
            loan.check()
        uses: dict[str, list[FeatureUse]] = {}
        weight_grads = []
        for batch, given, weighted in examples:
            described, width = self._layout(batch.keys)
            grad, by_key = as_gradient(given, (batch.size, width)), {}
            for key in weighted:
                by_key[key] = np.empty(len(batch[key].ids), np.float32)
            for place, (table, feature) in enumerate(described):
                use = feature, batch, place, grad, by_key.get(batch.keys[place]) if by_key else None
                uses.setdefault(table, []).append(use)
            weight_grads.append(by_key)
        tables = [(its, name in self._optimizers, self._fixed.get(name)) for name, its in uses.items()]
        counts = self._backward.get().collect(tables, self._bad_ids == "skip")
        if counts is None:
            for batch, grad, _ in examples:
                require_finite(as_gradient(grad, np.shape(grad)))
                self._check_batch([self._features[key] for key in batch.keys], batch, self._bad_ids)
            faults.reject_changed()
        self._touched = dict(zip(uses, counts, strict=True))
        return weight_grads

    def _written_out(self, names: Sequence[str]) -> dict[str, tuple[Array, Array]]:
        return written_out(self._backward.get(), self._touched, {name: self._tables[name].dim for name in names})

    def norm(self) -> float:
        gradients = self._written_out([name for name, count in self._touched.items() if count]).values()
        return math.sqrt(sum_of_squares(gradients))

    def touched(self) -> dict[str, Array]:
        rows = self._backward.get().touched_rows()
        return {name: its for name, its in zip(self._touched, rows, strict=True) if name in self._optimizers}

    def stage(self, step: int, seed: int) -> Callable[[], object]:
        backward = self._backward.get()
        require_small_sums(backward)
        of_step = rounding_seed(step, seed) if self._rounds else 0
        updates: dict[str, TableUpdate] = {}
        in_python = {}  # by table, the noise of those that the kernels cannot update by themselves
        rules: dict[object, tuple[Rule | None, bool]] = {}  # tables that are alike have one rule and one bound
        for index, (name, count) in enumerate(self._touched.items()):
            if not count:
                continue
            optimizer, noise, table = self._optimizers[name], of_step ^ self._places[name] << 32, self._tables[name]
            if (found := rules.get(alike := self._alike[name])) is None:
                found = rules[alike] = fused_rule(optimizer, step, backward, table.spec)
            rule, is_harmless = found
            if rule is not None and (is_harmless or stays_in_range(rule, backward, index, table.data, table.format)):
                updates[name] = rule, rule.arrays_in(self.state[name]), noise, None
            else:
                in_python[name] = noise
        stores: list[Callable[[], object]] = []
        for name, (rows, grads) in self._written_out(list(in_python)).items() if in_python else ():
            table, state = self._tables[name], self.state[name]
            values, touched = table.data[rows].astype(np.float32, copy=False), {n: a[rows] for n, a in state.items()}
            with blaming(f"table {name!r}"):
                optimizer, largest = self._optimizers[name], LARGEST_VALUES[table.format]
                optimizing.run_update(optimizer, values, grads, touched, step, rows, largest)
            updates[name] = ASSIGN, (values,), in_python[name], None
            stores += [partial(setitem, state[n], rows, array) for n, array in touched.items()]
        apply = partial(backward.apply, list(map(updates.get, self._touched)))
        return partial(run_together, [apply, *stores, backward.release])

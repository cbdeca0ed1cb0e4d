"""The receiver's half of a step: a rank sums the gradients of the rows that it is home to, and updates them.

Replicas get the same parcels in the same order, and so keep the same bits. In a table that is split by columns, a home
fetches its touched rows, updates and rounds them whole, and sends each shard its columns.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from operator import setitem
from typing import Any, NamedTuple

import numpy as np

from .._checks import faults
from .._checks.coerce import Array
from .._checks.errors import blaming
from .._native.drivers.backward import Backward, run_together
from .._native.drivers.descriptors import ASSIGN, FeatureUse, PooledFeature, TableUpdate
from .._native.runtime.arrays import RowBlock
from ..engine.cpu_training import bitmap, require_small_sums, rounding_seed, sum_of_squares, written_out
from ..engine.feature import Feature, tables_of
from ..engine.overflow import LARGEST_VALUES, fused_rule, stays_in_range
from ..plugins import optimizing
from ..plugins.protocols import Example, Optimizer
from ..tables.formats import FLOAT32
from ..tables.table import storage_of
from .copying import round_rows
from .gradients import GradientSender
from .layout import TableLayout, within
from .lookup import Requests, Server
from .parcels import kept, labels_in
from .placement import Placement


class Block(NamedTuple):
    """Whole rows of one table, whose home is this rank."""

    layout: TableLayout
    rows: range
    values: RowBlock  # in a table that is split by columns, a stand-in that only has the right shape
    state: Mapping[str, Array]
    fixed: Array | None
    first_replica: bool
    first_place: int  # among the rows of its table that this rank is home to


class DistributedTraining:
    """`protocols.Training` describes the methods, which are all collective.

    `state` and `touched` cover only this rank's part: for each table, the rows of its `blocks`, end to end.
    """

    def __init__(
        self,
        placement: Placement,
        features: Sequence[Feature],
        optimizers: Mapping[str, Optimizer],
        *,
        bad_ids: str,
        threads: int | None,
        fixed_rows: Mapping[str, Array],
        state: Mapping[str, Mapping[str, Array]],
    ) -> None:
        self._placement, self._ranks, self._optimizers = placement, placement.ranks, dict(optimizers)
        self._places = {name: place for place, name in enumerate(tables_of(features))}
        self.state = {name: self._state_for(placement.layouts[name], state.get(name)) for name in optimizers}
        self.blocks: dict[int, Block] = {}  # by their numbers among all ranks' blocks
        first_blocks, count = {}, 0
        for name in sorted(optimizers):
            layout = placement.layouts[name]
            self.blocks.update(self._blocks_of(layout, count, fixed_rows.get(name)))
            first_blocks[name], count = count, count + len(layout.homes)
        self._any_by_columns = any(placement.layouts[name].by_columns for name in optimizers)
        self._server, self._backward = Server(placement, threads), Backward(threads)
        self._sender = GradientSender(self._server, features, first_blocks, bad_ids)
        self._described: dict[bytes, list[tuple[int, PooledFeature]]] = {}
        self._touched: dict[int, int] = {}  # for each block in the held gradient, its number of distinct rows
        self.__any_examples__ = False  # whether any rank gave `collect` one

    def _state_for(self, layout: TableLayout, given: Mapping[str, Array] | None) -> Mapping[str, Array]:
        optimizer, rows = (
            self._optimizers[layout.spec.name],
            sum(len(h.rows) for h in layout.homes_on(self._ranks.rank)),
        )
        if given is None:
            return optimizing.initial_state(optimizer, rows, layout.spec.dim)
        optimizing.require_state(optimizer, given, rows, layout.spec.dim)
        return given

    def _blocks_of(self, layout: TableLayout, first: int, fixed_rows: Array | None) -> Iterator[tuple[int, Block]]:
        shards, dim, taken = self._placement.shards(), layout.spec.dim, 0
        for number, replicas in enumerate(layout.homes, first):
            for rank, rows, shard in replicas:
                if rank != self._ranks.rank:
                    continue
                if shard is None:
                    values = FLOAT32.block(np.broadcast_to(np.zeros(dim, np.float32), (len(rows), dim)), dim)
                else:
                    values = storage_of(shards[shard]).block
                state = {name: array[taken : taken + len(rows)] for name, array in self.state[layout.spec.name].items()}
                fixed = None
                if fixed_rows is not None:
                    fixed = bitmap(fixed_rows[within(fixed_rows, rows)] - rows.start, len(rows))
                yield number, Block(layout, rows, values, state, fixed, rank == replicas[0].rank, taken)
                taken += len(rows)

    def _describe(self, labels: bytes) -> list[tuple[int, PooledFeature]]:
        return [(label.target, label.described(self.blocks[label.target].values)) for label in labels_in(labels)]

    def collect(self, examples: Sequence[Example]) -> list[dict[str, Array]]:
        with self._ranks.operation("step"):
            parcels, weight_grads, self.__any_examples__ = self._sender.send(examples)
            uses = dict[int, list[FeatureUse]]()
            for parcel in parcels:
                batch, labels = parcel.batch(), parcel.labels.tobytes()
                for key, (number, feature) in enumerate(kept(self._described, labels, self._describe, labels)):
                    uses.setdefault(number, []).append((feature, batch, key, parcel.matrix, None))
            tables = [(its, True, self.blocks[number].fixed) for number, its in uses.items()]
            if (counts := self._backward.collect(tables, True)) is None:  # the senders found nothing wrong
                faults.reject_changed()
            self._touched = dict(zip(uses, counts, strict=True))
        return weight_grads

    def _written_out(self, numbers: Sequence[int]) -> dict[int, tuple[Array, Array]]:
        """For these blocks, the distinct rows, counted from the block's first, and their summed gradients."""
        dims = {number: self.blocks[number].layout.spec.dim for number in numbers}
        return written_out(self._backward, self._touched, dims)

    def norm(self) -> float:
        with self._ranks.operation("gradient_norm"):
            counted = [number for number, count in self._touched.items() if count and self.blocks[number].first_replica]
            own = sum_of_squares(self._written_out(counted).values())
            return math.sqrt(sum(self._ranks.gather_json("adding squares", own)))

    def touched(self) -> dict[str, Array]:
        places = dict[str, list[Array]]()
        for number, rows in zip(self._touched, self._backward.touched_rows(), strict=True):
            places.setdefault(self.blocks[number].layout.spec.name, []).append(rows + self.blocks[number].first_place)
        return {name: np.concatenate(its) for name, its in places.items()}

    def stage(self, step: int, seed: int) -> Callable[[], object]:
        with self._ranks.operation("step"):
            require_small_sums(self._backward)
            of_step = rounding_seed(step, seed)
            updates, in_python = dict[int, TableUpdate](), dict[int, int]()
            for index, (number, count) in enumerate(self._touched.items()):
                if count:
                    block = self.blocks[number]
                    name = block.layout.spec.name
                    # The kernel adds the row's number within the block. The sum is its number in the table.
                    noise = ((of_step ^ self._places[name] << 32) + block.rows.start) % 2**64
                    spec, rows = block.layout.spec, block.values.array
                    rule, is_harmless = fused_rule(self._optimizers[name], step, self._backward, spec)
                    if (
                        rule
                        and not block.layout.by_columns
                        and (is_harmless or stays_in_range(rule, self._backward, index, rows, spec.format))
                    ):
                        updates[number] = rule, rule.arrays_in(block.state), noise, None
                    else:
                        in_python[number] = noise
            stores, messages = self._update_in_python(in_python, step, updates)
            rates = [getattr(self._optimizers[name], "lr", None) for name in sorted(self.state)]
            received = self._ranks.exchange(f"step {step}, seed {seed}, learning rates {rates}", messages).messages
            stores += [store for message in received for store in self._stores_of(message)]
        apply = partial(self._backward.apply, [updates.get(number) for number in self._touched])
        return partial(run_together, [apply, *stores, self._backward.release])

    def _update_in_python(
        self, noises: Mapping[int, int], step: int, updates: dict[int, TableUpdate]
    ) -> tuple[list[Callable[[], object]], list[list[Any]]]:
        """Adds to `updates`. Returns the actions that store the state, and each rank's new columns."""
        gradients, requests, values = self._written_out(list(noises)), Requests(self._server), {}
        for number, (rows, _) in gradients.items():
            block = self.blocks[number]
            if block.layout.by_columns:
                values[number] = requests.add_rows(block.layout, rows + block.rows.start)
            else:
                values[number] = block.values.array[rows].astype(np.float32, copy=False)
        if self._any_by_columns:
            requests.run()
        stores: list[Callable[[], object]] = []
        messages: list[list[Any]] = [[] for _ in range(self._ranks.size)]
        for number, (rows, grads) in gradients.items():
            block, new = self.blocks[number], values[number]
            spec, touched = block.layout.spec, {name: array[rows] for name, array in block.state.items()}
            with blaming(f"table {spec.name!r}"):
                optimizer, largest = self._optimizers[spec.name], LARGEST_VALUES[spec.format]
                optimizing.run_update(optimizer, new, grads, touched, step, rows + block.rows.start, largest)
            stores += [partial(setitem, block.state[name], rows, array) for name, array in touched.items()]
            if not block.layout.by_columns:
                updates[number] = ASSIGN, (new,), noises[number], None
                continue
            if spec.format != FLOAT32.name:
                round_rows(new, rows, noises[number], spec.format == "bfloat16")
            _add_new_rows(messages, block.layout, rows + block.rows.start, new)
        return stores, messages

    def _stores_of(self, message: Sequence[Array]) -> Iterator[Callable[[], object]]:
        for start in range(0, len(message), 3):
            (shard,), rows, values = message[start : start + 3]
            data = self._placement.shards()[shard].data
            yield partial(setitem, data, rows, values.astype(data.dtype, copy=False))


def _add_new_rows(messages: list[list[Any]], layout: TableLayout, rows: Array, values: Array) -> None:
    """For each shard with any of these rows: its number, the rows within it, and its columns of their values."""
    for held in layout.shards:
        if (inside := within(rows, held.rows)).any():
            columns = values[inside, held.columns.start : held.columns.stop]
            messages[held.rank] += [np.array([held.number], np.int64), rows[inside] - held.rows.start, columns]

"""The conformance checks for a processor's optional members. Each runs only if its member is there."""

import json
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

from .._checks.brevity import shown
from .._native.drivers.backward import run_together
from ..batch import Batch
from ..batch.jagged import renamed
from ..engine.chains import merged
from ..engine.states import becoming, copied, fingerprint
from ..plugins import members
from ..plugins.members import member
from ..plugins.protocols import Processor
from ..plugins.registry import make_processor
from .cases import case

Bags = list[tuple[list[int], list[float]]]
Runner = Callable[[Processor, Batch], Batch]


def bags_of(batch: Batch) -> Bags:
    weights = np.ones(len(batch.ids)) if batch.weights is None else batch.weights
    return [(batch.ids[a:b].tolist(), weights[a:b].tolist()) for a, b in pairwise(batch.offsets)]


def expect_bags(result: Bags, expected: Bags) -> None:
    for (ids, weights), (wanted_ids, wanted_weights) in zip(result, expected, strict=True):
        if ids != wanted_ids or not np.allclose(weights, wanted_weights, rtol=1e-5, atol=0):
            raise ValueError(
                f"it gave ids {ids!r:.200} with weights {weights!r:.200}, "
                f"not {wanted_ids!r:.200} with {wanted_weights!r:.200}"
            )


def rebuilt(processor: Any, **index: Any) -> Any:
    """As from a file, so it shares no array with the processor."""
    name, options, arrays = processor.state()
    arrays = {key: np.array(array) for key, array in arrays.items()}
    return make_processor(name, **json.loads(json.dumps(dict(options))), **arrays, **index)


def _singles(batch: Batch) -> Batch:
    """The first key's ids, each in a bag of its own."""
    first = batch[batch.keys[0]]
    return first.replace(offsets=np.arange(len(first.ids) + 1))


def _takes_kinds(run: Runner, processor: Any, batch: Batch) -> None:
    for key, kind in batch.kinds.items():
        if len(batch[key].ids) and kind not in (members.stated_kinds(processor, key) or [kind]):
            raise ValueError(f"it does not list {shown(kind)}, which the batch's key {shown(key)} holds")


def _table_rows(run: Runner, processor: Any, batch: Batch) -> None:
    rows = run(processor, batch).ids
    if (outside := (rows < 0) | (rows >= processor.table_rows)).any():
        raise ValueError(f"it is {processor.table_rows}, but the processor gave row {rows[outside][0]}")


def _keeps_ids(run: Runner, processor: Any, batch: Batch) -> None:
    result = run(processor, batch)
    for (given, _), (kept, _) in zip(bags_of(batch), bags_of(result), strict=False):
        if not set(kept) <= set(given):
            raise ValueError(f"the processor turned the ids {given!r:.200} into {kept!r:.200}")
    if len(result.ids) and any(batch.kinds.get(key, kind) != kind for key, kind in result.kinds.items()):
        raise ValueError("the processor changed a key's kind")


def _keeps_small_ids(run: Runner, processor: Any, batch: Batch) -> None:
    small = np.arange(min(member(processor, "table_rows") or 0, 100))
    if not np.array_equal(run(processor, Batch(["a"], small[:, None], None)).ids, small):
        raise ValueError("the processor changed an id below table_rows")


def _known_mask(run: Runner, processor: Any, batch: Batch) -> None:
    members.known_mask(processor, batch)
    if not getattr(processor, "combines_keys", False):
        singles = _singles(batch)
        if (run(processor, singles.keep(known := members.known_mask(processor, singles))).lengths[known] != 1).any():
            raise ValueError("it says that an id is known, but the processor does not give that id one row")


def _known_singles(processor: Any, batch: Batch) -> Batch:
    singles = _singles(batch)
    if member(processor, "known_mask") is None:
        return singles
    return singles.take(np.flatnonzero(members.known_mask(processor, singles)))


def _ids_of(run: Runner, processor: Any, batch: Batch) -> None:
    rows = []
    for row in np.unique(run(processor, _known_singles(processor, batch)).ids).tolist():
        try:
            processor.ids_of(np.array([row]))
            rows.append(row)
        except IndexError:  # without known_mask, this may be the row that stands in for unknown ids
            if member(processor, "known_mask") is not None:
                raise
    ids = np.asarray(processor.ids_of(np.array(rows, np.int64)))
    if ids.shape != (len(rows),):
        raise ValueError(f"it must return an id for each of {len(rows)} rows, not an array of shape {ids.shape}")
    if rows and (again := run(processor, Batch.from_lists({"a": ids.tolist()})).ids.tolist()) != rows:
        raise ValueError(f"for the rows {rows!r:.200} it gave ids that the processor maps to {again!r:.200}")


def _row_mask(run: Runner, processor: Any, batch: Batch) -> None:
    processor.ids_of(np.flatnonzero(members.row_mask(processor, 0))[:1000])


def _with_ids(run: Runner, processor: Any, batch: Batch) -> None:
    before, is_text = bags_of(run(processor, batch)), batch.kinds[batch.keys[0]] == "text"
    ids: Any = ["a new id", "another new id"] if is_text else np.array([2**31 - 7, 2**31 - 9])
    new, first = Batch.from_lists({"a": ids}), member(processor, "table_rows") or 2**20
    if members.known_mask(processor, new).any():
        return
    grown, rows = processor.with_ids(ids, np.array([first + 2, first])), [first + 2, first]
    if members.known_mask(processor, new).any() or bags_of(run(processor, batch)) != before:
        raise ValueError("it must return a new processor, and leave this one as it was")
    for its in (grown, grown.with_ids(ids, np.array(rows))):  # the second time, it is given ids that it knows
        if run(its, new).ids.tolist() != rows or not members.known_mask(its, new).all():
            raise ValueError("its result does not give the new ids their rows")
        known = _known_singles(processor, batch)
        expect_bags(bags_of(run(its, known)), bags_of(run(processor, known)))
        if (member(its, "table_rows") or first + 3) != first + 3:
            raise ValueError(f"its result's table_rows is {its.table_rows}, not {first + 3}")


def _observe(run: Runner, processor: Any, batch: Batch) -> None:
    """It observes in copies, as it does in a trainer."""
    if not hasattr(processor, "state"):
        raise ValueError("a processor that observes needs state(), or no file or delta could hold what it has seen")
    given, before = bags_of(batch), fingerprint(processor)
    trained, resumed = copied(processor, {}), None
    for _ in range(3):
        if trained.observe(batch) is not None or bags_of(batch) != given:
            raise ValueError("it must change only the processor, and return None")
        if fingerprint(processor) != before:
            raise ValueError("copy.deepcopy must give a processor with a state of its own")
        if resumed is not None:
            resumed.observe(batch)
            if fingerprint(resumed) != fingerprint(trained):
                raise ValueError("rebuilt from its state(), it must go on as the original does")
        with case("its state() must hold all that it has observed"):
            expect_bags(bags_of(run(resumed := rebuilt(trained), batch)), bags_of(run(trained, batch)))
    with case("a server's copy must be able to take its state from a delta"):
        run_together(becoming(served := copied(processor, {}), rebuilt(trained)))
        expect_bags(bags_of(run(served, batch)), bags_of(run(trained, batch)))


def _index_arrays(run: Runner, processor: Any, batch: Batch) -> None:
    index = {name: np.array(array) for name, array in processor.index_arrays().items()}
    for array in index.values():
        array.flags.writeable = False  # as in a mapped file
    expect_bags(bags_of(run(rebuilt(processor, **index), batch)), bags_of(run(processor, batch)))


def check_merged(run: Runner, peers: list[Any], batch: Batch) -> None:
    """Key `k` must get the work of `peers[k]`."""
    keys = tuple(f"key {place}" for place in range(len(peers)))
    together = renamed(batch, keys, [place % len(batch.keys) for place in range(len(peers))])
    expected = [bag for peer, key in zip(peers, keys, strict=True) for bag in bags_of(run(peer, together[key]))]
    expect_bags(bags_of(run(merged(peers), together)), expected)


_CHECKS = {
    "takes_kinds": _takes_kinds,
    "table_rows": _table_rows,
    "keeps_ids": _keeps_ids,
    "keeps_small_ids": _keeps_small_ids,
    "known_mask": _known_mask,
    "ids_of": _ids_of,
    "row_mask": _row_mask,
    "with_ids": _with_ids,
    "observe": _observe,
    "index_arrays": _index_arrays,
}


def check_members(run: Runner, processor: Processor, batch: Batch) -> None:
    for name, check in _CHECKS.items():
        if (value := member(processor, name)) is not None and value is not False:
            with case(name):
                check(run, processor, batch)

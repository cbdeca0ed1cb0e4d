"""Work and messages as models grow. Work is counted in steps, so these tests do not depend on the clock."""

import sys
from functools import partial

import numpy as np
import pyarrow as pa
import pytest
from reference import T, as_lists
from safetensors.numpy import save_file

import embedkit as ek
from embedkit.cli.main import main
from embedkit.processors import PositionWeighted, Truncate

TABLE = ek.Table("t", T)


def steps(task):
    """How many lines, calls and returns of Python `task` runs."""
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        task()
    finally:
        sys.settrace(previous)
    return count


class Counted(str):
    """A name whose comparisons are steps of Python, so that a search in compiled code is counted too."""

    __hash__ = str.__hash__

    def __eq__(self, other):
        return str.__eq__(self, other)


def message_of(kind, function, *arguments):
    with pytest.raises(kind) as caught:
        function(*arguments)
    return str(caught.value)


def names_for(count):
    return [f"feature_{i}" for i in range(count)]


def tasks(count, folder):
    names = names_for(count)
    counted = list(map(Counted, names))
    features = [ek.Feature(name, ek.Table(name, T), processors=[Truncate(3), PositionWeighted(T[0])]) for name in names]
    engine, bags = ek.Engine(features), {name: [[1]] for name in names}
    batch, bad = ek.Batch.from_lists(bags), ek.Batch.from_lists(bags | {names[-1]: [[5]]})
    frame = pa.table(bags | {f"{name}_weight": [[2.0]] for name in names})
    save_file({f"m.{name}.weight": T for name in names}, folder / "checkpoint")
    config = {"features": {name: {"table": name, "pooling": "sum"} for name in names}}
    return {
        "engine": partial(ek.Engine, features),
        "from_lists": partial(ek.Batch.from_lists, bags, bags),
        "from_arrow": partial(ek.Batch.from_arrow, frame, None, {name: Counted(f"{name}_weight") for name in names}),
        "batch[key]": lambda: [batch[name] for name in counted if name in batch],
        "from_checkpoint": partial(ek.interop.from_checkpoint, folder / "checkpoint", config),
        "save": partial(ek.save, engine, folder / "model"),
        "load": partial(ek.load, folder / "model", verify=True),
        "inspect": partial(main, ["inspect", str(folder / "model")]),
        "a bad id": partial(message_of, IndexError, engine.lookup, bad),
        "a repeated key": partial(message_of, ValueError, ek.Batch, [*names, names[-1]], [], [0]),
    }


def test_work_is_in_proportion_to_the_features(tmp_path):
    _, few, many = ({name: steps(task) for name, task in tasks(n, tmp_path).items()} for n in (2, 50, 250))
    assert {name: many[name] / few[name] for name in few if many[name] > 5.5 * few[name]} == {}


@pytest.mark.parametrize("weighted", [False, True])
def test_one_id_from_2_to_the_63_costs_no_step_for_each_id(weighted):
    def work(last):
        bags = {"a": [list(range(100)) for _ in range(20)] + [[*range(1000), last]]}
        build = partial(ek.Batch.from_lists, bags, bags if weighted else None)
        assert as_lists(build()) == bags["a"]
        return steps(build)

    assert work(2**64 - 1) < 1.2 * work(7) + 50


@pytest.mark.parametrize(
    ("bags", "message"),
    [
        ([[2**63], [-1]], "both -1 and"),
        ([[2**63, -1]], "both -1 and"),
        ([[2**64]], "64 bits"),
        ([[-(2**63) - 1]], "64"),
    ],
)
def test_ids_that_no_64_bit_type_holds_are_still_refused(bags, message):
    assert message in message_of(ValueError, ek.Batch.from_lists, {"a": bags})


def test_messages_show_a_few_names_and_the_nearest_first():
    names, typo = names_for(2000), "faeture_1234"
    bags = {name: [[1]] for name in names}
    batch, engine = ek.Batch.from_lists(bags), ek.Engine([ek.Feature(name, ek.Table(name, T)) for name in names])
    for message in [
        message_of(KeyError, batch.__getitem__, typo),
        message_of(ValueError, ek.Engine([ek.Feature(typo, TABLE)]).lookup, batch),
        message_of(ValueError, ek.Batch.from_lists, bags, {typo: [[1]]}),
        message_of(ValueError, ek.Batch.from_arrow, pa.table(bags), [typo]),
        message_of(ValueError, engine.astype, {typo: "int8"}),
    ]:
        assert len(message) < 300 and "['feature_1234', " in message and "and 1,992 more" in message


@pytest.mark.parametrize("processor", [PositionWeighted([]), lambda batch: None, lambda batch: batch["feature_0"]])
def test_the_error_of_a_processor_on_many_features_is_short(processor):
    names = names_for(1000)
    engine = ek.Engine([ek.Feature(name, TABLE, processors=[processor]) for name in names])
    batch = ek.Batch(names, np.zeros((1000, 1), int), None)
    assert len(message_of(ValueError, engine.lookup, batch)) < 400
    assert len(repr(batch)) < 200


@pytest.mark.parametrize(
    ("tensor", "shown"), [("faeture_57.weight", "are: m.bags.feature_57.weight"), ("weight", "92")]
)
def test_an_error_about_one_tensor_among_many_is_short(tmp_path, tensor, shown):
    save_file({f"m.bags.{name}.weight": T for name in names_for(100)}, tmp_path / "c")
    config = {"features": {"f": {"table": "t", "pooling": "sum"}}, "tables": {"t": {"tensor": tensor}}}
    message = message_of(ValueError, ek.interop.from_checkpoint, tmp_path / "c", config)
    assert shown in message and len(message.replace(str(tmp_path), "")) < 700

"""The compiled reader of Arrow's C data interface: against Python's lists, on damaged input, and its ownership."""

import ctypes
import gc

import numpy as np
import pyarrow as pa
import pytest
from reference import as_lists

import embedkit as ek
from embedkit.batch.raw_ids import flat_values
from embedkit.processors import Hash, Modulo

TEXT_TYPES = [getattr(pa, name)() for name in ("string", "large_binary", "string_view") if hasattr(pa, name)]
INTEGER_TYPES = [pa.type_for_alias(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]


def pick(rng, items):
    return items[rng.integers(len(items))]


def sliced(rng, build, count):
    """An array of `count` values that starts somewhere inside a longer one."""
    before, after = rng.integers(0, 11, 2)
    return build(int(before + count + after))[before : before + count]


def random_values(rng, kind, encoding, null_share, count):
    def plain(count):
        is_text = kind in TEXT_TYPES
        values = ["é" * n if is_text else n for n in rng.integers(0, 20, count).tolist()]
        return pa.array([None if rng.random() < null_share else value for value in values], kind)

    def build(count):
        if encoding == "dictionary":
            indexes = pa.array(rng.integers(0, 5, count), pa.int8(), mask=rng.random(count) < null_share)
            return pa.DictionaryArray.from_arrays(indexes, sliced(rng, plain, 5))
        if encoding == "runs":
            ends = np.union1d(rng.integers(1, count + 2, 3), [count + 1])
            return pa.RunEndEncodedArray.from_arrays(ends, sliced(rng, plain, len(ends)))[:count]
        return plain(count)

    return sliced(rng, build, count)


def random_lists(rng, layout, values, count):
    def build(count):
        mask, lengths = pa.array(rng.random(count) < 0.2), rng.integers(0, 4, count)
        if layout is pa.FixedSizeListArray:
            return layout.from_arrays(values(2 * count), 2)
        if layout in (pa.ListArray, pa.LargeListArray):  # a null list may cover values
            return layout.from_arrays(np.cumsum([2, *lengths]), values(int(lengths.sum()) + 3), mask=mask)
        return layout.from_arrays(rng.integers(0, 9, count), lengths, values(12), mask=mask)

    return sliced(rng, build, count)


def random_column(rng, count):
    kind, encoding = pick(rng, TEXT_TYPES + INTEGER_TYPES), pick(rng, ["plain", "plain", "dictionary", "runs"])
    views = [getattr(pa, name) for name in ("ListViewArray", "LargeListViewArray") if hasattr(pa, name)]
    layout, null_share = (
        pick(rng, [None, pa.ListArray, pa.LargeListArray, pa.FixedSizeListArray, *views]),
        pick(rng, [0, 0.2]),
    )

    def values(count):
        return random_values(rng, kind, encoding, null_share, count)

    edges = [0, *sorted(rng.integers(0, count + 1, pick(rng, [0, 0, 2])).tolist()), count]
    chunks = [values(n) if layout is None else random_lists(rng, layout, values, n) for n in np.diff(edges).tolist()]
    return pa.chunked_array(chunks), kind in TEXT_TYPES


@pytest.mark.parametrize("seed", range(20))
def test_any_layout_reads_as_its_python_lists_do(seed):
    rng = np.random.default_rng(seed)
    for _ in range(15):
        count = int(rng.integers(0, 20))
        columns = {key: random_column(rng, count) for key in "abc"}
        table = pa.table({key: column for key, (column, _) in columns.items()})
        features = [
            ek.Feature(key, ek.Table(key, np.eye(31)), processors=[Hash(31) if is_text else Modulo(31)])
            for key, (_, is_text) in columns.items()
        ]
        lists, engine, same = table.to_pydict(), *(ek.Engine(features, bad_ids="skip") for _ in range(2))
        assert as_lists(engine.read(table)) == as_lists(same.read(lists))
        np.testing.assert_array_equal(engine.lookup(table), same.lookup(lists))
        assert (engine.skipped_ids, engine.stats()) == (same.skipped_ids, same.stats())
        for key in columns:
            if table[key].num_chunks > 1 and not hasattr(table[key], "__arrow_c_stream__"):
                continue  # pyarrow 15 must join a lone column's chunks, and refuses some dictionaries
            found, expected = flat_values(table[key], key), flat_values(lists[key], key)
            assert (found.lengths.tolist(), found.nulls_in_lists) == (
                expected.lengths.tolist(),
                expected.nulls_in_lists,
            )
            np.testing.assert_equal(tuple(found.values), tuple(expected.values))


class ArrowArray(ctypes.Structure):
    pass


ArrowArray._fields_ = [
    *((name, ctypes.c_int64) for name in ("length", "null_count", "offset", "n_buffers", "n_children")),
    ("buffers", ctypes.POINTER(ctypes.c_void_p)),
    ("children", ctypes.POINTER(ctypes.POINTER(ArrowArray))),
    ("dictionary", ctypes.POINTER(ArrowArray)),
]


class Tampered:
    """Exports an array after `change` has been made to its structure."""

    def __init__(self, array, change):
        self.array, self.change = array, change

    def __arrow_c_array__(self, requested_schema=None):
        schema, array = self.array.__arrow_c_array__()
        pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        self.change(
            ArrowArray.from_address(pointer_in(("PyCapsule_GetPointer", ctypes.pythonapi))(array, b"arrow_array"))
        )
        return schema, array


def setting(buffer, index, value):
    return lambda array: ctypes.cast(array.buffers[buffer], ctypes.POINTER(ctypes.c_int32)).__setitem__(index, value)


@pytest.mark.parametrize(
    ("values", "change"),
    [
        (lambda: pa.array([1, 2]), lambda array: setattr(array, "length", -1)),
        (lambda: pa.array([1, 2]), lambda array: setattr(array, "offset", 2**62)),
        (lambda: pa.array([1, 2]), lambda array: setattr(array, "n_buffers", 1)),
        (lambda: pa.array([1, 2]), lambda array: array.buffers.__setitem__(1, None)),
        (lambda: pa.array([[1], [2]]), setting(1, 2, 3)),
        (lambda: pa.array([[1], [2]]), setting(1, 0, -1)),
        (lambda: pa.array([[1], [2], [3]]), setting(1, 2, 0)),
        (
            lambda: pa.array([[1], [2]], pa.list_(pa.int8(), 1)),
            lambda array: setattr(array.children[0][0], "length", 1),
        ),
        (lambda: pa.array(["a", "b"]), setting(1, 1, 9)),
        (lambda: pa.array(["a", "b"]), setting(1, 0, -4)),
        (lambda: pa.array(["a", "b"]).dictionary_encode(), setting(1, 1, 2)),
        (lambda: pa.array(["a", "b"]).dictionary_encode(), setting(1, 1, -1)),
        (lambda: pa.RunEndEncodedArray.from_arrays([1, 2], [5, 6]), lambda array: setattr(array, "length", 3)),
        *(
            (lambda: pa.array(["x" * 20], pa.string_view()), setting(1, word, 21))
            for word in (0, 2, 3)
            if hasattr(pa, "string_view")
        ),
    ],
)
def test_what_points_outside_an_array_is_refused(values, change):
    with pytest.raises(ValueError, match=r"key 'k': its .* is damaged"):
        ek.Batch.from_lists({"k": Tampered(values(), change)})


def test_a_column_that_is_shorter_than_its_table():
    table = Tampered(
        pa.RecordBatch.from_pydict({"k": [1, 2]}), lambda array: setattr(array.children[0][0], "length", 1)
    )
    with pytest.raises(ValueError, match=r"column 'k': its Arrow data is damaged"):
        ek.Batch.from_arrow(table)


@pytest.mark.parametrize("ids", [[[1], [2]], [[1], [None]], [[1], [99]], [[True], [False]]])
def test_what_was_exported_is_released_on_every_path(ids):
    engine = ek.Engine([ek.Feature("k", ek.Table("t", np.eye(3)))])
    gc.collect()
    before = pa.total_allocated_bytes()
    for form in (lambda table: table, pa.Table.to_reader, lambda table: table.to_batches()[0]):
        try:
            pooled = engine.lookup(form(pa.table({"k": ids, "other": ["a", "b"]})))
            assert pooled.tolist() == np.eye(3)[1:].tolist()
        except (TypeError, ValueError, IndexError):
            assert ids != [[1], [2]]
    gc.collect()
    assert pa.total_allocated_bytes() == before


def test_a_stream_that_fails_gives_its_cause():
    def batches():
        yield pa.RecordBatch.from_pydict({"k": [1]})
        raise OSError("the disk is gone")

    with pytest.raises(ValueError, match=r"the Arrow stream failed: .*the disk is gone"):
        ek.Batch.from_arrow(pa.RecordBatchReader.from_batches(pa.schema({"k": pa.int64()}), batches()))


def test_a_batch_that_is_kept_does_not_follow_its_columns():
    ids, engine = np.array([1, 2]), ek.Engine([ek.Feature("k", ek.Table("t", np.eye(3)))])
    columns, table = {"k": ids}, pa.table({"k": ids})
    kept = [read(its) for read in (engine.read, engine.prepare, ek.Batch.from_arrow) for its in (columns, table)]
    kept.append(ek.Batch.from_lists(columns))
    ids[:] = 0
    assert [batch.ids.tolist() for batch in kept] == [[1, 2]] * 7


def test_one_engine_follows_changing_schemas():
    engine = ek.Engine([ek.Feature(key, ek.Table(key, np.arange(9.0)[:, None])) for key in "ab"])
    wide = {f"unread {i}": [True] for i in range(9)}
    for columns in ({"a": [1], "b": [2]}, {"b": [2], "a": [[0, 1]]}, wide | {"b": [2.0], "a": np.int8([1])}):
        assert engine.lookup(pa.table(columns)).tolist() == [[1, 2]]

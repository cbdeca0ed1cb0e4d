"""Arrays that touch unreadable pages, hostile values, and arrays that change during a call."""

import ctypes
import mmap
import threading
from contextlib import suppress

import numpy as np
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st
from reference import BITS, FORMATS, POOLINGS, T

import embedkit as ek
from embedkit.processors import Modulo, PositionWeighted, Remap, Truncate
from embedkit.sharding import ShardedBackend, Worker, plan

PAGE = mmap.PAGESIZE


def fenced(array, at_end):
    """A copy that ends at an unreadable page, or begins after one."""
    inner = -(-array.nbytes // PAGE) * PAGE
    memory = np.frombuffer(mmap.mmap(-1, inner + 2 * PAGE), np.uint8)
    for offset in (0, PAGE + inner):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + offset), ctypes.c_size_t(PAGE), 0) == 0
    copy = np.ndarray(array.shape, array.dtype, memory, PAGE + (inner - array.nbytes) * at_end)
    copy[...] = array
    return copy


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("at_end", [True, False])
def test_arrays_beside_an_unreadable_page(rng, format, at_end):
    for dim in sorted({reference.fit_width(dim, format) for dim in [*range(1, 67), 76, 100, 130]}):
        table = reference.table(rng, rng.choice([1, 2, 9]), dim, format)
        guarded = ek.Table("t", fenced(table.data, at_end), format)
        ids, offsets = reference.bags(rng, table.rows, rng.choice([1, 3, 30, 600], 3))
        ids[:2] = ids[-2:] = 0, table.rows - 1
        arrays = ids.astype([np.int32, np.int64][dim % 3 % 2]), offsets, np.ones(len(ids), np.float32)
        ids, offsets, weights = (fenced(array, at_end) for array in arrays)
        for pooling, dtype in zip(POOLINGS, [np.float32, np.float16, np.float32], strict=True):
            expected = ek.embedding_bag(table, *arrays[:2], pooling=pooling).astype(dtype)
            out = ek.embedding_bag(
                guarded, ids, offsets, pooling=pooling, weights=weights, out=fenced(0 * expected, at_end)
            )
            np.testing.assert_array_equal(out, expected)
        values = table.astype("float32").data
        if format in BITS:
            np.testing.assert_array_equal(ek.unpack(guarded.data, format, out=fenced(0 * values, at_end)), values)
            continue
        for target in [name for name in BITS if reference.fit_width(dim, name) == dim]:
            for optimize in (False, True):
                expected = ek.prepack(values, target, optimize=optimize)
                out = ek.prepack(guarded.data, target, optimize=optimize, out=fenced(0 * expected, at_end))
                np.testing.assert_array_equal(out, expected)
        unary = ek.unary_embedding_bag(guarded.data, [0, dim], [dim - 1], [0, 1])
        np.testing.assert_array_equal(unary.reshape(-1), table.data[:, -1])
        halves = ek.to_bfloat16(values)
        assert ek.to_bfloat16(fenced(values, at_end), out=fenced(halves, at_end)).tobytes() == halves.tobytes()


def engines(table):
    """Every path by which a batch reaches a kernel. None changes the result for ids in the table."""
    shards = ShardedBackend(plan([table.spec], [Worker(name, "1MB") for name in "xy"], strategies=["row_wise"]))
    chains = [[], [Truncate(9999)], [PositionWeighted([1] * 9999)], [Remap(range(table.rows), unknown="raise")]]
    choices = [*((chain, "cpu") for chain in chains), ([], shards)]
    return [
        ek.Engine([ek.Feature("k", table, processors=chain)], backend=backend, threads=2) for chain, backend in choices
    ]


TABLES = {format: ek.Table("t", np.tile(T, 4)).astype(format) for format in FORMATS}
ENGINES = {format: engines(table) for format, table in TABLES.items()}
EXTREMES = [-1, 5, 2**31 - 1, -(2**31), 2**31, 2**32, 2**32 + 1, 2**60, 2**63 - 1, -(2**63)]
hostile = st.sampled_from(EXTREMES) | st.integers(-2, 45)


@given(
    format=st.sampled_from(FORMATS),
    lengths=st.lists(st.integers(0, 12), max_size=6),
    bad_ids=st.lists(st.tuples(st.integers(0, 99), hostile), max_size=1),
    bad_offsets=st.lists(st.tuples(st.integers(0, 99), hostile), max_size=2),
    dtype=st.sampled_from([np.int32, np.int64]),
)
def test_hostile_ids_and_offsets_get_the_right_answer_or_an_error(format, lengths, bad_ids, bad_offsets, dtype):
    ids, offsets = (array.astype(dtype) for array in reference.bags(np.random.default_rng(0), 5, lengths))
    batch = ek.Batch(["k"], ids, offsets)
    for array, changes in [(ids, bad_ids), (offsets, bad_offsets)]:
        for place, value in changes if len(array) else []:
            array[place % len(array)] = np.int64(value).astype(dtype)
    starts = offsets.tolist()
    sound = starts == sorted(starts) and (starts[0], starts[-1]) == (0, len(ids)) and all(0 <= id < 5 for id in ids)

    def unary():
        return ek.unary_embedding_bag(T[:, :1].T, [0, 5], ids, offsets)[0].repeat(16, axis=1)

    for call in [
        lambda: ek.embedding_bag(TABLES[format], ids, offsets),
        unary,
        *(lambda engine=engine: engine.lookup(batch) for engine in ENGINES[format]),
    ]:
        if sound:
            result = call()
            reference.assert_pooled(result, TABLES["float32" if call is unary else format], ids, offsets)
        else:
            with pytest.raises((IndexError, ValueError)):
                call()


shapes = st.lists(st.sampled_from([0, 1, 2, 4, 9, 12]), max_size=3)
arrays = st.builds(np.zeros, shapes, st.sampled_from(["f4", "f2", ">f4", "f8", "u1", "i4", "i8", "?", "O"]))


CALLS_ON_ZEROS = {
    "prepack": lambda first, second, third, out, format: ek.unpack(ek.prepack(first, format, out=out), format),
    "unpack": lambda first, second, third, out, format: ek.unpack(first, format, out=out),
    "bfloat16": lambda first, second, third, out, format: ek.from_bfloat16(ek.to_bfloat16(first), out=out),
    "embedding": lambda first, second, third, out, format: ek.embedding(first, second, out=out),
    "packed bags": lambda first, second, third, out, format: ek.embedding_bag(
        ek.Table("t", first, format), second, None, weights=third, out=out
    ),
    "bags": lambda first, second, third, out, format: ek.embedding_bag(first, second, third, out=out),
    "unary": lambda first, second, third, out, format: ek.unary_embedding_bag(first, [0, 1], second, None, out=out),
    "batch": lambda first, second, third, out, format: (
        Modulo(3)(ek.Batch.from_lengths(["a", "b"], first, second, out)).ids
    ),
}
# For each call, the (shape, dtype) of leading arguments that it accepts.
SOUND = {
    "prepack": [((2, 16), "f4")],
    "unpack": [((2, 20), "u1")],
    "bfloat16": [((2, 9), "f4")],
    "embedding": [((2, 9), "f4"), ((4,), "i4")],
    "packed bags": [((2, 20), "u1"), ((2, 4), "i8"), ((2, 4), "f4")],
    "bags": [((2, 9), "f2"), ((0,), "i4"), ((4,), "i8")],
    "unary": [((2, 1), "f4"), ((2, 4), "i4")],
    "batch": [((0,), "i8"), ((4,), "i4")],
}


@pytest.mark.parametrize("name", CALLS_ON_ZEROS)
def test_hostile_shapes_give_zeros_or_an_error(name):
    """Sound arguments must work. Then any of them may be replaced, so that a case gets past the first check."""
    sound = [np.zeros(*form) for form in SOUND[name]]
    sound += [None] * (4 - len(sound))

    @given(st.dictionaries(st.integers(0, 3), arrays, min_size=1), st.sampled_from(list(BITS)))
    def check(replaced, format):
        assert not CALLS_ON_ZEROS[name](*sound, format).any()
        with suppress(ValueError, TypeError, IndexError):
            assert not CALLS_ON_ZEROS[name](*(replaced.get(i, one) for i, one in enumerate(sound)), format).any()

    check()


@pytest.mark.parametrize("victim", ["ids", "offsets"])
def test_arrays_that_another_thread_rewrites_during_the_call(rng, victim):
    arrays = dict(zip(["ids", "offsets"], reference.bags(rng, 5, [4] * 8000), strict=True))
    batch, done = ek.Batch(["k"], **arrays), threading.Event()
    calls = [lambda engine=engine: engine.lookup(batch) for engine in ENGINES["int8"]]
    expected, clean = calls[0](), arrays[victim].copy()
    hostile_copy = np.where(np.arange(len(clean)) % 997 == 500, 2**40, clean)

    def scribble():
        while not done.is_set():
            np.copyto(arrays[victim], hostile_copy)
            for _ in range(20):
                np.copyto(arrays[victim], clean)

    thread = threading.Thread(target=scribble)
    thread.start()
    try:
        for call in calls * 20:
            with suppress(IndexError, ValueError):
                assert (call() == expected).all()
    finally:
        done.set()
        thread.join()
    assert (expected.sum(axis=1) >= 16).all() and all((call() == expected).all() for call in calls)


@pytest.mark.parametrize(
    ("dtype", "bad"), [(np.int32, -1), (np.int32, 5), (np.int32, -(2**31)), (np.int64, 2**32 + 1), (np.uint64, 2**63)]
)
def test_a_bad_id_is_found_at_every_place_in_a_run(dtype, bad):
    skipping = ek.Engine([ek.Feature("k", TABLES["float32"])], bad_ids="skip")
    for count in (15, 16, 17, 37, 600):
        for place in range(count):
            ids = np.zeros(count, dtype)
            ids[place] = bad
            with pytest.raises(IndexError):
                ek.embedding_bag(T, ids, [0, count])
            assert skipping.lookup(ek.Batch(["k"], ids, [0, count])).tolist() == [[count - 1] * 16]

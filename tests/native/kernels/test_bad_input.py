import tracemalloc

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from reference import FORMATS, POOLINGS, T

import embedkit as ek

IDS, OFFSETS, SUMS = [1, 2, 3, 4], [0, 2, 4], [[5] * 4, [9] * 4]


def unaligned(values, dtype):
    return np.frombuffer(b"x" + np.asarray(values, dtype).tobytes(), dtype, offset=1).reshape(np.shape(values))


FORMS = {
    "column": lambda values, dtype: np.stack([np.asarray(values, dtype)] * 2, axis=-1)[..., 0],
    "reversed": lambda values, dtype: np.array(values, dtype)[::-1].copy()[::-1],
    "swapped": lambda values, dtype: np.array(values, np.dtype(dtype).newbyteorder()),
    "fortran": lambda values, dtype: np.array(values, dtype, order="F"),
    "unaligned and read-only": unaligned,
    "list": lambda values, dtype: np.asarray(values).tolist(),
    "float64": lambda values, dtype: np.array(values, np.float64),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_untidy_arrays_give_the_clean_answer(form):
    arguments = form([1, 2, 0, 3, 4], np.int64), form([0, 3, 5], np.int32)
    for table in (form(T, np.float32), ek.Table("t", form(T, np.float32))):
        result = ek.embedding_bag(table, *arguments, weights=form([1] * 5, np.float32), padding_id=0)
        assert result.tolist() == SUMS
        with pytest.raises(IndexError, match="id 5"):
            ek.embedding_bag(table, [5], [0, 1])


@pytest.mark.parametrize("dtype", "bBhHiIlLqQ")
def test_any_integer_dtype(dtype):
    assert ek.embedding_bag(T, np.array(IDS, dtype), np.array(OFFSETS, dtype)).tolist() == SUMS


def test_memory_mapped_arrays(tmp_path):
    np.save(tmp_path / "t.npy", T)
    np.save(tmp_path / "i.npy", IDS)
    table, ids = (np.load(tmp_path / name, mmap_mode="r") for name in ("t.npy", "i.npy"))
    out = np.lib.format.open_memmap(tmp_path / "o.npy", "w+", np.float32, (2, 4))
    assert ek.embedding_bag(table, ids, OFFSETS, out=out).tolist() == SUMS


@pytest.mark.parametrize(
    "table", [np.ones((200_000, 8)), np.ones((200_000, 8), np.float32, order="F")], ids=["f8", "F"]
)
def test_an_untidy_table_costs_in_proportion_to_the_ids(table):
    ek.embedding_bag(table, IDS, OFFSETS)
    tracemalloc.start()
    ek.embedding_bag(table, IDS, OFFSETS)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50_000


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("pooling", POOLINGS)
@pytest.mark.parametrize(
    "bad", [np.int32(5), np.int32(-1), np.int32(-(2**31)), np.int64(2**32), np.int64(-(2**63)), np.uint64(2**64 - 1)]
)
def test_an_id_outside_the_table(format, pooling, bad):
    for position in (0, 1, 99):
        ids = np.zeros(100, bad.dtype)
        ids[position] = bad
        message = f"sample {position // 2}: id {bad} is outside table 't', which has 5 rows"
        with pytest.raises(IndexError, match=message):
            ek.embedding_bag(ek.Table("t", np.tile(T, 4)).astype(format), ids, np.arange(0, 101, 2), pooling=pooling)
        assert ids[position] == bad


def test_embedding_names_the_place_of_a_bad_id():
    with pytest.raises(IndexError, match=r"ids\[1, 0\]: id 7 is outside the table, which has 5 rows"):
        ek.embedding(T, [[0, 1], [7, 2]])
    with pytest.raises(IndexError, match="which has 0 rows"):
        ek.embedding(T[:0], [0])


@pytest.mark.parametrize("pooling", POOLINGS)
@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ([0, 2, 3], "last offset is 3 .* there are 4 ids.* append 4"),
        ([0, 3, 1, 4], r"offsets\[2\] is 1"),
        ([1, 4], r"offsets\[0\] is 1"),
        ([0, 5], r"offsets\[1\] is 5, but there are only 4 ids"),
        ([0, 2**63 - 1, -2, 4], r"offsets\[2\] is -2"),
        ([], "offsets is empty"),
        ([[0, 4]], "must be 1-D"),
        (None, "2-D ids with offsets=None"),
    ],
)
def test_bad_offsets(pooling, offsets, message):
    with pytest.raises(ValueError, match=message):
        ek.embedding_bag(T, IDS, offsets, pooling=pooling)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"ids": [1, 2.5, 3, 4]}, ValueError, r"ids\[1\] is 2.5"),
        ({"ids": np.array([1, 2, np.nan, 4])}, ValueError, r"ids\[2\] is nan"),
        ({"ids": np.array([1, 2, 2**24 + 1, 4], np.float32)}, ValueError, "may have been rounded by float32"),
        ({"ids": [1, None, 3, 4]}, ValueError, r"ids\[1\] is None"),
        ({"ids": [1, 2**64, 3, 4]}, ValueError, "at most 64 bits"),
        ({"ids": [True, False, True, True]}, TypeError, "must be integers, not bool"),
        ({"ids": list("1234")}, TypeError, "must be integers"),
        ({"ids": [[1], [2, 3]]}, ValueError, "ids is not a rectangular array"),
        ({"ids": np.ma.array(IDS, mask=[0, 1, 0, 0])}, ValueError, "masked"),
        ({"weights": [1, 1, 1]}, ValueError, "4 ids .* 3 weights"),
        ({"weights": [1, 1, np.nan, 1]}, ValueError, r"weights\[2\] is nan"),
        ({"weights": [1, 1e39, 1, 1]}, ValueError, r"weights\[1\] is inf"),
        ({"weights": [1j] * 4}, TypeError, "must be numbers"),
        ({"table": np.zeros((5, 12), np.uint8)}, TypeError, r"Table\(name, data, 'int8'\)"),
        ({"table": np.zeros((5, 4), np.uint16)}, TypeError, "ml_dtypes.bfloat16"),
        ({"table": T[0]}, ValueError, "must be 2-D"),
        ({"table": T.astype(float) * 1e38}, ValueError, "row 3 .* float32 cannot hold"),
        ({"pooling": "avg"}, ValueError, "'sum', 'mean', 'max', not 'avg'"),
        ({"padding_id": 1.5}, TypeError, "padding_id must be an integer"),
        ({"threads": 0}, ValueError, "threads must be a positive integer"),
        ({"threads": "2"}, TypeError, "threads must be a positive integer"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        ek.embedding_bag(**{"table": T, "ids": IDS, "offsets": OFFSETS} | change)


CALLS = {
    "embedding_bag": lambda source, out: ek.embedding_bag(source, IDS, OFFSETS, out=out),
    "embedding": lambda source, out: ek.embedding(source, IDS, out=out),
    "prepack": lambda source, out: ek.prepack(source, out=out),
    "unpack": lambda source, out: ek.unpack(source.view(np.uint8), "int8", out=out),
    "to_bfloat16": lambda source, out: ek.to_bfloat16(source, out=out),
    "unary": lambda source, out: ek.unary_embedding_bag(source, [0, 2, 4], [0] * 4, range(5), out=out),
    "lookup": lambda source, out: ek.Engine([ek.Feature("f", ek.Table("t", source))]).lookup(
        ek.Batch(["f"], IDS, OFFSETS), out=out
    ),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_bad_out(call):
    memory = np.zeros(1000, np.float32)
    source = memory[:20].reshape(5, 4)
    good = call(source, None)
    around = np.full([length + 1 for length in good.shape], 7, good.dtype)
    read_only = good.copy()
    read_only.flags.writeable = False
    for out, error, message in [
        (around[(slice(2, None),) * good.ndim], ValueError, "must have shape"),
        (good[None], ValueError, "must have shape"),
        (good.astype(np.float64), TypeError, "must have dtype"),
        (good.astype(">f4"), TypeError, "must have dtype"),
        (good.tolist(), TypeError, "must be a NumPy array"),
        (read_only, ValueError, "read-only"),
        (np.asfortranarray(good), ValueError, "contiguous along its last axis"),
        (as_strided(good, strides=(0, *good.strides[1:])), ValueError, "must not overlap each other"),
        (memory[19:].view(good.dtype)[: good.size].reshape(good.shape), ValueError, "overlaps an input"),
    ]:
        with pytest.raises(error, match=message):
            call(source, out)
    assert (around == 7).all() and not memory.any()


def test_out_may_not_overlap_ids_but_may_interleave_with_a_table():
    out = np.zeros((2, 4), np.float32)
    with pytest.raises(ValueError, match="overlaps"):
        ek.embedding_bag(T, out.view(np.int32)[0], OFFSETS, out=out)
    with pytest.raises(ValueError, match="overlaps"):
        ek.Engine([ek.Feature("f", ek.Table("t", T), key="k")]).lookup(ek.Batch(["k"], IDS, OFFSETS, out[1]), out=out)
    both = np.hstack([T, T])
    assert ek.embedding_bag(both[:, :4], IDS, OFFSETS, out=both[:2, 4:]).tolist() == SUMS

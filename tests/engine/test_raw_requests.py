"""Raw columns, tuple keys, sequences, prepare, shared and stats."""

import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import hashing
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from reference import T, as_lists

import embedkit as ek
from embedkit.processors import Bucketize, Cross, Hash, Modulo, Remap, Truncate
from embedkit.sharding import ShardedBackend, Worker, plan

TABLE = ek.Table("t", T[:, :2])  # row r holds r + 1
USER = {"seen": [["Up", "Heat", "Big", "Alien"]], "city": ["Oslo"]}
ITEMS = {"item": ["Alien", "Big", None], "price": [0.5, 20.0, 10.0]}
WHOLE = {key: column * 3 for key, column in USER.items()} | ITEMS
CITY, PAIRS = hashing.of_text("Oslo") % 5 + 1, [hashing.of_cross(["Oslo", item]) % 5 + 1 for item in ("Alien", "Big")]
FIRST_COLUMNS = [[6, 3, 1, 2, 0, CITY, *rest] for rest in [(2, 1, PAIRS[0]), (0, 3, PAIRS[1]), (0, 3, 0)]]
EXPECTED = np.repeat(FIRST_COLUMNS, 2, axis=1).tolist()


def ranker(**options):
    titles = Remap(["Heat", "Alien", "Up"])
    features = [
        ek.Feature("seen", TABLE, processors=[titles]),
        ek.Feature("recent", TABLE, key="seen", pooling=None, length=4, processors=[titles]),
        ek.Feature("city", TABLE, processors=[Hash(5)]),
        ek.Feature("item", TABLE, processors=[titles]),
        ek.Feature("price", TABLE, processors=[Bucketize([1, 10])]),
        ek.Feature("pair", TABLE, key=("city", "item"), processors=[Cross(5)]),
    ]
    return ek.Engine(features, **options)


class ReleasedBackend:
    """Knows only what the first release documented: pooled features, and a key for each."""

    def __init__(self):
        self.ids_seen = 0

    def compile(self, features, *, bad_ids, threads):
        def lookup(batch, out):
            assert batch.keys == tuple(feature.name for feature in features)
            self.ids_seen += len(batch.ids)
            start = 0
            for feature in features:
                bags, stop = batch[feature.name], start + feature.table.dim
                options = {"pooling": feature.pooling, "weights": bags.weights, "padding_id": feature.padding_id}
                out[:, start:stop] = ek.embedding_bag(feature.table.data, bags.ids, bags.offsets, **options)
                start = stop

        return lookup


def by_rows():
    return ShardedBackend(plan([TABLE.spec], [Worker("x", "1MB"), Worker("y", "1MB")], strategies=["row_wise"]))


@pytest.fixture(params=[lambda: "cpu", by_rows, ReleasedBackend], ids=["cpu", "sharded", "released"])
def backend(request):
    return request.param()


@pytest.mark.parametrize("form", [dict, pa.table, pa.RecordBatch.from_pydict, pd.DataFrame, pl.DataFrame])
def test_raw_columns_in_every_form(form, backend):
    engine, unread = ranker(backend=backend), {"note": [{"a": 1}] * 3}
    assert engine.lookup(form(WHOLE | unread)).tolist() == EXPECTED
    assert engine.lookup(form(ITEMS), shared=form(USER)).tolist() == EXPECTED
    assert engine.lookup(engine.prepare(form(ITEMS), shared=form(USER))).tolist() == EXPECTED
    assert engine.lookup(engine.read(form(WHOLE))).tolist() == EXPECTED


def test_a_null_inside_a_list_is_a_bad_id():
    columns = WHOLE | {"seen": [[None, *USER["seen"][0]]] * 3}
    for request in (columns, pa.table(columns)):
        engine = ranker(bad_ids="skip")
        assert engine.lookup(request).tolist() == EXPECTED and engine.skipped_ids == 6
        with pytest.raises(ValueError, match="'seen', sample 0: the list holds a null"):
            ranker().lookup(request)


# Tuple keys


def test_a_processor_gets_its_keys_in_order_with_all_their_bits():
    def newest(batch):
        assert batch.keys == ("seen", "at")
        return batch["seen"].keep(batch["at"].ids == batch["at"].ids.max())

    engine = ek.Engine([ek.Feature("f", TABLE, key=("seen", "at"), processors=[newest, Modulo(5)])])
    assert engine.lookup({"at": [[2**62, 2**62 + 1]], "seen": [[1, 8]]}).tolist() == [[4, 4]]


def test_unsigned_ids_stay_unsigned_beside_a_shared_signed_key():
    def first(batch):
        return batch["item"]

    engine = ek.Engine([ek.Feature("f", TABLE, key=("item", "user"), processors=[first, Modulo(5)])])
    assert engine.prepare({"item": [2**64 - 1, 3]}, shared={"user": [-1]}).ids.tolist() == [0, 3]


def test_bad_tuple_keys():
    for key, chain, message in [
        (("a", "b"), [], "must combine them"),
        (("a", "b"), [Hash(5)], "must combine them"),
        ("a", [Cross(5)], "key must be a tuple"),
        (("a", "b"), [Cross(5), Cross(5)], "must come first"),
        (("a", "a"), [Cross(5)], "repeats 'a'"),
        ((), [Cross(5)], "at least one key"),
    ]:
        with pytest.raises(ValueError, match=f"feature 'f': .*{message}"):
            ek.Feature("f", TABLE, key=key, processors=chain)
    engine = ek.Engine([ek.Feature("f", TABLE, key=("a", "b"), processors=[lambda batch: batch])])
    with pytest.raises(ValueError, match=r"on feature 'f' returned the keys .* combine them into one"):
        engine.lookup({"a": [0], "b": [0]})
    with pytest.raises(ValueError, match="feature 'f' reads key 'b', which the batch lacks"):
        engine.lookup({"a": [0]})


# Sequences


@pytest.mark.parametrize(
    ("pad", "expected"), [("end", [[5, 2, 0], [0, 0, 0], [2, 3, -4]]), ("start", [[0, 5, 2], [0, 0, 0], [2, 3, -4]])]
)
def test_a_sequence(backend, pad, expected):
    features = [ek.Feature("s", TABLE, pooling=None, length=3, pad=pad, padding_id=-1), ek.Feature("s[0]", TABLE)]
    engine = ek.Engine(features, backend=backend)
    bags = {"s": [[4, -1, -1, 0], [], [1, 2, 3]], "s[0]": [0, 1, 2]}
    batch = ek.Batch.from_lists(bags, {"s": [[1, 1, 1, 2], [], [1, 1, -1]]})
    out = engine.lookup(batch, out=np.full((3, 8), np.nan, np.float32))
    steps = out[:, engine.columns["s"]].reshape(3, 3, 2)
    assert np.shares_memory(steps, out) and steps[..., 0].tolist() == steps[..., 1].tolist() == expected
    assert out[:, -1].tolist() == [1, 2, 3] and engine.prepare(batch)["s"].lengths.tolist() == [2, 0, 3]
    assert engine.lookup({"s": [], "s[0]": []}).shape == (0, 8)


def test_bad_bags_in_a_sequence(backend):
    features = [ek.Feature("s", TABLE, pooling=None, length=2)]
    engine, lenient = ek.Engine(features, backend=backend), ek.Engine(features, bad_ids="skip")
    too_long = engine.prepare({"s": [[0], [0, 1]]}).replace(offsets=[0, 0, 3])
    for request in ({"s": [[], [0, 1, 2]]}, too_long):
        with pytest.raises(ValueError, match=r"'s', sample 1.*Truncate"):
            engine.lookup(request)
    with pytest.raises(IndexError, match=r"'s', sample 0.*5"):
        engine.lookup({"s": [[5, 0]]})
    assert lenient.lookup({"s": [[5, 0]]}).tolist() == [[1, 1, 0, 0]] and lenient.skipped_ids == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pooling": None}, "needs a length"),
        ({"length": 2}, "are for sequences"),
        ({"pad": "start"}, "are for sequences"),
        ({"pooling": None, "length": 0}, "from 1 to 16384"),
        ({"pooling": None, "length": 2, "pad": "left"}, "'end', 'start'"),
    ],
)
def test_bad_sequence_options(options, message):
    with pytest.raises(ValueError, match=message):
        ek.Feature("s", TABLE, **options)


# prepare


def shifting():
    """Rows that are raw ids too, so that a second pass through the processors would go unnoticed."""
    return ek.Engine([ek.Feature("k", TABLE, processors=[Remap([0, 1, 2], [1, 2, 3])])])


@pytest.mark.parametrize(
    "change",
    [
        lambda batch: batch,
        lambda batch: batch.replace(ids=batch.ids.copy()),
        lambda batch: batch.replace(weights=[1, 1, 1]),
        lambda batch: batch.keep([True] * 3),
        lambda batch: pickle.loads(pickle.dumps(batch)),
        Truncate(3),
        Modulo(5),
    ],
)
def test_what_was_prepared_is_not_processed_again(change):
    engine = shifting()
    prepared = change(engine.prepare({"k": [[0, 1], [0]]}))
    assert engine.lookup(prepared)[:, 0].tolist() == engine.lookup(engine.prepare(prepared))[:, 0].tolist() == [5, 2]
    assert engine.stats()["k"]["ids"] == 3
    with pytest.raises(ValueError, match="prepared by an engine with other features or processors"):
        shifting().lookup(prepared)


def test_engines_with_the_same_processors_take_each_others_batches():
    engine = ranker()
    prepared = engine.prepare(ITEMS, shared=USER)
    assert prepared.keys == tuple(engine.columns) and as_lists(prepared["recent"]) == [[2, 0, 1]] * 3
    for twin in (engine.astype("float16"), ek.Engine(engine.features), pickle.loads(pickle.dumps(engine))):
        assert twin.lookup(prepared).tolist() == engine.lookup(twin.prepare(WHOLE)).tolist() == EXPECTED
    with pytest.raises(ValueError, match="needs a key for each feature"):
        engine.lookup(Cross(5)(prepared))


def test_prepare_does_not_mark_its_input():
    batch = ek.Batch.from_lists({"k": [0]})
    ek.Engine([ek.Feature("k", TABLE)]).prepare(batch)
    assert shifting().lookup(batch).tolist() == [[2, 2]]


# shared


def test_shared_features_are_processed_and_pooled_once():
    sizes, backend = [], ReleasedBackend()
    chain = [lambda batch: sizes.append((batch.keys, batch.size)) or batch]
    engine = ek.Engine([ek.Feature(key, TABLE, processors=chain) for key in ("user", "item")], backend=backend)
    out = engine.lookup({"item": [0, 1, 2]}, shared={"user": [[3, 4]]}, out=np.empty((3, 4), np.float16))
    assert out[:, ::2].tolist() == [[9, 1], [9, 2], [9, 3]]
    assert sizes == [(("user",), 1), (("item",), 3)] and backend.ids_seen == 5


@pytest.mark.parametrize("size", [0, 1, 2])
def test_shared_with_few_samples(size):
    assert (
        ranker().lookup({key: column[:size] for key, column in ITEMS.items()}, shared=USER).tolist() == EXPECTED[:size]
    )


@pytest.mark.parametrize("call", ["lookup", "prepare", "step"])
def test_a_shared_bag_is_never_repeated(call):
    table = ek.Table("t", np.ones((5, 1)))
    engine = ek.Engine([ek.Feature(key, table, processors=[Hash(5)]) for key in ("user", "item")])
    step = partial(ek.training.Trainer(engine, ek.training.SGD(1)).step, grad=np.ones((2000, 2)))
    tracemalloc.start()
    try:
        getattr(engine, call, step)({"item": ["a"] * 2000}, shared={"user": [["b"] * 2000]})
        assert tracemalloc.get_traced_memory()[1] < 2000 * 2000 // 4
    finally:
        tracemalloc.stop()


def test_bad_shared():
    engine = ranker()
    for batch, shared, message in [
        (WHOLE, {"city": ["Oslo"]}, "'city' is both in the batch and in shared"),
        (engine.read(WHOLE), ek.Batch.from_lists(USER), "'seen' is both"),
        (ITEMS, {"seen": ["Up", "Heat"], "city": ["a", "b"]}, "one sample, not 2"),
        (ITEMS, {"seen": ["Up"]}, "reads key 'city'"),
        ({}, {key: column[:1] for key, column in WHOLE.items()}, "every key is in shared"),
        (engine.prepare(WHOLE), USER, "pass shared to prepare"),
        (ITEMS, engine.prepare(WHOLE), "pass shared to prepare"),
        (ITEMS, ["Up"], "not list"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            engine.lookup(batch, shared=shared)


# stats


def test_stats_count_calls_that_succeed_from_any_thread():
    engine = ranker()
    with pytest.raises(ValueError, match="shape"):
        engine.lookup(WHOLE, out=np.empty((1, 1), np.float32))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: engine.lookup(ITEMS, shared=USER), range(100)))
    counts = {"seen": (4, 1), "recent": (4, 1), "city": (1, 0), "item": (2, 1), "price": (3, 0), "pair": (1, 0)}
    assert engine.stats() == {name: {"ids": 100 * ids, "unknown": 100 * n} for name, (ids, n) in counts.items()}


def test_stats_leave_padding_out_and_count_unknown_ids_that_get_a_row():
    mapped = ek.Feature("mapped", TABLE, key="k", padding_id=0, processors=[Remap([1], unknown=2)])
    engine = ek.Engine([ek.Feature("k", TABLE, padding_id=0), mapped])
    engine.lookup({"k": [[0, 1, 3], [0, 4]]})
    assert engine.stats() == {"k": {"ids": 3, "unknown": 0}, "mapped": {"ids": 3, "unknown": 2}}


@pytest.mark.parametrize("padding", ["<pad>", ""])
def test_text_can_be_padding(padding, tmp_path):
    table, words = ek.Table("t", T[:, :1]), Remap(["a", "b"], unknown=4)
    features = [
        ek.Feature("mean", table, key="k", pooling="mean", padding_id=padding, processors=[Truncate(2), words]),
        ek.Feature("hashed", table, key="k", padding_id=0, processors=[Hash(1)]),
        ek.Feature("crossed", table, key=("k", "n"), padding_id=padding, processors=[Cross(1)]),
    ]
    ek.save(ek.Engine(features), tmp_path / "m")
    engine = ek.load(tmp_path / "m")
    request = {"k": [[padding, "a", "b"], [padding]], "n": [0, 0]}
    assert engine.lookup(request).tolist() == [[1.5, 3, 2], [0, 1, 0]]
    assert engine.stats()["mean"] == {"ids": 2, "unknown": 0}
    with pytest.raises(ValueError, match="which is padding"):
        engine.updated("mean", [padding], [[1]])


@pytest.mark.parametrize("processors", [[], [Remap([1])]])
def test_text_padding_needs_a_key_of_text(processors):
    with pytest.raises((TypeError, ValueError), match="feature 'k': padding_id is"):
        ek.Engine([ek.Feature("k", ek.Table("t", T), padding_id="0", processors=processors)])

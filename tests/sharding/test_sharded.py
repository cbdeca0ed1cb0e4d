import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import reference
from reference import FORMATS, T

import embedkit as ek
from embedkit.sharding import Block, Plan, Shard, ShardedBackend, Worker, plan, sizes
from embedkit.sharding.stores import CachedShard, ResidentShard, ShardSource
from embedkit.testing import check_backend

WORKERS = [Worker(f"w{i}", "1GB", host=f"h{i // 3}", disk="1GB") for i in range(5)]


def narrow_columns(spec, workers):
    yield [Block(range(spec.rows), range(start, min(start + 12, spec.dim))) for start in range(0, spec.dim, 12)]


def bricks(spec, workers):
    """Two bands of rows whose column edges do not line up."""
    bands = [(range(11), min(4, spec.dim)), (range(11, spec.rows), min(8, spec.dim))]
    yield [Block(rows, span) for rows, edge in bands for span in (range(edge), range(edge, spec.dim)) if span]


class Remote(ShardedBackend):
    """Pickles everything that would cross a network."""

    def connect(self, loaders):
        exchange = super().connect(copied(loaders))
        return lambda requests: copied({name: list(replies) for name, replies in exchange(copied(requests)).items()})


def copied(value):
    return pickle.loads(pickle.dumps(value))


def with_small_caches(original):
    specs, shards = {spec.name: spec for spec in original.specs}, []
    for s in original.shards:
        place = specs[s.table], s.rows, s.columns, sizes.cache_bytes(specs[s.table], s.columns, 3)
        shards.append(
            Shard(s.table, s.rows, s.columns, s.worker, sizes.resident_bytes(*place), sizes.is_cached(*place))
        )
    return Plan(original.specs, original.workers, tuple(shards), 1)


@pytest.mark.parametrize("strategy", ["table_wise", "row_wise", "table_row_wise", "replicated", narrow_columns, bricks])
@pytest.mark.parametrize(("cached", "kind"), [(False, ShardedBackend), (True, ShardedBackend), (False, Remote)])
def test_every_split_conforms(strategy, cached, kind):
    class Planned:
        formats = kind.formats

        def compile(self, features, **options):
            result = plan({f.table.spec for f in features}, WORKERS, strategies=[strategy])
            return kind(with_small_caches(result) if cached else result).compile(features, **options)

    check_backend(Planned())


@pytest.mark.parametrize("strategy", ["row_wise", bricks])
@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("kind", [ShardedBackend, Remote])
def test_shards_read_from_the_model_file(rng, tmp_path, strategy, cached, kind):
    engine = ek.Engine(reference.mixed_features(rng))
    ek.save(engine, tmp_path / "m")
    result = plan([table.spec for table in engine.tables.values()], WORKERS, strategies=[strategy])
    sharded = ek.load(tmp_path / "m", backend=kind(with_small_caches(result) if cached else result))
    ek.save(engine.astype("float16"), tmp_path / "m")  # a running reader keeps the old file
    for size in (1, 20, 20):
        batch = reference.batch_for(rng, engine.features, size, weighted=True)
        reference.assert_lookup(engine, batch, sharded.lookup(batch))


@pytest.mark.parametrize("blocks", [2, 3, 7, 64])
@pytest.mark.parametrize("weighted", [False, True])
def test_any_number_of_row_blocks(rng, blocks, weighted):
    table = reference.table(rng, 200, 12, "int8")
    workers = [Worker(f"w{i}", "1MB") for i in range(blocks)]
    backend = ShardedBackend(plan([table.spec], workers, strategies=["row_wise"]))
    engine = ek.Engine([ek.Feature(p, table, pooling=p) for p in reference.POOLINGS], backend=backend)
    for size, longest in [(1, 0), (1, 1), (50, 1), (50, 5), (9, 300)]:
        batch = reference.batch_for(rng, engine.features, size, longest, weighted)
        reference.assert_lookup(engine, batch, engine.lookup(batch))


def test_more_workers_than_rows_with_mean_max_and_nan():
    table = ek.Table("t", np.float32([[-1, 1], [-2, np.nan], [-6, 1]]))
    backend = ShardedBackend(plan([table.spec], WORKERS, strategies=["row_wise"]))
    engine = ek.Engine([ek.Feature(p, table, pooling=p, key="k") for p in ("mean", "max")], backend=backend)
    result = copied(engine).lookup(ek.Batch.from_lists({"k": [[0, 0, 0, 2], [2], [], [0, 1, 2]]}))
    np.testing.assert_array_equal(result, [[-2.25, 1, -1, 1], [-6, 1, -6, 1], [0] * 4, [-3, np.nan, -1, np.nan]])
    with pytest.raises(IndexError, match="feature 'mean', sample 0: id 3 is outside table 't', which has 3 rows"):
        engine.lookup(ek.Batch.from_lists({"k": [[3]]}))


@pytest.mark.parametrize("format", FORMATS)
def test_estimates_equal_what_is_allocated(rng, format):
    table = reference.table(rng, 1000, 16, format)
    assert sizes.tensor_bytes(1000, 16, format) == table.astype(format).data.nbytes
    assert sizes.tensor_bytes(1000, 16, "int8") == 24_000
    for memory, kind in [(10**6, ResidentShard), (999, CachedShard)]:
        place = table.spec, range(100, 700), range(4, 12), memory
        shard = Shard("t", *place[1:3], "w", sizes.resident_bytes(*place), sizes.is_cached(*place))
        store = kind(ShardSource(table, shard))
        assert shard.cached == (kind is CachedShard)
        assert shard.nbytes == (store.locked_cache.get().cache.nbytes if shard.cached else store.table.data.nbytes)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("columns", [range(32), range(8, 24)])
def test_a_shard_in_memory_pickles_only_its_own_bytes_and_out_of_band(rng, format, columns):
    table, rows, buffers = reference.table(rng, 1000, 32, format), range(100, 700), []
    shard = Shard("t", rows, columns, "w", sizes.shard_bytes(table.spec, rows, columns))
    source = ShardSource(table, shard)
    pickled = pickle.dumps(source, 5, buffer_callback=buffers.append)
    assert len(pickled) < 1000 and [len(buffer.raw()) for buffer in buffers] == [shard.nbytes]
    for copy in (pickle.loads(pickled, buffers=buffers), pickle.loads(pickle.dumps(source))):
        np.testing.assert_array_equal(copy.read_all(), source.read_all(), strict=True)
        np.testing.assert_array_equal(copy.read_some(np.array([5, 0])), source.read_all()[[5, 0]], strict=True)


def test_buffer_estimates_equal_what_is_sent_and_returned():
    class Spy(Remote):
        def connect(self, loaders):
            exchange = super().connect(loaders)
            return lambda requests: seen.setdefault("replies", exchange(seen.setdefault("requests", requests)))

    seen, spec = {}, ek.TableSpec("t", 4, 4, "float32", ids_per_sample=4)
    backend = Spy(plan([spec], WORKERS[:2], strategies=["row_wise"]))
    ek.Engine([ek.Feature("f", ek.Table("t", T[:4]))], backend=backend).lookup(ek.Batch(["f"], [range(4)] * 9, None))
    (task,), ((pooled, _, _),) = seen["requests"]["w1"], seen["replies"]["w1"]
    assert task.ids.nbytes + task.offsets.nbytes == sizes.input_bytes(spec, range(2, 4), 9)
    assert pooled.nbytes == sizes.output_bytes(range(4), 9)


@pytest.fixture
def cached(rng, tmp_path):
    plain = ek.Engine([ek.Feature("f", reference.table(rng, 20_000, 16, "int8"))])
    ek.save(plain, tmp_path / "m")
    backend = ShardedBackend(plan([plain.tables["t"].spec], [Worker("w", "48kB", disk="1MB")], batch_size=8))
    return plain, ek.load(tmp_path / "m", backend=backend), backend


def test_misses_are_read_once_and_hits_are_reported(cached):
    _, engine, backend = cached
    engine.lookup(ek.Batch.from_lists({"f": [[1, 1, 2], [2, 3]]}))
    assert backend.hit_rates == {"t": 0}
    engine.lookup(ek.Batch.from_lists({"f": [[3, 4, 1, 1]]}))
    assert backend.hit_rates == {"t": 2 / 6}


def test_a_cache_gives_the_same_bits_from_many_threads(rng, cached):
    plain, engine, backend = cached
    batches = [ek.Batch(["f"], (20_000 ** rng.random((rng.choice([5, 900]), 9))).astype(int), None) for _ in range(200)]
    with ThreadPoolExecutor(8) as pool:
        for batch, result in zip(batches, pool.map(engine.lookup, batches), strict=True):
            assert result.tobytes() == plain.lookup(batch).tobytes()
    assert 0 < backend.hit_rates["t"] < 1


def test_a_file_cut_short_under_a_cache_is_an_error(cached, tmp_path):
    os.truncate(tmp_path / "m", 9999)
    with pytest.raises(ValueError, match=r"cut short|written over"):
        cached[1].lookup(ek.Batch.from_lists({"f": [[19_999]]}))


def test_a_worker_refuses_a_file_that_was_replaced(tmp_path):
    ek.save(ek.Engine([ek.Feature("f", ek.Table("t", T))]), tmp_path / "m")
    old = ek.load(tmp_path / "m", mmap=True)
    ek.save(ek.Engine([ek.Feature("f", ek.Table("t", -T))]), tmp_path / "m")
    with pytest.raises(ValueError, match="no longer the file"):
        ek.Engine(old.features, backend=Remote(plan([old.tables["t"].spec], WORKERS)))


@pytest.mark.parametrize("spec", [ek.TableSpec("u", 5, 4, "float32"), ek.TableSpec("t", 5, 4, "int8")])
def test_a_plan_for_other_tables_is_refused(spec):
    with pytest.raises(ValueError, match="the plan"):
        ek.Engine([ek.Feature("f", ek.Table("t", T))], backend=ShardedBackend(plan([spec], WORKERS)))

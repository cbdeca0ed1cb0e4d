"""Planning and building stay in proportion to their input. Work is counted in lines of Python run, not in time."""

import sys

import numpy as np
import pytest

import embedkit as ek
from embedkit.sharding import ShardedBackend, Worker, plan
from embedkit.sharding.strategies import MOST_COLUMN_BLOCKS, column_widths


def lines_run(function, *args, most=10**7):
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        assert count < most
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        function(*args)
    finally:
        sys.settrace(previous)
    return count


def workers(count, memory, **options):
    return [Worker(f"w{i}", memory, **options) for i in range(count)]


def plan_with_caches(count):
    specs = [ek.TableSpec(f"t{i}", 10**5 + 997 * (i % 50), 64, "float32", 1 + i % 7) for i in range(count)]
    shards = plan(specs, workers(4, count * 3 * 10**6, disk="1TB")).shards
    assert len(shards) >= count and count / 2 < sum(shard.cached for shard in shards) < count


def build_with_many_tables(count):
    tables = [ek.Table(f"t{i}", np.ones((8, 4), np.float32)) for i in range(count)]
    placed = plan([table.spec for table in tables], workers(2, "1GB"), strategies=["row_wise"])
    ek.Engine([ek.Feature(table.name, table) for table in tables], backend=ShardedBackend(placed))


def build_with_many_column_blocks(count):
    table = ek.Table("t", np.ones((2, 128 * count), np.float32))
    placed = plan([table.spec], workers(2, "1GB"), strategies=["column_wise"])
    assert len(placed.shards) == count
    ek.Engine([ek.Feature("k", table)], backend=ShardedBackend(placed))


@pytest.mark.parametrize("work", [plan_with_caches, build_with_many_tables, build_with_many_column_blocks])
def test_ten_times_the_input_is_about_ten_times_the_work(work):
    work(30)  # loads what is imported on first use
    assert lines_run(work, 300) < 16 * lines_run(work, 30)


def test_a_very_wide_table_is_planned_or_refused():
    def planned():
        shards = plan([spec], workers(16, "8GiB")).shards
        assert len(shards) == 14  # the rows and the output buffers come to 107.3 GiB

    def refused():
        with pytest.raises(ValueError, match=r"table 'wide' needs 11\.92 GiB"):
            plan([spec], workers(4, "8GiB"))

    spec = ek.TableSpec("wide", 64, 50_000_000, "float32")
    lines_run(planned)
    lines_run(refused)


@pytest.mark.parametrize("dim", [128 * MOST_COLUMN_BLOCKS, 50_000_000, 2**40])
def test_column_wise_stops_at_its_limit(dim):
    assert 0.99 * MOST_COLUMN_BLOCKS < dim / min(column_widths(dim)) <= MOST_COLUMN_BLOCKS


@pytest.mark.parametrize("count", [1e308, 10**400, 1.1e12, float("nan"), -1], ids=lambda count: str(count)[:8])
def test_traffic_beyond_the_limit_is_refused(count):
    with pytest.raises(ValueError, match=r"table 't': ids_per_sample must be from 0 to 1e\+12"):
        ek.TableSpec("t", 5, 4, "float32", count)


def test_the_most_traffic_gets_a_clear_refusal():
    with pytest.raises(ValueError, match="of buffers for each shard"):
        plan([ek.TableSpec("t", 2**62, 4, "float32", 1e12)], workers(2, "1GB", disk="1TB"), batch_size=2**62)

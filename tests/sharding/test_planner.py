import json
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import FORMATS, fit_width

from embedkit import TableSpec
from embedkit.sharding import Block, Plan, Worker, plan, sizes


def workers(count, memory, **options):
    return [Worker(f"w{i}", memory, **options) for i in range(count)]


def traffic(result):
    specs, loads = {spec.name: spec for spec in result.specs}, Counter()
    for shard in result.shards:
        spec = specs[shard.table]
        loads[shard.worker] += spec.ids_per_sample * sizes.shard_bytes(spec, shard.rows, shard.columns) / spec.rows
    return loads


def test_a_table_larger_than_any_worker_is_split_as_little_as_will_do():
    spec = TableSpec("big", 50_000_000, 64, "float32")
    for count in (2, 8):
        shards = plan([spec], workers(count, "10GiB")).shards
        assert [(len(shard.rows), shard.nbytes) for shard in shards] == [(25_000_000, 6_400_000_000)] * 2
    uneven = plan([spec], [Worker("a", "4GB"), Worker("b", "9GB")]).shards
    assert [shard.worker for shard in uneven] == ["b", "a"]


@pytest.mark.parametrize(("rows", "expected"), [(10, [3, 3, 3, 1]), (5, [2, 2, 1]), (2, [1, 1]), (0, [0])])
def test_row_wise_follows_torchrec(rows, expected):
    shards = plan([TableSpec("t", rows, 8, "int8")], workers(4, "1MB"), strategies=["row_wise"]).shards
    assert [len(shard.rows) for shard in shards] == expected


@pytest.mark.parametrize(("dim", "expected"), [(256, [128, 128]), (320, [160, 160]), (300, [300]), (64, [64])])
def test_column_wise_follows_torchrec(dim, expected):
    shards = plan([TableSpec("t", 10, dim, "int4")], workers(4, "9MB"), strategies=["column_wise"]).shards
    assert [(len(shard.columns), shard.nbytes) for shard in shards] == [(width, 5 * width + 40) for width in expected]
    assert len({shard.worker for shard in shards}) == len(shards)


def test_strategies_for_each_table():
    hosts = [Worker("a", "1MB", host="x"), Worker("b", "2MB", host="y"), Worker("c", "2MB", host="y")]
    specs = [TableSpec(name, 10, 8, "int8") for name in ("host", "everywhere", "free")]
    result = plan(specs, hosts, strategies={"host": ["table_row_wise"], "everywhere": ["replicated"]})
    assert ["".join(s.worker for s in result.shards if s.table == spec.name) for spec in specs] == ["bc", "abc", "a"]


def test_tight_memory_is_packed_before_anything_is_split():
    specs = [TableSpec(f"t{i}", n * 1000, 1, "float32", 1 + i % 2) for i, n in enumerate([3, 3, 2, 2, 2])]
    assert len(plan(specs, workers(2, 24_500), batch_size=1).shards) == 5


def test_a_thousand_tables_on_64_workers_are_balanced_whole_and_repeatable(rng):
    specs = [TableSpec(f"t{i}", int(10 ** rng.uniform(1, 7)), 64, "int8", rng.uniform(1, 20)) for i in range(1000)]
    result = plan(specs, workers(64, "2GiB"))
    loads = traffic(result).values()
    assert len(result.shards) == 1000 and max(loads) < 1.03 * np.mean(list(loads))
    assert set(plan(specs[::-1], workers(64, "2GiB")).shards) == set(result.shards)


@given(
    st.lists(
        st.tuples(st.integers(1, 3000), st.sampled_from([4, 16, 132]), st.sampled_from(FORMATS)), min_size=1, max_size=6
    ),
    st.lists(st.tuples(st.integers(1, 10), st.sampled_from([0, 0, 10**5, 10**8])), min_size=1, max_size=5),
    st.floats(0.05, 2),
)
def test_any_plan_fits_and_covers_and_ample_memory_gives_one(tables, machines, plenty):
    specs = [TableSpec(f"t{i}", rows, fit_width(dim, format), format) for i, (rows, dim, format) in enumerate(tables)]
    unit = sum(spec.nbytes for spec in specs) * plenty / sum(share for share, _ in machines)
    cluster = [Worker(f"w{i}", int(share * unit) + 30_000, disk=disk) for i, (share, disk) in enumerate(machines)]
    try:
        result = plan(specs, cluster, batch_size=2)
    except ValueError as error:
        assert plenty < 1 and all(disk < 10**8 for _, disk in machines) and "short" in str(error)
        return
    assert plenty < 1 or not any(shard.cached for shard in result.shards)
    for spec in specs:
        held = np.zeros((spec.rows, spec.dim), int)
        for s in result.shards:
            held[s.rows.start : s.rows.stop, s.columns.start : s.columns.stop] += s.table == spec.name
        assert (held == 1).all()
    for worker in cluster:
        own = [s for s in result.shards if s.worker == worker.name]
        assert sum(s.nbytes for s in own) <= result.memory_used[worker.name] <= worker.memory
        assert (
            sum(sizes.shard_bytes(specs[int(s.table[1:])], s.rows, s.columns) for s in own if s.cached) <= worker.disk
        )
    assert Plan.from_json(result.to_json()) == result


def test_the_coldest_table_is_cached_in_the_memory_that_is_left():
    specs = [
        TableSpec("hot", 10**6, 16, "float32", 50),
        TableSpec("cold", 10**6, 16, "float32"),
        TableSpec("tiny", 5, 4, "int8", 0),
    ]
    result = plan(specs, [Worker("w", "80MB", disk="1GB")])
    assert [shard.cached for shard in result.shards] == [False, True, False]
    assert 80_000_000 - 76 < result.memory_used["w"] <= 80_000_000
    assert ["cold", "0:1000000", "0:16", "w", "14.86", "MiB", "cached"] in [
        line.split() for line in str(result).splitlines()
    ]


@pytest.mark.parametrize(
    ("text", "expected"), [("10GiB", 10 * 2**30), (" 1.5 gb", 15 * 10**8), ("12", 12), (2e9, 2 * 10**9)]
)
def test_sizes_as_text(text, expected):
    assert Worker("w", text).memory == expected


SPEC = TableSpec("big", 2**20, 256, "float32")


def changed_plan(change):
    change(data := json.loads(plan([SPEC], workers(2, "600MiB")).to_json()))
    return Plan.from_json(json.dumps(data))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: plan([SPEC], workers(2, "256MiB")), r"table 'big' needs 1.00 GiB, and .* but all .* 513.02 MiB short"),
        (lambda: plan([SPEC], workers(2, "600MiB"), strategies=["table_wise"]), r"roomiest worker is 424.51 MiB short"),
        (lambda: plan([SPEC], workers(1, "256MiB", disk="512MiB")), "512.00 MiB short"),
        (lambda: plan([SPEC], workers(1, "9GB"), strategies=["rowwise"]), "unknown sharding strategy .* row_wise"),
        (
            lambda: plan([SPEC], workers(1, "9GB"), strategies=[lambda *_: [[Block(range(9), range(256))]]]),
            "<lambda>.*'big': row 9",
        ),
        (lambda: plan([TableSpec("t", 5, 4, "float32")], workers(1, 16_000)), "472 B short"),
        (lambda: plan([SPEC, SPEC], workers(1, "9GB")), "repeats the name 'big'"),
        (lambda: plan([SPEC], []), "at least one worker"),
        (lambda: Worker("w", "1,5 GB"), "worker 'w': memory must be"),
        (lambda: Plan.from_json("[]"), "not a valid plan"),
        (lambda: changed_plan(lambda p: p["shards"].pop()), "in no block"),
        (lambda: changed_plan(lambda p: p["shards"][0].update(nbytes=1)), "neither the size"),
        (lambda: changed_plan(lambda p: p["shards"][1].update(worker="w0")), "'w0' would need"),
        (lambda: changed_plan(lambda p: p.pop("specs")), "'specs' is missing"),
    ],
)
def test_what_cannot_be_planned(build, message):
    with pytest.raises(ValueError, match=message):
        build()

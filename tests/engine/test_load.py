"""Many threads, many processes, kills and very large arrays."""

import multiprocessing
import os
import resource
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import reference

import embedkit as ek

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")]


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def test_eight_threads_and_a_million_calls(rng):
    plain = reference.mixed_features(rng)[::4]
    chain = [ek.processors.Truncate(3), ek.processors.PositionWeighted([1, 2, 3])]
    engine = ek.Engine([*plain, ek.Feature("processed", plain[0].table, processors=chain)], bad_ids="skip")
    cases = []
    for turn in range(10):
        batch = reference.batch_for(rng, rng.permutation(engine.features), 1 + turn % 3, weighted=turn % 2)
        reference.assert_lookup(engine, batch, expected := engine.lookup(batch))
        cases.append(((batch.keys, batch.ids, batch.offsets, batch.weights), expected.tobytes()))

    def wrong_answers(rounds):
        return sum(
            engine.lookup(ek.Batch(*parts)).tobytes() != wanted for _ in range(rounds) for parts, wanted in cases
        )

    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(wrong_answers, [500] * 8)) == 0
        before = resident_bytes()
        assert sum(pool.map(wrong_answers, [12_500] * 8)) == 0
        assert resident_bytes() - before < 4_000_000


ENGINE = ek.Engine([ek.Feature("f", ek.Table("t", np.arange(6400.0).reshape(100, 64)))], threads=2)


def total(shift):
    return ENGINE.lookup(ek.Batch(["f"], (np.arange(200_000).reshape(-1, 10) + shift) % 97, None)).sum()


def test_forked_workers_after_the_parent_used_threads():
    expected = list(map(total, range(6)))
    with multiprocessing.get_context("fork").Pool(2) as pool:
        assert pool.map_async(total, range(6)).get(120) == expected


def test_killing_save_never_damages_the_file(rng, tmp_path):
    engines = [ek.Engine([ek.Feature("f", ek.Table("t", np.full((50_000, 64), n, np.float32)))]) for n in (1, 2)]
    ek.save(engines[0], tmp_path / "m")
    for delay in rng.uniform(0, 0.15, 40):
        if (child := os.fork()) == 0:
            try:
                for turn in range(1000):
                    ek.save(engines[turn % 2], tmp_path / "m")
            finally:
                os._exit(1)
        time.sleep(delay)
        os.kill(child, signal.SIGKILL)
        assert os.waitpid(child, 0)[1] == signal.SIGKILL
        data = ek.load(tmp_path / "m", verify=True).tables["t"].data
        assert data.shape == (50_000, 64) and data.min() == data.max()
    assert len(os.listdir(tmp_path)) > 1, "no kill came during a save"


def test_more_than_2_to_the_31_values():
    values = np.zeros(2**31 + 8, np.float32)  # untouched pages take no memory
    values[-1] = 3
    assert ek.to_bfloat16(values)[-2:].tolist() == [0, 3]
    table = values.reshape(-1, 1)
    assert ek.embedding_bag(table, [2**31 + 7], [0, 1]) == 3
    with pytest.raises(IndexError, match="id -2147483648"):
        ek.embedding(table, np.full(99, -(2**31), np.int32))

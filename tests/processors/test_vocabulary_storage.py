"""A Vocabulary's arrays: in files, mapped, damaged, and level in memory."""

import re
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from vocabularies import LINUX, arrays_of, batch_of, engine_of, free, holding, moved, put, reloaded, saved_bytes, see

import embedkit as ek
from embedkit._system.files import OpenFile, private_copy
from embedkit.plugins.registry import make_processor
from embedkit.processors import Vocabulary
from embedkit.processors.id_mapping import entries_of


def memory(field):
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) * 1024


def written_bytes_in_mappings_of(path):
    pattern = rf"{re.escape(str(path))}$.*?^Anonymous: +(\d+) kB"
    return 1024 * sum(map(int, re.findall(pattern, Path("/proc/self/smaps").read_text(), re.MULTILINE | re.DOTALL)))


@pytest.mark.parametrize("name", [int, str])
def test_files_depend_only_on_the_id_in_each_row(name, tmp_path):
    random, churned, direct = np.random.default_rng(1), Vocabulary(200), Vocabulary(200)
    for call in range(40):
        see(churned, [name(id) for id in random.integers(2000, size=50).tolist()], call)
    free(churned, [3, 50])
    put(direct, entries_of(churned).read(np.arange(200)[::-1]))
    first, _ = reloaded(churned, tmp_path / "churned"), reloaded(direct, tmp_path / "direct")
    assert (tmp_path / "churned").read_bytes() == (tmp_path / "direct").read_bytes()
    assert saved_bytes(first) == saved_bytes(churned)


@LINUX
def test_a_loaded_vocabulary_stays_mapped_and_never_writes_to_its_file(tmp_path):
    ids, path = [f"user number {id}" for id in range(150_000)], tmp_path / "model"
    original = holding(ids, 150_000)
    change = moved(entries_of(holding(["new", "newer"])).read([0, 1]), [7, 100_000])
    ek.save(engine_of(original), path)
    stored = path.read_bytes()
    tracemalloc.start()
    engine = ek.load(path, mmap=True)
    allocated = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert allocated < len(stored) / 8
    put(loaded := engine.features[0].processors[0], change)
    assert 0 < written_bytes_in_mappings_of(path) < 256 * 1024
    assert engine.lookup(ek.Batch.from_lists({"k": ["new", ids[7], ids[8]]})).tolist() == [[8], [0], [9]]
    assert loaded.ids_of([6, 7, 8]).tolist() == [ids[6], "new", ids[8]]
    put(original, change)
    assert saved_bytes(loaded) == saved_bytes(original)
    assert path.read_bytes() == stored


def test_private_copy_maps_a_view_of_a_file_and_copies_any_other_array(tmp_path):
    values = np.arange(5000, dtype=np.int64)
    values.tofile(tmp_path / "file")
    view = OpenFile(tmp_path / "file").map(0, values.nbytes)[8 * 1001 :].view(np.int64).reshape(-1, 3)
    (tmp_path / "file").unlink()
    for source in (view, view[::2], view[:0], private_copy(view), values):
        before, private = source.copy(), private_copy(source)
        assert np.array_equal(private, before)
        private += 1
        assert np.array_equal(source, before)
        assert np.array_equal(private_copy(private), before + 1)


@pytest.mark.parametrize("seed", range(4))
def test_damaged_arrays_give_errors_or_rows_but_never_stray_or_spin(seed):
    random, ids = np.random.default_rng(seed), [str(id) for id in range(60)]
    sound = holding(ids[:30], 40)
    name, options, _ = sound.state()
    for damaged in [*arrays_of(sound), *entries_of(sound).arrays()]:
        arrays = {name: array.copy() for name, array in arrays_of(sound).items()}
        vocabulary = make_processor(name, **options | {"min_count": 1 + seed % 2}, **arrays)
        array = (arrays | entries_of(vocabulary).arrays())[damaged]
        array[...] = random.integers(*[(0, 40), (-5, 300), (-(2**63), 2**63 - 1), (0, 2)][seed], array.shape)
        uses = [
            lambda one: one(batch_of(ids)),
            lambda one: see(one, ids[25:] * 2),
            lambda one: see(one, ids[:15] * 2, 1),
            lambda one: one.ids_of([0, 1]),
            lambda one: free(one, np.arange(0, 40, 2)),
            saved_bytes,
        ]
        for use in uses:
            try:
                if damaged in arrays:
                    vocabulary = make_processor(name, **options, **arrays)
                use(vocabulary)
            except (ValueError, IndexError, TypeError) as error:
                assert len(str(error)) < 200
            assert len(vocabulary.row_mask()) == 40


def test_a_damaged_hash_table_is_built_again_or_reported():
    sound = holding([1], 1000)
    name, options, _ = sound.state()
    full = make_processor(name, **options, **arrays_of(sound) | {"slots": np.ones((2001, 2), np.int64)})
    assert see(full, [2]) == [1] and full(batch_of([1, 2, 3])).ids.tolist() == [0, 1]
    astray = make_processor(name, **options, **arrays_of(sound) | {"slots": np.full((2001, 2), 5000)})
    with pytest.raises(ValueError, match="damaged: its last row is 999, but it gives 5000"):
        see(astray, [5000])


def test_the_space_of_freed_text_is_reused():
    vocabulary, sizes = Vocabulary(200), []
    tracemalloc.start()
    for call in range(60):
        see(vocabulary, [f"{call} {i} " * (1 + i % 9) for i in range(100)], call)
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[-1] - sizes[20] < 40_000  # the text of the calls in between takes 150,000 bytes


@LINUX
@pytest.mark.slow
def test_memory_is_level_over_25_million_ids_that_never_repeat():
    vocabulary, size, total, levels = Vocabulary(40_000), 8000, 25_000_000, []
    for call in range(total // size):
        see(vocabulary, np.arange(call * size, (call + 1) * size), call)
        if call % 500 == 499:
            levels.append(memory("RssAnon"))
    assert max(levels) - levels[0] < 4 << 20
    assert (vocabulary.count, entries_of(vocabulary).history.admitted) == (40_000, total)
    assert vocabulary.known_mask(batch_of(np.arange(total - 40_000, total))).sum() >= 30_000
    assert np.array_equal(entries_of(vocabulary).rows_of(vocabulary.ids_of(np.arange(40_000))), np.arange(40_000))

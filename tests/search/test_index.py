"""`Index` as an object, and the choice between the paths. tests/native/kernels/test_screening.py attacks the bounds."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import reference
from search_interrupts import work_after_ctrl_c

import embedkit as ek
from embedkit.search.probe import probing


def assert_same(found, expected):
    assert [array.tobytes() for array in found] == [array.tobytes() for array in expected]


def test_it_answers_for_the_rows_as_they_were(rng):
    values, queries = rng.standard_normal((2000, 16), np.float32), rng.standard_normal((3, 16))
    index, expected = ek.Index(ek.Table("t", values)), ek.top_k(values, queries, 5)
    values[:] = rng.standard_normal(values.shape)
    assert_same(index.top_k(queries, 5), expected)
    assert_same(index.top_k(queries[0], 5), [array[0] for array in expected])


def test_arrays_that_kernels_cannot_read_in_place(rng):
    values, queries = rng.standard_normal((20_000, 64), np.float32), rng.standard_normal((2, 64))
    for odd in (values.astype(np.float64), np.asfortranarray(values), np.hstack([values, values])[:, 64:]):
        assert_same(ek.Index(odd).top_k(queries, 5), ek.top_k(values, queries, 5))


@pytest.mark.parametrize("format", reference.FORMATS)
def test_its_size_and_its_pickle(rng, format):
    table, queries = reference.table(rng, 1000, 64, format), rng.standard_normal((2, 64))
    index = ek.Index(table)
    assert 40 <= (index.nbytes - table.nbytes) / table.rows <= 42
    assert repr(index) == f"Index(rows=1000, dim=64, format={format!r}, nbytes={index.nbytes})"
    assert_same(pickle.loads(pickle.dumps(index)).top_k(queries, 5), ek.top_k(table, queries, 5))


@pytest.mark.parametrize("shape", [(0, 4), (2, 40_000)])
def test_a_table_that_is_empty_or_too_wide_to_code(rng, shape):
    values, queries = rng.standard_normal(shape), rng.standard_normal((2, shape[1]))
    assert_same(pickle.loads(pickle.dumps(ek.Index(values))).top_k(queries, 3), ek.top_k(values, queries, 3))


def test_threads_may_share_it(rng):
    values, queries = rng.standard_normal((5000, 32), np.float32), rng.standard_normal((200, 32))
    index = ek.Index(values)
    with ThreadPoolExecutor(4) as pool:
        rows, scores = zip(*pool.map(lambda query: index.top_k(query, 5), queries), strict=True)
    assert_same([np.array(rows), np.array(scores)], ek.top_k(values, queries, 5))


def test_bad_input_names_the_table():
    index = ek.Index(ek.Table("films", np.ones((3, 2))))
    with pytest.raises(ValueError, match="the width of table 'films'"):
        index.top_k([1, 2, 3], 1)
    with pytest.raises(ValueError, match="queries must be finite"):
        index.top_k([1, np.nan], 1)
    with pytest.raises(IndexError, match="id 3 is outside table 'films'"):
        index.top_k([1, 2], 1, exclude=[3])
    with pytest.raises(ValueError, match="threads must be"):
        ek.Index(np.ones((3, 2)), threads=0)
    with pytest.raises(ValueError, match="must be 2-D"):
        ek.Index(np.ones(3))


@pytest.mark.parametrize(("indexed", "count", "screens"), [(0, 1, False), (0, 100, True), (1, 1, True), (1, 100, True)])
def test_the_path_that_is_chosen(rng, indexed, count, screens):
    values, queries = rng.standard_normal((10_000, 32), np.float32), rng.standard_normal((count, 32))
    with probing() as probe:
        found = ek.Index(values).top_k(queries, 5) if indexed else ek.top_k(values, queries, 5)
    assert (probe.scored < 0.1 * count * len(values)) == screens
    with probing("scan") as probe:
        assert_same(found, ek.top_k(values, queries, 5))
    assert probe.scored == count * len(values)


@pytest.mark.slow
@pytest.mark.parametrize("delay", [0.05, 0.4])
@pytest.mark.parametrize("work", ["build", "search"])
def test_ctrl_c(rng, work, delay):
    values = np.broadcast_to(rng.standard_normal(32, np.float32), (8_000_000, 32))
    index = ek.Index(values[:200_000])
    calls = {"build": lambda: ek.Index(values, threads=1), "search": lambda: index.top_k(values[:20_000], 5, threads=1)}
    assert work_after_ctrl_c(calls[work], delay) < 0.5


@pytest.mark.parametrize("how", ["evict", "forget", "delta"])
def test_it_refuses_once_a_row_has_changed_hands(tmp_path, how):
    vocabulary = ek.processors.Vocabulary(1 if how == "evict" else None)
    engine = ek.Engine([ek.Feature("song", ek.Table("songs", np.zeros((1, 2), np.float32)), processors=[vocabulary])])
    trainer = ek.training.Trainer(engine, None, track_changes=True)
    trainer.assign("song", ["metal"], [[1.0, 0.0]])
    ek.save(engine, tmp_path / "base")
    since, served = engine.version, ek.load(tmp_path / "base") if how == "delta" else engine
    index = ek.Index(served.tables["songs"])
    if how != "evict":  # growth gives no row to another id
        trainer.assign("song", ["jazz"], [[0.0, 1.0]])
        assert index.top_k([1.0, 0.0], 1)[0].tolist() == [0]
        trainer.forget("song", ["metal"])
    trainer.assign("song", ["lullaby"], [[-1.0, 0.0]])
    if how == "delta":
        trainer.save_delta(tmp_path / "delta", since)
        served.apply(tmp_path / "delta")
    for use in (lambda: index.top_k([1.0, 0.0], 1), lambda: pickle.dumps(index)):
        with pytest.raises(ValueError, match=r"lost its row of table 'songs'.*build the index again"):
            use()

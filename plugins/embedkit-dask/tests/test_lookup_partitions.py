"""`lookup_partitions`: each worker maps a whole model, and looks up its part of a Dask frame."""

import importlib
import os
import shutil

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from clusters import LIMIT, TABLE, pids, table_of
from embedkit_dask import lookup_partitions, memory, models

import embedkit as ek


def frame_of(ids):
    return dd.from_dict({"f": ids}, npartitions=2)


def test_a_data_frame_is_looked_up_by_partition(client, path):
    bags = pd.arrays.ArrowExtensionArray(pa.array([[0, 2], None, [4], [9]]))
    frame = dd.from_pandas(pd.DataFrame({"f": bags, "y": [1, 0, 1, 0]}, index=[3, 5, 7, 9]), npartitions=2)
    result = lookup_partitions(frame, path, keep=["y"]).compute(scheduler=client)
    assert list(result) == ["y", "f_embedding"] and result["y"].tolist() == [1, 0, 1, 0]
    assert np.stack(result["f_embedding"]).tolist() == [[value] * 4 for value in (2, 0, 5, 10)]
    assert result.index.tolist() == [3, 5, 7, 9]
    with pytest.raises(ValueError, match="reads key 'f', which the batch lacks"):
        lookup_partitions(frame[["y"]], path)


def test_raw_text_and_numbers_are_looked_up_by_partition(client, tmp_path):
    features = [
        ek.Feature("title", TABLE, processors=[ek.processors.Remap(["Heat", "Alien"])]),
        ek.Feature("price", TABLE, processors=[ek.processors.Bucketize([1, 10])]),
    ]
    ek.save(ek.Engine(features), tmp_path / "raw")
    columns = {"title": ["Alien", None, "Up", "Heat"], "price": [0.5, 10, np.nan, 2]}
    result = lookup_partitions(dd.from_pandas(pd.DataFrame(columns), npartitions=2), tmp_path / "raw")
    result = result.compute(scheduler=client)
    assert np.stack(result["title_embedding"])[:, 0].tolist() == [2, 0, 0, 1]
    assert np.stack(result["price_embedding"])[:, 0].tolist() == [1, 3, 0, 2]


def test_a_model_that_a_worker_cannot_map_whole_is_refused(client, path, tmp_path):
    large, before = tmp_path / "large", pids(client)
    ek.save(ek.Engine([ek.Feature("f", ek.Table("t", np.zeros((int(0.75 * LIMIT) // 1024, 256), np.float32)))]), large)
    message = "large is too large for each worker to map whole.*has room for"
    with client.as_current(), pytest.raises(MemoryError, match=message):
        lookup_partitions(frame_of([1, 2]), large)
    made_without_a_client = lookup_partitions(frame_of([1, 2]), large)
    with pytest.raises(MemoryError, match=message):
        made_without_a_client.compute(scheduler=client)
    assert pids(client) == before
    large.unlink()


def test_a_mapped_model_is_counted_once_and_makes_way_for_the_next(idle, tmp_path):
    idle.run(lambda: importlib.import_module("embedkit_dask.columns").__name__)  # pandas takes some of the room
    table = table_of(int(0.8 * min(idle.run(memory.plannable_bytes).values())))
    ids = np.arange(0, table.rows, 16)  # the system maps the pages around each one that is read
    for pooling in ("sum", "mean"):
        ek.save(ek.Engine([ek.Feature("f", table, pooling=pooling)]), tmp_path / "model")
        for _ in range(2):
            with idle.as_current():
                lazy = lookup_partitions(frame_of(np.tile(ids, 2)), tmp_path / "model")
            assert (np.stack(lazy.compute(scheduler=idle)["f_embedding"])[:, 0] == np.tile(ids, 2)).all()
    idle.run(lambda: models._engines.clear())
    (tmp_path / "model").unlink()


def test_a_model_is_known_by_its_contents(client, path, tmp_path):
    lazy = lookup_partitions(frame_of([1, 2]), path)
    os.replace(shutil.copyfile(path, tmp_path / "copy"), path)
    os.utime(path, (1, 1))
    client.run(lambda: models._engines.clear())
    assert np.stack(lazy.compute(scheduler=client)["f_embedding"])[:, 0].tolist() == [2, 3]

    lazy = lookup_partitions(frame_of([3, 4]), path)
    ek.save(ek.Engine([ek.Feature("f", ek.Table("t", -TABLE.data), pooling="mean")]), path)
    os.utime(path, (1, 1))
    client.run(lambda: models._engines.clear())
    with pytest.raises(ValueError, match="not the model that was there when the frame was made"):
        lazy.compute(scheduler=client)


@pytest.mark.parametrize(
    "then",
    [lambda f: f, lambda f: f[f.y > 0], lambda f: f.repartition(npartitions=1), lambda f: f.shuffle("y")],
    ids=["at once", "filtered", "joined", "shuffled"],
)
def test_the_result_reads_back_from_parquet(client, path, tmp_path, then):
    columns = {"f": pa.array([[0, 2], [], [4], [9]]), "y": pa.array([1, 2, 3, 4])}
    frame = dd.from_pandas(pa.table(columns).to_pandas(types_mapper=pd.ArrowDtype), npartitions=2)
    result = lookup_partitions(frame, path, keep=["y", "f"])
    assert result.dtypes.tolist() == [
        pd.ArrowDtype(t) for t in (pa.int64(), columns["f"].type, pa.list_(pa.float32(), 4))
    ]
    with dask.config.set(scheduler=client):
        then(result).to_parquet(tmp_path / "out")
        by_dask = dd.read_parquet(tmp_path / "out").compute()
    for read in (pd.read_parquet(tmp_path / "out"), by_dask):
        read = read.sort_values("y")
        assert np.stack(read["f_embedding"]).tolist() == [[value] * 4 for value in (2, 0, 5, 10)]
        assert [list(bag) for bag in read["f"]] == columns["f"].to_pylist()

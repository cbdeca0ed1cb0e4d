"""Parquet files and folders as warehouses write them, and the files that an output may replace."""

import gzip
from datetime import datetime
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import embedkit as ek
from embedkit.interop.value_files import read_values
from embedkit.processors import Bucketize, Hash, Remap

ROWS = ek.Table("t", np.arange(1, 41, dtype=np.float32)[:, None])  # row i holds i + 1, so 0 means no id


@pytest.fixture(autouse=True)
def model(command):
    ek.save(ek.Engine([ek.Feature("a", ROWS)]), "m")


def write(path, options=None, **columns):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, **options or {})


def patch(path, old, new):
    before, found, after = Path(path).read_bytes().rpartition(old)
    assert found
    Path(path).write_bytes(before + new + after)


def count(rows):
    """An integer field of the footer, in Thrift's compact encoding."""
    return bytes([0x16, 2 * rows])


def test_raw_text_numbers_and_sequences(command):
    features = [
        ek.Feature("title", ROWS, processors=[Remap(["Heat", "007"])]),
        ek.Feature("hashed", ROWS, key="title", processors=[Hash(40)]),
        ek.Feature("price", ROWS, processors=[Bucketize([1, 10])]),
        ek.Feature("seen", ROWS, pooling=None, length=2, processors=[Remap([50, 60], unknown=9)]),
    ]
    ek.save(engine := ek.Engine(features), "m")
    titles = [["007", "Up"], ["Heat"], ["7"]]
    write("in.parquet", title=titles, price=[0.5, None, 10.0], seen=[[60, 50], [70], []])
    report = command("lookup m in.parquet o.npy --batch-size 2 --json")["features"]
    assert np.load("o.npy")[:, [0, 2, 3, 4]].tolist() == [[2, 1, 2, 1], [1, 0, 10, 0], [0, 3, 0, 0]]
    assert np.load("o.npy")[:, 1].tolist() == ek.Engine(engine.features[1:2]).lookup({"title": titles})[:, 0].tolist()
    assert report["title"] == {"ids": 4, "unknown": 2, "unknown_share": 0.5}
    assert [report[name]["unknown_share"] for name in ("hashed", "price", "seen")] == [0, 0, 1 / 3]
    lines = [line.split() for line in command("lookup m in.parquet o.parquet").splitlines()]
    assert lines[-2:] == [["title", "4", "2", "50.00%"], ["seen", "3", "1", "33.33%"]]
    assert pq.read_table("o.parquet")["seen_embedding"].to_pylist() == [[2, 1], [10, 0], [0, 0]]


@pytest.mark.parametrize("claimed", [0, 30, 60])
def test_rows_are_counted_in_the_row_groups(command, claimed):
    write("in.parquet", {"row_group_size": 20}, a=range(37))
    patch("in.parquet", count(37) + b"\x19", count(claimed) + b"\x19")
    assert pq.read_metadata("in.parquet").num_rows == claimed
    command("lookup m in.parquet o.npy")
    command("lookup m in.parquet o.parquet")
    assert np.load("o.npy").tolist() == pq.read_table("o.parquet")[0].to_pylist() == ROWS.data[:37].tolist()


@pytest.mark.parametrize("claimed", [0, 5, 30])
def test_a_row_group_that_miscounts_is_refused(refused, claimed):
    write("in.parquet", {"row_group_size": 20}, a=range(37))
    patch("in.parquet", count(17) + b"\x26", count(claimed) + b"\x26")
    assert pq.read_metadata("in.parquet").row_group(1).num_rows == claimed
    assert "in.parquet: it is damaged" in refused("lookup m in.parquet o.npy")


def test_a_flipped_bit_is_caught_by_the_checksum(refused):
    options = {"write_page_checksum": True, "compression": "none", "use_dictionary": False}
    write("in.parquet", options, a=[1, 2, 3])
    patch("in.parquet", np.int64([1, 2, 3]).tobytes(), np.int64([1, 6, 3]).tobytes())
    error = refused("lookup m in.parquet o.npy")
    assert "in.parquet" in error and "checksum" in error


INT96 = {"use_deprecated_int96_timestamps": True, "store_schema": False}
FAR = pa.array([datetime(9999, 12, 31, 1, 2, 3, 4), datetime(1, 1, 1), None])
FINE = pa.array([1, 10**18 + 1001, None], pa.timestamp("ns"))


@pytest.mark.parametrize("times", [FAR, FINE], ids=["far years", "nanoseconds"])
@pytest.mark.parametrize("nested", [False, True])
def test_int96_times_are_kept_unchanged(command, times, nested):
    times = pa.ListArray.from_arrays([0, 2, 2, 3], times) if nested else times
    write("in.parquet", INT96, a=[0, 1, 2], time=times)
    command("lookup m in.parquet o.parquet --keep time")
    assert pq.read_table("o.parquet")["time"].combine_chunks().equals(times)


def test_int96_times_that_no_unit_holds_are_refused_only_if_read(command, refused):
    write("in.parquet", INT96, a=[0, 1, 2], far=FAR, fine=FINE)
    assert "both nanoseconds and years" in refused("lookup m in.parquet o.parquet --keep far --keep fine")
    assert "Wrote 3 rows" in command("lookup m in.parquet o.parquet")


def test_a_spark_folder_is_read_in_name_order(command):
    write("parts/part-00002.snappy.parquet", a=pa.array([[4, 5]]), n=[300], s=["x"])
    write("parts/part-00000", a=pa.array([1, 2], pa.int8()), n=pa.array([1, 2], pa.int8()), s=[None, None])
    write("parts/part-00001.parquet", a=pa.array([], pa.int64()), n=pa.array([], pa.int8()), s=[])
    write("parts/_temporary/0/part-00003.parquet", a=[9])
    for name in ("_SUCCESS", "._SUCCESS.crc", ".part-00000.crc", "_committed_1", "x_$folder$"):
        Path("parts", name).write_text("")
    command("lookup m parts o.npy")
    command("lookup m parts/ o.parquet --keep n --keep s")
    assert np.load("o.npy").tolist() == [[2], [3], [11]]
    expected = {"n": [1, 2, 300], "s": [None, None, "x"], "a_embedding": [[2], [3], [11]]}
    assert pq.read_table("o.parquet").to_pydict() == expected


@pytest.mark.parametrize("kind", ["parquet", "csv"])
def test_partitions_take_their_types_from_the_model(command, kind):
    shop = ek.Feature("_shop", ROWS, processors=[Remap(["7", "007", "a/b c"])])
    ek.save(ek.Engine([shop, ek.Feature("day", ROWS)]), "m")
    for folder in ("_shop=007/day=01", "_shop=7/day=__HIVE_DEFAULT_PARTITION__", "_shop=a%2Fb%20c/day=30"):
        Path("p", folder).mkdir(parents=True)
        if kind == "csv":
            Path("p", folder, "k=0.csv").write_text("user,n\nx,1\ny,2\n")
        else:
            write(f"p/{folder}/k=0.parquet", user=["x", "y"])
    command("lookup m p o.npy")
    assert np.load("o.npy").tolist() == [[2, 2]] * 2 + [[1, 0]] * 2 + [[3, 31]] * 2
    command("lookup m p o.parquet --keep day --keep user")
    result = pq.read_table("o.parquet").to_pydict()
    assert (result["day"], result["user"]) == (["01", "01", None, None, "30", "30"], ["x", "y"] * 3)


def test_a_folder_that_cannot_be_read_whole_is_refused(refused):
    Path("p").mkdir()
    assert "p has no Parquet or CSV files" in refused("lookup m p o.npy")
    write("p/0.parquet", a=[1], n=[1])
    assert "inside the input folder" in refused("lookup m p p/o.parquet")
    write("p/1.parquet", b=[1])
    assert "p/1.parquet: there is no column 'a'" in refused("lookup m p o.npy")
    write("p/1.parquet", a=[0, 40], n=["x", "y"])
    assert "p/1.parquet: --keep n differs" in refused("lookup m p o.parquet --keep n")
    assert "p/1.parquet, where sample 0 is row 0: feature 'a', sample 1" in refused("lookup m p o.npy")
    Path("p/1.parquet").write_bytes(Path("p/0.parquet").read_bytes()[:-9])
    assert "p/1.parquet: " in refused("lookup m p o.npy")
    Path("p/1.parquet").write_bytes(b"\0" * 100)
    assert "p/1.parquet: it is not a Parquet file" in refused("lookup m p o.npy")
    Path("p/_delta_log").mkdir()
    assert "Delta Lake" in refused("lookup m p o.npy")
    write("q/a=x/0.parquet", n=[1])
    assert "q/a=x/0.parquet: its folder's name, column 'a': 'x' is not" in refused("lookup m q o.npy")


VECTORS = pa.array([[1.0]], pa.list_(pa.float32(), 1))


@pytest.mark.parametrize("extra", [{}, {"a_embedding": VECTORS}, {"text_embedding": VECTORS}])
def test_a_part_is_not_taken_for_the_output(command, refused, extra):
    write("0.parquet", a=[1], **extra)
    for more in {}, {"added_later": [1]}:
        write("1.parquet", a=[2], **more, **extra)
        assert "pass --force" in refused("lookup m 0.parquet 1.parquet")
        assert "pass --force" in refused("lookup m 0.parquet 1.parquet --keep a")
    assert "also an input" in refused("lookup m 0.parquet 0.parquet --force")
    command("lookup m 0.parquet 1.parquet --force")
    assert pq.read_table("1.parquet").to_pydict() == {"a_embedding": [[2]]}


def test_a_link_to_a_part_is_an_input_too(refused):
    write("elsewhere.parquet", a=[1])
    Path("p").mkdir()
    Path("p/0.parquet").symlink_to("../elsewhere.parquet")
    assert "also an input" in refused("lookup m p elsewhere.parquet --force")


def test_an_earlier_output_is_replaced(command):
    write("in.parquet", a=[1], user=["x"])
    write("o.parquet", a=[5], other_embedding=VECTORS)  # as every release writes them: with no mark of its own
    Path("empty.parquet").touch()
    for output in ("o.parquet --keep a --keep user", "o.parquet", "o.parquet", "empty.parquet", "o.npy", "o.npy"):
        assert "Wrote 1 rows" in command(f"lookup m in.parquet {output}")


def categories(prefix):
    """100 of them, which just fit codes of 8 bits."""
    return pa.array([f"{prefix}{n}" for n in range(100)]).dictionary_encode().cast(pa.dictionary(pa.int8(), "string"))


NESTINGS = {
    "plain": lambda values: values,
    "list": lambda values: pa.ListArray.from_arrays(range(101), values),
    "large list": lambda values: pa.LargeListArray.from_arrays(range(101), values),
    "array": lambda values: pa.FixedSizeListArray.from_arrays(values, 1),
    "struct": lambda values: pa.StructArray.from_arrays([values], ["c"]),
    "map": lambda values: pa.MapArray.from_arrays(range(101), pa.array(range(100)), values),
}


@pytest.mark.parametrize("nesting", NESTINGS)
@pytest.mark.parametrize("path", ["p", "groups.parquet"])
def test_kept_categories_of_several_parts_can_be_read_back(command, nesting, path):
    parts = [pa.table({"a": [1] * 100, "c": NESTINGS[nesting](categories(prefix))}) for prefix in "xy"]
    with pq.ParquetWriter("groups.parquet", parts[0].schema) as writer:
        for number, part in enumerate(parts):
            write(f"p/{number}.parquet", a=part["a"], c=part["c"])
            writer.write_table(part)
    assert "Wrote 200 rows" in command(f"lookup m {path} o.parquet --keep c")
    kept = pq.read_table("o.parquet")["c"]
    assert kept.to_pylist() == pa.concat_tables(parts)["c"].to_pylist()
    assert pa.types.is_dictionary(kept.type) == (nesting == "plain")


def test_a_key_whose_row_groups_have_other_categories(command):
    ek.save(ek.Engine([ek.Feature("a", ROWS, processors=[Remap(["x0", "y99"])])]), "m")
    with pq.ParquetWriter("in.parquet", pa.schema({"a": categories("x").type})) as writer:
        for prefix in "xy":
            writer.write_table(pa.table({"a": categories(prefix)}))
    assert "Wrote 200 rows" in command("lookup m in.parquet o.npy")
    assert np.load("o.npy")[:, 0].tolist() == [1, *[0] * 198, 2]


def test_polars_lists_of_categories_over_several_row_groups(command):
    ek.save(ek.Engine([ek.Feature("a", ROWS, processors=[Remap(["x", "y", "z"])])]), "m")
    bags = [["x", "z"], ["y"], None, [], ["z"]] * 10
    pl.DataFrame({"a": pl.Series(bags, dtype=pl.List(pl.Categorical))}).write_parquet("in.parquet", row_group_size=7)
    assert "Wrote 50 rows" in command("lookup m in.parquet o.parquet --keep a --batch-size 20")
    assert pq.read_table("o.parquet").to_pydict() == {"a": bags, "a_embedding": [[4], [2], [0], [0], [3]] * 10}


def test_empty_parts_are_passed_over(command):
    write("p/1.parquet", a=[1], n=["x"])
    write("p/2.parquet", a=pa.array([], "double"), n=pa.array([], "double"))
    pd.DataFrame().to_parquet("p/0.parquet")
    for name, contents in {"3.parquet": b"", "000004_0": b"", "5.csv": b"\n", "6.csv.gz": gzip.compress(b"")}.items():
        Path("p", name).write_bytes(contents)
    assert "Wrote 1 rows" in command("lookup m p o.parquet --keep n")
    assert pq.read_table("o.parquet").to_pydict() == {"n": ["x"], "a_embedding": [[2]]}
    assert read_values({"file": Path("p"), "column": "n"}).items == ["x"]


@pytest.mark.parametrize("flags", ["", "--keep n"])
def test_an_id_in_a_pandas_range_index(command, refused, flags):
    ids = range(39, 0, -2)
    pd.DataFrame({"n": range(20)}, pd.RangeIndex(ids, name="A")).to_parquet("in.parquet", row_group_size=7)
    assert "Wrote 20 rows" in command(f"lookup m in.parquet o.parquet --keep a --batch-size 9 {flags}")
    result = pq.read_table("o.parquet").to_pydict()
    assert (result["a"], result["a_embedding"]) == (list(ids), [[id + 1] for id in ids])
    assert read_values({"file": Path("in.parquet"), "column": "a"}).items == list(ids)
    pq.write_table(pq.read_table("in.parquet")[5:], "sliced.parquet")
    assert "no column 'a'" in refused("lookup m sliced.parquet o.npy")

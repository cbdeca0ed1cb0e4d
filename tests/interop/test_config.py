import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from reference import T

import embedkit as ek
from embedkit.cli.main import main
from embedkit.processors import Bucketize, Cross, Hash, Modulo, PositionWeighted, Truncate

IDS = ["007", "7", "NA", "Amélie, 2001", "a\u2028b"]
STATE = {"t.weight": T, "edges": np.float32([0, 10]), "p": np.float32([1, 0.5, 0.25])}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def imported(*processors, **entries):
    feature = {"table": "t", "pooling": "sum", "processors": processors} | entries
    return ek.interop.from_checkpoint(STATE, {"features": {"f": feature}})


def rows_of(ids, **source):
    return (imported({"name": "remap", "ids": source}).lookup({"f": ids})[:, 0] - 1).tolist()


def test_stated_processors_equal_those_built_in_python():
    table, cut = ek.Table("t", T), {"name": "truncate", "length": 2, "keep": "last"}
    positions = {"name": "position_weighted", "weights": {"tensor": "p"}}
    features = {
        "ids": {"pooling": "sum", "weighted": False, "processors": [{"name": "modulo", "buckets": 5}, positions]},
        "text": {"length": 2, "pad": "start", "processors": [cut, {"name": "hash", "buckets": 5}, "unweighted"]},
        "price": {"pooling": "max", "processors": [{"name": "bucketize", "edges": {"tensor": "edges"}}]},
        "both": {"pooling": "sum", "key": ["ids", "text"], "weighted": False,
                 "processors": [{"name": "cross", "options": {"buckets": 5}}]},
    }  # fmt: skip
    engine = ek.interop.from_checkpoint(STATE, {"features": {n: f | {"table": "t"} for n, f in features.items()}})
    expected = ek.Engine([
        ek.Feature("ids", table, processors=[Modulo(5), PositionWeighted(STATE["p"])]),
        ek.Feature("text", table, pooling=None, length=2, pad="start", processors=[Truncate(2, keep="last"), Hash(5)]),
        ek.Feature("price", table, pooling="max", processors=[Bucketize([0, 10])]),
        ek.Feature("both", table, key=("ids", "text"), processors=[Cross(5)]),
    ])  # fmt: skip
    data = {"ids": [[6, 12], [3]], "text": [["a", "b", "c"], ["d"]], "price": [-0.5, 10.0]}
    weighted = engine.read(data | {"w": [[9, 9], [9]]}, {"ids": "w"})
    np.testing.assert_array_equal(engine.lookup(weighted), expected.lookup(data))


def test_a_plugins_processor_can_be_stated(python, install):
    install(
        "shifting",
        """
        import embedkit

        @embedkit.hookimpl
        def embedkit_processors():
            return {"shift": lambda by: lambda batch: batch.replace(ids=batch.ids + by)}
        """,
    )
    code = """
        import numpy as np, embedkit as ek
        feature = {"table": "t", "pooling": "sum", "processors": [{"name": "shift", "by": 2}]}
        print(ek.interop.from_checkpoint({"t.weight": np.eye(3)}, {"features": {"f": feature}}).lookup({"f": [0]}))
    """
    assert python(code) == "[[0. 0. 1.]]"


def test_a_plugins_vocabulary_is_checked_against_its_table(python, install):
    install(
        "listing",
        """
        import embedkit

        class Listed:
            def __init__(self, codes):
                self.inner = embedkit.processors.Remap(codes)
                self.table_rows, self.known_mask = len(codes), self.inner.known_mask

            def __call__(self, batch):
                return self.inner(batch)

        @embedkit.hookimpl
        def embedkit_processors():
            return {"listed": Listed}
        """,
    )
    Path("v.txt").write_text("a\nb\n")
    code = """
        import numpy as np, embedkit as ek
        for rows, more in (1, {}), (3, {}), (3, {"first_row": 0}):
            listed = {"name": "listed", "codes": {"file": "v.txt"} | more}
            config = {"features": {"f": {"table": "t", "pooling": "sum", "processors": [listed]}}}
            try:
                print(ek.interop.from_checkpoint({"t.weight": np.eye(rows)}, config).lookup({"f": ["b"]}))
            except ValueError as error:
                print(error)
    """
    too_small, too_large, stated = python(code).splitlines()
    assert "rows up to 1" in too_small and "set first_row" in too_large and stated == "[[0. 1. 0.]]"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("end", ["", "\n", "\n\n \n"])
def test_text_stays_text_however_it_was_saved(encoding, newline, end):
    Path("v.txt").write_text("\n".join(IDS) + end, encoding, newline=newline)
    assert rows_of(IDS, file="v.txt") == [0, 1, 2, 3, 4]


def test_other_kinds_of_vocabulary():
    Path("list.json").write_text(json.dumps(IDS))
    Path("rows.json").write_text(json.dumps({"007": 4, "8": 2}))
    Path("v.csv").write_text("n,id\n" + "".join(f'{4 - n},"{id}"\n' for n, id in enumerate(IDS)), "utf-8")
    Path("v.tsv").write_text("id\tn\n" + "".join(f"{id}\t0\n" for id in IDS), "utf-8")
    Path("numbers").write_text(f"007\n{2**64 - 1}\n")
    np.save("v.npy", IDS)
    pq.write_table(pa.table({"id": IDS, "n": [9, 8, 7, 6, 5]}), "v.parquet")
    for file in ["list.json", "v.npy"]:
        assert rows_of(IDS, file=file) == [0, 1, 2, 3, 4]
    for file in ["v.csv", "v.tsv", "v.parquet"]:
        assert rows_of(IDS, file=file, column="id") == [0, 1, 2, 3, 4]
    assert rows_of([5, 9], file="v.parquet", column="n") == [4, 0]
    assert rows_of(["8", "007"], file="rows.json") == rows_of([8, 7], file="rows.json", integers=True) == [2, 4]
    assert rows_of([2**64 - 1, 7], file="numbers", integers=True, first_row=1) == [2, 1]
    columns = {"ids": {"file": "v.csv", "column": "id"}, "rows": {"file": "v.csv", "column": "n", "integers": True}}
    assert imported({"name": "remap"} | columns).lookup({"f": ["007"]})[0, 0] == 5


@pytest.mark.parametrize(
    "text", ['"ID";"n"\na,b;1\n007;2\n;\n', "n\tid \n1\ta,b\n2\t007", 'id,ID\n"a,b",x\n007,y\n,\n']
)
def test_a_csv_as_spreadsheets_save_it(text):
    Path("V.CSV").write_text(text, "utf-8-sig", newline="\r\n")
    assert rows_of(["007", "a,b"], file="V.CSV", column="id", first_row=0) == [1, 0]


def test_a_vocabulary_is_found_from_the_config_shared_and_not_overwritten(capsys):
    Path("model").mkdir()
    Path("model/v.txt").write_text("a\nb\nc\nd\n")
    entry = '{{table = "t", key = "k", pooling = "sum", processors = [{{name = "remap", ids = {{file = "{}", first_row = 1}}, unknown = {}}}]}}'  # noqa: E501
    entries = {"x": entry.format("v.txt", 0), "y": entry.format("../model/v.txt", 0), "z": entry.format("v.txt", 4)}
    Path("model/c.toml").write_text("".join(f"features.{name} = {text}\n" for name, text in entries.items()))
    np.savez("c.npz", **STATE)
    assert main(["convert", "c.npz", "m", "--config", "model/c.toml"]) == 0
    engine = ek.load("m")
    x, y, z = (feature.processors[0] for feature in engine.features)
    assert x is y is not z and engine.lookup({"k": ["a", "?"]})[:, ::4].tolist() == [[2, 2, 2], [1, 1, 5]]
    assert main(["convert", "c.npz", "model/v.txt", "--config", "model/c.toml"]) == 1
    assert "is also an input" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("file", "contents", "options", "message"),
    [
        ("v", b"a\n\nb", {}, "line 2 has no id"),
        ("v", b"a\nb \n", {}, "line 2, 'b ', has"),
        ("v", b"a\t3\n", {}, "line 1.*a tab"),
        ("v", b"a\nb\na", {}, "repeats 'a'"),
        ("v", b"a\nAm\xe9lie", {}, "line 2 is not UTF-8"),
        ("v", b"\n", {}, "it is empty"),
        ("v", b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", {}, "git-lfs pointer"),
        ("v", b"1\n1_0", {"integers": True}, "line 2: '1_0' is not an integer"),
        ("v", b"id\na\nb\nc\nd\ne", {}, "rows up to 5, but table 't' has 5 rows; a header"),
        ("v", b"a\nb\nc\nd", {}, "set first_row"),
        ("v", b"a", {"column": "id"}, "only .csv"),
        ("v", b"a", {"integer": True}, "did you mean 'integers'"),
        ("v.csv", b"id\na", {}, r"which column to read, of \['id'\]"),
        ("v.csv", b"Films\na", {"column": "id"}, r"line 1 has \['Films'\]"),
        ("v.csv", b"id\na,b", {"column": "id"}, "line 2 has 2 cells"),
        ("v.csv", b"id\na\n\nb", {"column": "id"}, "line 3 has no id"),
        ("v.json", b'{"0": "Heat"}', {}, "the row of '0' must be of type int"),
        ("v.json", b'{"a": 0, "a": 1}', {}, "repeated"),
        ("v.json", b'{"a": 0}', {"first_row": 1}, "leave first_row out"),
        ("v.json", b'["a", 1]', {}, r"ids\[1\] is 1"),
        ("v.json", b'[1, "2"]', {}, "integers"),
        ("v.json", b"[]", {}, "no values"),
        ("v.npy", b"\x80\4N.", {}, "it is a pickle"),
        ("v.parquet", b"PAR1", {"column": "id"}, "Parquet"),
    ],
)
def test_a_doubtful_vocabulary_is_refused(file, contents, options, message):
    Path(file).write_bytes(contents)
    with pytest.raises(ValueError, match=rf"features\.f.*{message}"):
        rows_of(["a"], file=file, **options)


@pytest.mark.parametrize(
    ("processor", "entries", "message"),
    [
        ("truncat", {}, r"features\.f\.processors\[0\]: unknown processor 'truncat'"),
        ({"name": "truncate", "lenght": 2}, {}, "processor 'truncate'.*'lenght'"),
        ({"length": 2}, {}, "has no name"),
        ({"name": "remap", "ids": "v.txt"}, {}, "write ids = {file = 'v.txt'}"),
        ({"name": "hash", "buckets": 6}, {}, "rows up to 5"),
        ("unweighted", {"length": 3}, "a sequence, which has no pooling"),
        ("unweighted", {"key": ["a", "b"]}, "must combine them"),
    ],
)
def test_a_bad_statement_names_its_place(processor, entries, message):
    with pytest.raises(ValueError, match=message):
        imported(processor, **entries)

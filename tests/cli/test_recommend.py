"""`embedkit recommend`. The vectors are small whole numbers, so a float64 reference gives the very same scores."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import embedkit as ek
from embedkit.processors import Hash, Remap

USERS, ITEMS = np.random.default_rng(0).integers(-9, 10, (2, 5, 4)).astype(float)
LINE = "recommend m in.parquet out.parquet --query user --items item"
KINDS = [
    ([-5, 0, 7, 2**40, 3], pa.int64()),
    ([2**64 - 1, 2**63, 1, 2, 3], pa.uint64()),
    (["007", "é", "7", "d", "=1"], pa.string()),
    ([b"\xff", b"\0", b"c", b"d", b"e"], pa.binary()),
]


def save_model(names):
    table, remap = ek.Table("items", ITEMS), Remap(names)
    features = [
        ek.Feature("user", ek.Table("users", USERS), processors=[Remap(range(10, 15))]),
        *(ek.Feature(name, table, processors=[remap]) for name in ("seen", "item")),
        ek.Feature("row", table, padding_id=0),
        ek.Feature("hashed", table, processors=[Hash(5)]),
        ek.Feature("sequence", table, pooling=None, length=1),
        ek.Feature("narrow", ek.Table("narrow", [[1.0]])),
    ]
    ek.save(ek.Engine(features), "m")


def best(scores, names, k, without=()):
    rows = [row for row in np.argsort(-scores, kind="stable") if row not in without][:k]
    return {"items": [names[row] for row in rows], "scores": scores[rows].tolist()}


def written():
    return pq.read_table("out.parquet").to_pylist()


@pytest.mark.parametrize(("names", "kind"), KINDS)
@pytest.mark.parametrize("seen", [[[0, 1, 2, 3, 4], [1], [], [3, 0, 4]], []])
def test_summed_queries_with_exclusions(command, names, kind, seen):
    save_model(names)
    bags = pa.array([[names[row] for row in bag] or None for bag in seen], pa.list_(kind))
    pq.write_table(pa.table({"user": np.arange(len(seen)) + 10, "seen": bags}), "in.parquet")
    report = command(f"{LINE} --query seen --exclude seen -k 3 --keep user --batch-size 1 --json")
    assert (report["rows"], report["zero_queries"]) == (len(seen), 0)
    assert [field.type.value_type for field in list(pq.read_schema("out.parquet"))[1:]] == [kind, pa.float32()]
    assert written() == [
        {"user": user + 10} | best(ITEMS @ (USERS[user] + ITEMS[bag].sum(axis=0)), names, 3, bag)
        for user, bag in enumerate(seen)
    ]


@pytest.mark.parametrize("names", [names for names, _ in KINDS[:3]])
def test_a_csv_files_exclusions_are_read_as_the_items_kind(command, names):
    save_model(names)
    Path("in.csv").write_text(f"User,Bought\n10,{names[0]}|{names[1]}|99\n11,\n", "utf-8")
    command("recommend m in.csv out.parquet --query user --items item --exclude bought --list bought=| --metric l2")
    scores = -np.square(USERS[:, None] - ITEMS).sum(axis=2)
    assert written() == [best(scores[0], names, 5, [0, 1]), best(scores[1], names, 5)]


def test_weights_a_huge_k_and_a_feature_without_processors(command):
    save_model(range(5))
    pq.write_table(pa.table({"seen": [[1, 2]], "w": [[2.0, -1.0]]}), "in.parquet")
    command(f"recommend m in.parquet out.parquet --query seen --weights seen=w --items row -k {10**12}")
    assert written() == [best(ITEMS @ (2 * ITEMS[1] - ITEMS[2]), range(5), 5, without=[0])]


@pytest.mark.parametrize("metric", ["dot", "cosine", "l2"])
def test_an_unknown_user_gets_no_items(command, metric):
    save_model(range(5))
    pq.write_table(pa.table({"user": [10, 99, None, 11, 98]}), "in.parquet")
    assert "knows nothing of 3 of the rows" in command(f"{LINE} --batch-size 2")
    assert command(f"{LINE} --metric {metric} -k 2 --json")["zero_queries"] == 3
    assert [(len(row["items"]), len(row["scores"])) for row in written()] == [(n, n) for n in (2, 0, 0, 2, 0)]


@pytest.mark.parametrize("cell", ["a|b", "a|gone", "a;b", "a,gone", "a, gone", "gone a"])
def test_exclusions_that_are_not_split_are_refused(refused, cell):
    save_model(list("abcde"))
    Path("in.csv").write_text(f'user,bought\n10,c\n11,"{cell}"\n')
    pq.write_table(pa.table({"user": [10, 11], "bought": ["c", cell]}), "in.parquet")
    for name, place in {"in.csv": "line 3", "in.parquet": "row 1"}.items():
        error = refused(f"{LINE.replace('in.parquet', name)} --exclude bought")
        assert f"{name}: {place}, column 'bought'" in error and "pass --list" in error


def test_exclusions_of_which_none_is_known_are_refused(command, refused):
    save_model(list("abcde"))
    pq.write_table(pa.table({"user": [10], "bought": [["A"]]}), "in.parquet")
    assert "the input has 'A', and the model has 'a'" in refused(f"{LINE} --exclude bought")
    command(f"{LINE} --exclude bought --allow-unknown bought")
    assert written() == [best(ITEMS @ USERS[0], "abcde", 5)]


def test_bad_exclusions(command, refused):
    save_model(range(5))
    pq.write_table(pa.table({"user": [10], "gaps": [[1, None]], "titles": [["Heat"]]}), "in.parquet")
    assert "text" in refused(f"{LINE} --exclude titles")
    assert "null" in refused(f"{LINE} --exclude gaps")
    assert "bought" in refused(f"{LINE} --exclude bought")
    command(f"{LINE} --exclude gaps --bad-ids skip")
    assert written() == [best(ITEMS @ USERS[0], range(5), 5, [1])]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--query narrow", "query 'narrow' has width 1, but items 'item' has width 4"),
        ("--query sequence", "is a sequence"),
        ("--query usr", "--query: there is no feature 'usr'"),
        ("--query user", "twice"),
        ("--items itm", "--items: there is no feature 'itm'"),
        ("--items hashed", "cannot be recovered"),
        ("-k 0", "-k must be"),
        ("--metric l1", "cosine"),
        ("--keep items", "--column NEW_NAME=items"),
    ],
)
def test_bad_arguments_are_refused_before_the_input_is_opened(refused, flags, message):
    save_model(range(5))
    assert message in refused(f"{LINE} {flags}")


def test_other_data_is_not_replaced(command, refused):
    save_model(range(5))
    for name in ("in.parquet", "out.parquet"):
        pq.write_table(pa.table({"user": [10], "scores": [[1.0]]}), name)
    assert "--force" in refused(LINE)
    assert "must end in .parquet" in refused(LINE.replace("out.parquet", "out.npy"))
    assert "also an input" in refused(LINE.replace("out.parquet", "in.parquet"))
    command(f"{LINE} --force")
    command(f"{LINE} -k 1")
    assert written() == [best(ITEMS @ USERS[0], range(5), 1)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("ids.txt", "7\n\n-5\n99\n"),
        ("ids", "\ufeff7\r\n-5.0"),
        ("ids.csv", 'in stock\n"7"\n-5\n'),
        ("ids.csv", "price;Item\n1,5;7\n2;-5\n;\n"),
        ("ids.parquet", {"anything": [7, None, -5]}),
        ("ids.parquet", {"price": [1, 2], "item": [7, -5]}),
    ],
)
def test_allowed_items_from_a_file(command, name, content):
    save_model(names := KINDS[0][0])
    pq.write_table(pa.table({"user": [10]}), "in.parquet")
    Path(name).write_bytes(content.encode()) if isinstance(content, str) else pq.write_table(pa.table(content), name)
    command(f"{LINE} --allow {name}")
    assert written() == [best(ITEMS @ USERS[0], names, 5, [1, 3, 4])]


@pytest.mark.parametrize(
    ("kind", "content", "message"),
    [
        (0, "7\nseven\n", "line 2: 'seven' is not an integer id"),
        (2, "7.0\n", "knows none of its ids, such as '7.0'"),
        (2, "é \n", "space at an end"),
    ],
)
def test_a_bad_file_of_allowed_items(refused, kind, content, message):
    save_model(KINDS[kind][0])
    pq.write_table(pa.table({"user": [10]}), "in.parquet")
    Path("ids.txt").write_bytes(content.encode())
    assert message in refused(f"{LINE} --allow ids.txt")

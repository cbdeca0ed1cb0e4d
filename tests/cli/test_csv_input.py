import gzip
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

import embedkit as ek
from embedkit._checks.brevity import LONGEST_MESSAGE
from embedkit.processors import Bucketize, Cross, Hash, Modulo, Remap, Truncate
from embedkit.readers import text_file

ROWS = ek.Table("t", np.arange(1, 11, dtype=np.float32)[:, None])  # row i holds i + 1, so 0 means no id
CODES = ["7", "007", "NA", "é, x", "a|b"]
CLEAN = 'item,code,price\n3,007,0.5\n0,"é, x",12\n,NA,\n9,7,1e3\n'
EXPECTED = [[4, 2, 1], [1, 4, 2], [0, 3, 0], [10, 1, 3]]


def save(*features):
    ek.save(ek.Engine(features), "m")


@pytest.fixture(autouse=True)
def model(command):
    code, price = (
        ek.Feature("code", ROWS, processors=[Truncate(9), Remap(CODES)]),
        ek.Feature("price", ROWS, processors=[Bucketize([1, 100])]),
    )
    save(ek.Feature("item", ROWS), code, price)


@pytest.fixture
def vectors(command):
    def look_up(contents, flags="", *more, name="in.csv"):
        Path(name).write_bytes(contents if isinstance(contents, bytes) else contents.encode())
        assert "Wrote" in command(f"lookup m {name} o.npy {flags}", *more)
        return np.load("o.npy").tolist()

    return look_up


def separated(separator):
    return CLEAN.replace(",", separator).replace(f"é{separator}", "é,")


FORMS = {
    "clean": CLEAN,
    **{f"separated by {separator!r}": separated(separator) for separator in "\t;|"},
    "Excel's hint": "sep=;\n" + separated(";"),
    **{encoding: CLEAN.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-32")},
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.rstrip(),
    "blank lines": "\n" + CLEAN.replace("\n", "\n\n"),
    "empty rows at the end": CLEAN + ",,\r\n\r\n,,\r\n,,,,\r\n",
    "lines of spaces": CLEAN.replace("\n", "\n  \n"),
    "a title": 'Sales by item, 5" and up\r\n\r\n,,\r\n' + CLEAN,
    "letter case": CLEAN.replace("item,code", 'Item,"CODE"'),
    "unread columns, twice": "x,x," + CLEAN.replace("\n", '\n"a\nb",1,', 4),
    "numbers as pandas and people write them": CLEAN.replace("3,", "3.0,")
    .replace("9,", " +09 ,")
    .replace("0.5", ".5 "),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_file_as_people_save_it(vectors, form):
    assert vectors(FORMS[form], "--batch-size 3") == EXPECTED


def test_other_names_encodings_and_quoting(vectors):
    assert vectors(gzip.compress(CLEAN.encode()), name="in.CSV.gz") == EXPECTED
    assert vectors(CLEAN.encode("cp1252"), "--encoding cp1252") == EXPECTED
    assert vectors('item\tcode\tprice\n1\t"7"\t\n2\t"\t\n', "--no-quotes --allow-unknown code", name="in.tsv") == [
        [2, 0, 0],
        [3, 0, 0],
    ]
    assert vectors("item,code,price") == []


def test_empty_rows_are_skipped_or_kept_as_asked(vectors):
    assert vectors(CLEAN + ",,\n", "--empty-rows skip") == EXPECTED
    assert vectors(CLEAN + ",,\n", "--empty-rows keep") == [*EXPECTED, [0, 0, 0]]
    assert vectors("item,code,price,user\n,,,ann\n,,,\n", "--empty-rows skip") == [[0, 0, 0]]
    save(ek.Feature("item", ROWS))
    assert vectors('item\n1\n\n""\n2\n', "--empty-rows keep") == [[2], [0], [0], [3]]
    assert vectors('item\n1\n\n""\n2\n', "--empty-rows skip") == [[2], [3]]


def test_only_empty_rows_after_the_last_row_are_passed_over(vectors, refused, monkeypatch):
    monkeypatch.setattr(text_file, "FIRST_BLOCK", 50)
    monkeypatch.setattr(text_file, "BLOCK", 50)
    assert vectors(CLEAN + ",,\n" * 500) == EXPECTED
    Path("in.csv").write_text(CLEAN + ",,\n" * 500 + "1,7,1\n")
    assert "line 6 has only empty cells" in refused("lookup m in.csv o.npy")
    save(ek.Feature("item", ROWS))
    assert vectors("item\r\n1\r\n\r\n\r\n") == [[2]]
    pd.DataFrame({"item": [1, None]}).to_csv("in.csv", index=False)
    assert "line 3 has only empty cells" in refused("lookup m in.csv o.npy")


def test_kept_columns_stay_text(command):
    Path("in.csv").write_text('item,code,price,Note\n03,007,1.50,\n1,NA,," 1e3\n"\n')
    command("lookup m in.csv o.parquet --keep item --keep price --keep note")
    result = pq.read_table("o.parquet").to_pydict()
    assert (result["item"], result["price"], result["note"]) == (["03", "1"], ["1.50", ""], ["", " 1e3\n"])
    assert result["item_embedding"] == [[4], [2]]


def test_text_is_split_only_when_asked(vectors):
    text = "item,code,price,w\n1 2,a|b,,0.5 2\n,7|007,,\n"
    flags = ["--list", "item= ", "--list", "w= "]
    assert vectors(text, "--weights item=w --type code=text", *flags) == [[7, 5, 0], [0, 0, 0]]
    assert vectors(text, "--list code=|", *flags[:2]) == [[5, 0, 0], [0, 3, 0]]


def test_spaces_around_the_items_of_a_list(command, refused):
    Path("in.csv").write_text('item,code,price\n1,"7, 007",\n')
    assert "' 007' is known only without the spaces" in refused("lookup m in.csv o.npy --list code=,")
    assert "Note" not in command("lookup m in.csv o.npy --list", "code=, ") and np.load("o.npy").tolist() == [[2, 3, 0]]


def test_notes_and_errors_stay_short(command, refused):
    keys = [f"{number:k>3000}" for number in range(30)]
    save(*(ek.Feature(key, ROWS, processors=[Hash(4)]) for key in keys))
    Path("in.csv").write_text(",".join(keys) + "\n" + ",".join(["[" + "a" * 5000 + "]"] * 30))
    assert len("".join(command("lookup m in.csv o.npy --json")["notes"])) < 3000
    for flags in ["--list", "\1" * 10**5], ["--" + "x" * 10**5], ["--type", f"{keys[0]}=id"], ["--keep", "x" * 10**5]:
        assert len(refused("lookup m in.csv o.parquet", *flags)) <= LONGEST_MESSAGE + 1


def test_json_lists(vectors):
    text = 'item;code;price\n[1, null, 2];"[""é, x"", 7]";[0.5, NaN, 1e2]\n[];;\n'
    assert vectors(text, "--list item=json --list code=json --list price=json --bad-ids skip") == [[5, 5, 4], [0, 0, 0]]
    assert vectors("item,code,price\n1,[],\n", "--type code=text --allow-unknown") == [[2, 0, 0]]


def test_ids_keep_all_64_bits(vectors):
    save(*(ek.Feature(key, ROWS, processors=[Modulo(10)]) for key in "ab"))
    assert vectors(f"a,b\n{2**64 - 1},{-(2**63)}\n{2**53 + 1},-1\n") == [[6, 3], [4, 10]]


def test_a_crossed_column_takes_its_type_from_another_feature_or_a_flag(vectors, refused):
    cross = ek.Feature("x", ROWS, key=("a", "b"), processors=[Cross(10)])
    save(cross, ek.Feature("a", ROWS, processors=[Bucketize([5])]))
    Path("in.csv").write_text(text := "a,b\n1,007\n8,2\n")
    assert "pass --type b=id, --type b=text" in refused("lookup m in.csv o.npy")
    results = [ek.load("m").lookup({"a": [1, 8], "b": b}).tolist() for b in ([7, 2], ["007", "2"])]
    assert [vectors(text, "--type b=id"), vectors(text, "--type b=text")] == results and results[0] != results[1]


def test_many_blocks_equal_the_library(command, monkeypatch, rng):
    monkeypatch.setattr(text_file, "BLOCK", 1000)
    save(ek.Feature("item", ROWS), ek.Feature("code", ROWS, processors=[Hash(10)]))
    codes = rng.choice([*CODES, 'say "hi"', "two\nlines", " x "], 3000).tolist()
    frame = pd.DataFrame({"item": rng.integers(10, size=3000), "code": codes})
    frame.to_csv("in.csv")
    assert command("lookup m in.csv o.parquet --keep code --batch-size 50 --json")["rows"] == 3000
    result, expected = pq.read_table("o.parquet").to_pydict(), ek.load("m").lookup(frame)
    assert result["code"] == codes
    np.testing.assert_array_equal(np.hstack([result["item_embedding"], result["code_embedding"]]), expected)


@pytest.mark.parametrize(
    ("contents", "flags", "message"),
    [
        ("", "", "in.csv: it is empty"),
        ("3,007,0.5\n", "", "found no header that names ['item', 'code', 'price']"),
        ("item;code;prize\n", "", "no column 'price' among ['item', 'code', 'prize']"),
        ("item,code,price,item\n", "", "2 columns 'item'"),
        ("Item,code,price,ITEM\n", "", "could be any of ['Item', 'ITEM']"),
        (CLEAN.encode("cp1252"), "", "pass its --encoding"),
        (CLEAN, "--encoding klingon", "unknown encoding"),
        (CLEAN + ",,\n1,7,1\n", "", "line 6 has only empty cells; pass --empty-rows"),
        (CLEAN + CLEAN, "", "line 6 repeats the header"),
        (CLEAN + "\nTotal\n", "", "line 7 has 1 cells, but the header on line 1 has 3"),
        ('item,price,code\n1,2,"7\n3,4,7\n', "", "line 2 has a stray quote"),
        (CLEAN + '1,"7" inch,2\n', "", "line 6 has a stray quote"),
        ("Title\n" + CLEAN + "\n1|2,7,1\n", "--batch-size 3", "in.csv: line 8, column 'item': '1|2' is not an integer"),
        *(
            (CLEAN + f"{cell},7,1\n", "", f"line 6, column 'item': '{cell}' is not an integer id")
            for cell in ("1.5", "1.000", "1.23E+15", "0x1", "none", "9007199254740992.0", "[1]")
        ),
        (CLEAN + f"{2**64},7,1\n", "", f"line 6, column 'item': {2**64} does not fit in 64 bits"),
        (CLEAN + f"{2**63},7,1\n-1,7,1\n", "", "beside negative ids"),
        (CLEAN + '1,7,"1,5"\n', "", "line 6, column 'price': '1,5' is not a plain number"),
        (CLEAN + "1,['7'],1\n", "", "looks like a list; pass --list code=python"),
        ("item,code,price\n1,['7'],1\n", "--list code=json", "line 2, column 'code': \"['7']\" is not a JSON list"),
        (CLEAN + "1|x,7,1\n", "--list item=|", "line 6, column 'item': 'x' is not"),
        (CLEAN + "1||2,7,1\n", "--list item=|", "sample 4: the list holds a null"),
        (
            CLEAN + "10,7,1\n",
            "--batch-size 3",
            "embedkit: in.csv, where sample 0 is row 3: feature 'item', sample 1: id 10",
        ),
        (CLEAN, "--type item=int", "not 'int'"),
        (CLEAN, "--list iten=|", "columns that are read, not 'iten'"),
    ],
)
def test_what_would_be_misread_is_refused(refused, contents, flags, message):
    Path("in.csv").write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    assert message in refused(f"lookup m in.csv o.npy {flags}")

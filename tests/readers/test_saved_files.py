"""Files as databases, spreadsheets and other programs save them, through the command line and as vocabularies."""

import bz2
import gzip
import os
import select
import threading
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from saved_files import TEA_JAM, advice, save, vocabulary

from embedkit._checks.brevity import LONGEST_MESSAGE
from embedkit.processors import Hash, Remap
from embedkit.readers import text_file

pytestmark = pytest.mark.usefixtures("in_a_folder")

ODD_NAME = os.fsdecode(b"caf\xe9")


@pytest.mark.parametrize("block", range(9, 20))
def test_a_line_break_in_quotes_at_any_edge_of_a_block(check, monkeypatch, block):
    monkeypatch.setattr(text_file, "FIRST_BLOCK", block)
    monkeypatch.setattr(text_file, "BLOCK", block)
    check(save('item_id\r\n"a\r\nb"\r\né\r\n"c\rd"\r\n'), ["a\r\nb", "é", "c\rd"])


@pytest.mark.parametrize(
    ("contents", "ids", "options"),
    [
        ("x, item_id\n1, tea\n2,  jam\n", TEA_JAM, {}),
        ('"x", "item_id"\n1, "tea, green"\n2, jam\n', ["tea, green", "jam"], {}),
        ("item_id | x\ntea     | 1\njam     | 2\n", TEA_JAM, {}),
        ("x,item_id, y\n1,tea, 2\n2,jam, 3\n", TEA_JAM, {}),
        *((f"x,{name}\n1,tea\n2,jam\n", TEA_JAM, {}) for name in ("Item Id", "itemId", "Item.Id", '"ITEM\nID"')),
        ("Item Id,item_id\n1,tea\n2,jam\n", TEA_JAM, {}),
        ("x,Product\n1,tea\n2,jam\n", TEA_JAM, {"column": "Product"}),
        ("Stock of 2026\n\nx;item_id\n1;tea\n2;jam\n", TEA_JAM, {}),
        ("Item ID\n\nx;item_id\n1;tea\n2;jam\n", TEA_JAM, {}),
        ("sep=;\nitem_id\ntea, green\njam\n", ["tea, green", "jam"], {}),
        ("sep=^\nx^item_id\n1^tea\n2^jam\n", TEA_JAM, {}),
        ("x::item_id\n1::tea: green\n2::jam\n", ["tea: green", "jam"], {}),
        ("1::tea\n2::jam\n", TEA_JAM, {"names": ["x", "item_id"]}),
        ("1 tea\n2 jam", TEA_JAM, {"names": ["x", "item_id"], "separator": " "}),
        (
            'x,item_id\n1,"12\\" disc"\n2,"a\\\\,"\n3,b\\\\c\n',
            ['12" disc', "a\\,", "b\\\\c"],
            {"backslash_quotes": True},
        ),
        ("x,item_id\n1,a\\,b\n2,c\\\\d\\ne\n", ["a,b", "c\\d\ne"], {"backslash_escapes": True}),
        (
            "item_id\n1e+05\n1.2e+07\n1.2345678E7\n3.000000000000000000e+00\n4.00\n",
            [10**5, 12 * 10**6, 12345678, 3, 4],
            {},
        ),
        ("item_id;x\n1.299;a\n7,0;b\n1 000 000;c\n", [1299, 7, 10**6], {"decimal_comma": True}),
    ],
)
def test_a_file_that_is_read(check, contents, ids, options):
    check(save(contents), ids, **options)


@pytest.mark.parametrize(
    ("contents", "ids", "message"),
    [
        *(
            (f"item_id\n1\n{cell}\n", [1], "line 3.*lost digits")
            for cell in ("1.23457E+11", "1.2E+11", "1.23457e+06", "1e+15", "1.2345678901234568E17")
        ),
        ("item_id\n1.5e+00\n", [1], "line 2.*not an integer"),
        ("item_id;x\n1.299;a\n", [1], f"line 2.*if it means 1299, {advice('decimal_comma')}"),
        ('x,item_id\n1,"12\\" disc"\n', TEA_JAM, f"line 2 has a stray quote.*{advice('backslash_quotes')}"),
        ('x,item_id\n1,"12\\""\n', TEA_JAM, f"line 2 has a stray quote.*{advice('backslash_quotes')}"),
        ('x,item_id\n1,"a\\",b"\n', TEA_JAM, f"line 2 has 3 cells.*{advice('backslash_quotes')}"),
        ("x,item_id\n1,a\\,b\n", TEA_JAM, f"line 2 has 3 cells.*{advice('backslash_escapes')}"),
        ('x,item_id\n1,"a\nb"\n2,"tea"s\n', TEA_JAM, f"line 4 has a stray quote.*{advice('no_quotes')}"),
        ("1::tea\n2::jam\n", TEA_JAM, f"{advice('column')}.*{advice('names')}.*{advice('separator')}"),
        ("Item Id,item-id\n1,2\n", TEA_JAM, f"could be any of.*{advice('column')}"),
        ("x,item_id\n1,tea\n\ufeffx,item_id\n", TEA_JAM, "line 3 repeats the header"),
        (b"x,item_id\n1,tea\n2,caf\xe9\n", TEA_JAM, "line 3 is not UTF-8.*encoding"),
        pytest.param("x,item_id\n1," + "a" * 2**21 + "a\n", TEA_JAM, "line 2 is longer than the 2 MiB", id="long row"),
        pytest.param('x,item_id\n1,"' + "a\n" * 2**21, TEA_JAM, "line 2 has a stray quote, or", id="open quote"),
        pytest.param("item_id\n" + "9" * 10**5, [1], "line 2.*not an integer", id="long id"),
        pytest.param(",".join(f"{n:x>200}" for n in range(2000)), [1], "found no header", id="many names"),
    ],
)
def test_a_file_that_is_refused(check, contents, ids, message):
    with pytest.raises(ValueError, match=message) as caught:
        check(save(contents), ids)
    assert len(str(caught.value)) <= LONGEST_MESSAGE + 1


@pytest.mark.parametrize("separator", " \t;")
@pytest.mark.parametrize("text", ['"item_id" "x"\n"1" "tea" 5\n"2" "jam" 6\n', '"item_id"\n"1" "tea"\n"2" "jam"\n'])
def test_rs_write_table(check, text, separator):
    save(text.replace(" ", separator))
    with pytest.raises(ValueError, match=f"line 2 has . cells.*{advice('row_names')}"):
        check("in.csv", TEA_JAM, separator=separator)
    check("in.csv", TEA_JAM, separator=separator, row_names=True)


def test_row_names_are_a_column(check):
    check(save('"x"\t"y"\n"tea"\t1\t2\n"jam"\t3\t4\n'), TEA_JAM, row_names=True, column="row.names")


def test_movielens_1m(check):
    save("1::Toy Story (1995)::Animation|Comedy\n2::Misérables, Les (1995)::Drama\n".encode("latin-1"), "movies.dat")
    titles = ["Toy Story (1995)", "Misérables, Les (1995)"]
    with pytest.raises(ValueError, match="separator"):
        check("movies.dat", titles)
    check("movies.dat", titles, separator="::", names=["movie", "item_id", "genres"], encoding="latin-1")


@pytest.mark.parametrize("suffix", ["GZ", "bz2", "Zst", "lz4"])
def test_compression_in_any_letter_case(check, suffix):
    text = b"item_id\ntea\njam\n"
    codec = {"Zst": "zstd", "lz4": "lz4"}.get(suffix)
    packed = pa.compress(text, codec, asbytes=True) if codec else (gzip if suffix == "GZ" else bz2).compress(text)
    check(save(packed, f"A.CSV.{suffix}"), TEA_JAM)
    with pytest.raises(ValueError, match=r"A\.CSV"):
        check(save(packed[:-6], f"A.CSV.{suffix}"), TEA_JAM)


def test_a_link_in_a_folder_does_not_repeat_rows(lookup):
    save("item_id\ntea\n", "p/2026/0.csv")
    save("item_id\njam\n", "outside/1.csv")
    for link, target in {"0": "2026", "latest": "2026", "a.csv": "2026/0.csv", "up": "..", "x": "../outside"}.items():
        Path("p", link).symlink_to(target)
    Path("p/2026/loop").symlink_to("..")
    rows, notes = lookup("p", Remap(TEA_JAM))
    assert rows == [1, 2] == vocabulary("p", column="item_id")(TEA_JAM) and "p/latest" in notes[0]


def test_links_keep_their_partitions(lookup):
    save("x\n1\n", "blob.csv")
    for item in TEA_JAM:
        Path(f"p/Item Id={item}").mkdir(parents=True)
        Path(f"p/Item Id={item}/0.csv").symlink_to("../../blob.csv")
    Path("p/Current").symlink_to("Item Id=tea")
    assert lookup("p", Remap(TEA_JAM))[0] == [2, 1]


@pytest.mark.parametrize(
    ("log", "kind"),
    [("_spark_metadata/0", "Spark"), ("metadata/v1.metadata.json", "Iceberg"), ("_delta_log/0.json", "Delta Lake")],
)
@pytest.mark.parametrize("path", ["p", "p/db/t", "p/db/t/data/day=1"])
def test_a_table_with_a_log_is_refused_at_any_depth(check, log, kind, path):
    save("item_id\ntea\n", "p/db/t/data/day=1/0.csv")
    save("{}", f"p/db/t/{log}")
    with pytest.raises(ValueError, match=kind):
        check(path, ["tea"])


def test_a_pipe_is_read_if_something_writes_to_it(check, lookup):
    os.mkfifo("in.csv")
    with pytest.raises(ValueError, match="a pipe that nothing writes to"):
        check("in.csv", TEA_JAM)
    with pytest.raises(ValueError, match="a pipe"):
        vocabulary(".", column="item_id")
    for read in lambda: lookup("in.csv", Remap(TEA_JAM))[0], lambda: vocabulary("in.csv", column="item_id")(TEA_JAM):
        with open("in.csv", "r+b", buffering=0) as pipe:  # this mode does not wait for a reader
            pipe.write(b"item_id\ntea\njam\n")
            closer = threading.Thread(target=close_when_read, args=[pipe])
            closer.start()
            assert read() == [1, 2]
            closer.join()


def close_when_read(pipe):
    while select.select([pipe], [], [], 0)[0]:
        time.sleep(0.001)
    pipe.close()


def test_names_that_are_not_utf8(check):
    save("item_id\ntea\n", f"p/shop={ODD_NAME}/{ODD_NAME}.csv")
    with open(f"p/shop={ODD_NAME}/{ODD_NAME}.parquet", "wb") as file:
        pq.write_table(pa.table({"Item Id": ["jam"]}), file)
    check("p", TEA_JAM)


@pytest.mark.parametrize("value", [ODD_NAME, "caf%E9"])
def test_a_partition_value_that_is_not_utf8(lookup, value):
    with pytest.raises(ValueError, match=r"0\.csv: its folder's name, column 'item_id'.*not UTF-8"):
        lookup(save("x\n1\n", f"p/item_id={value}/0.csv")[0], Hash(4))


def test_a_blank_line_in_a_vocabulary_takes_no_row_if_that_is_said():
    with pytest.raises(ValueError, match=r'line 2 has no id.*set empty_rows = "skip"'):
        vocabulary(save("tea\n \njam\n", "v.txt"))
    assert vocabulary("v.txt", empty_rows="skip")(TEA_JAM) == [1, 2]


def test_kept_and_weight_columns_are_matched_like_keys(lookup):
    save("Product,Unit Weight,User Id\n7,3,007\n")
    flags = "--column", "item_id=product", "--weights", "item_id=unit_weight", "--keep", "user_id", "--keep", "item_id"
    lookup("in.csv", Remap([7]), *flags, output="o.parquet")
    assert pq.read_table("o.parquet").to_pydict() == {"user_id": ["007"], "item_id": ["7"], "item_id_embedding": [[3]]}
    with pytest.raises(ValueError, match="could be 'item_id' or 'itemid'"):
        lookup(save("Item Id\n7\n"), Remap([7]), "--weights", "item_id=itemid")


def test_a_vocabularys_parts_must_have_one_order():
    save("item_id\ntea\n", "p/part-2.csv")
    save("item_id\njam\n", "p/part-10.csv")
    with pytest.raises(ValueError, match="leading zeros"):
        vocabulary("p", column="item_id")


def test_text_vocabularies_need_no_pyarrow(python):
    save(gzip.compress(b"sep=;\nn;id\n1;1e+05\n"), "p/v.csv.gz")
    save("7\n", "v.txt")
    code = """
        import sys
        from pathlib import Path
        sys.modules["pyarrow"] = None
        from embedkit.interop.value_files import read_values
        for source in {"file": Path("p"), "column": "id"}, {"file": Path("v.txt")}:
            print(read_values(source | {"integers": True}).items)
    """
    assert python(code) == "[100000]\n[7]"

"""What a cell's text means: printed lists, nulls, look-alike ids and decimal commas."""

import re
import warnings
from pathlib import Path

import numpy as np
import pytest
from saved_files import TEA_JAM, advice, save, vocabulary

from embedkit.interop.value_files import read_values
from embedkit.processors import Bucketize, Hash, Remap

pytestmark = pytest.mark.usefixtures("in_a_folder")


def test_a_lone_surrogate(lookup):
    with pytest.raises(ValueError, match=r"line 3, column 'item_id'.*lone surrogate"):
        lookup(save('item_id\n[]\n["\\ud800"]\n'), Hash(4), "--list", "item_id=json")
    with pytest.raises(ValueError, match=r"value 2.*lone surrogate"):
        vocabulary(save('["a", "\\ud800"]', "v.json"))


def in_a_cell(cell):
    return save('item_id,x\n"{}",1\n'.format(cell.replace('"', '""')))


@pytest.mark.parametrize(
    ("cell", "form", "ids"),
    [
        ("{tea,jam}", "postgres", TEA_JAM),
        ('{"a, \\"b\\"","NULL",c}', "postgres", ['a, "b"', "NULL", "c"]),
        ("[tea, jam]", "spark", TEA_JAM),
        ("[tea,jam]", "[,]", TEA_JAM),
        *(
            (cell, "python", TEA_JAM)
            for cell in ("('tea', 'jam')", "['tea', 'jam']", "{'tea', 'jam'}", 'c("tea", "jam")')
        ),
        ("('tea',)", "python", ["tea"]),
        (str(["it's", "a\n\\"]), "python", ["it's", "a\n\\"]),
        ("['tea' 'jam']", "python", TEA_JAM),
        ("[np.str_('tea'), np.str_('jam')]", "python", TEA_JAM),
        ("[1 2]", "numpy", [1, 2]),
        ("[1 2]", "numpy", ["1", "2"]),
        ("[ 1.e+00\n  2.e+05]", "numpy", [1, 200_000]),
        ("[np.int64(1), np.int64(2)]", "python", [1, 2]),
        ("{1,2}", "postgres", [1, 2]),
        ("(1, 2)", "python", [1, 2]),
    ],
)
def test_a_printed_list_is_refused_until_the_advised_flag_is_given(lookup, cell, form, ids):
    for flags in [], ["--list", "item_id=,"]:
        with pytest.raises(ValueError, match=f"line 2.*pass --list '?item_id={re.escape(form)}"):
            lookup(in_a_cell(cell), Remap(ids), *flags)
    assert lookup("in.csv", Remap(ids), "--list", f"item_id={form}") == ([2 ** len(ids) - 1], [])


@pytest.mark.parametrize(
    "title", ["(500) Days, Again", "[REC] 2, [x]", "(no genres listed)", '{"a": 1, "b": 2}', "(a, b)"]
)
def test_text_that_is_no_list(check, title):
    check(in_a_cell(title), [title])


def test_doubtful_lists(lookup):
    assert "pass --list item_id=postgres" in lookup(in_a_cell("{tea}"), Hash(4))[1][0]
    with pytest.raises(ValueError, match="NumPy left items out"):
        lookup(in_a_cell(str(np.arange(2000))), Remap([1]), "--list", "item_id=numpy")
    with pytest.raises(ValueError, match=r"holds a null.*\(on line 2\)"):
        lookup(in_a_cell("{tea,NULL}"), Hash(4), "--list", "item_id=postgres")
    with pytest.warns(UserWarning, match="line 2: '{tea,jam}' looks like a list"):
        vocabulary(in_a_cell("{tea,jam}"), column="item_id")
    with warnings.catch_warnings(action="error"):
        assert vocabulary("in.csv", column="item_id", text=True)(["{tea,jam}"]) == [1]


@pytest.mark.parametrize("null", ["\\N", "NA", "NULL"])
def test_nulls_among_ids_and_numbers(lookup, null):
    save(f"item_id,w\n{null},{null}\n7,3\n")
    assert lookup("in.csv", Remap([7]), "--weights", "item_id=w") == ([0, 3], [])
    assert lookup("in.csv", Bucketize([1])) == lookup("in.csv", Bucketize([1]), "--list", "item_id=|") == ([0, 2], [])
    assert lookup(in_a_cell(null), Hash(4), "--list", "item_id=postgres") == ([0], [])
    assert lookup(save("x\n1\n", f"p/item_id={null}/0.csv")[0], Remap([7])) == ([0], [])
    with pytest.raises(ValueError, match=r"line 1.*set null = "):
        vocabulary(save(f"{null}\n7\n", "v.txt"), integers=True)
    assert vocabulary("v.txt", integers=True, null=null)([7]) == [2]


def test_nulls_among_text(lookup):
    save("item_id\n\\N\ntea\n")
    remap = Remap(["\\N", "tea"])
    rows, notes = lookup("in.csv", remap)
    assert rows == [1, 2] and "pass --null '\\N'" in notes[0]
    for flags in ["--null"], ["--null", "\\N"], ["--null", "item_id=\\N"]:
        assert lookup("in.csv", remap, *flags) == ([0, 2], [])
    with pytest.warns(UserWarning, match="line 2.*set null = "):
        vocabulary("in.csv", column="item_id")
    assert vocabulary("in.csv", column="item_id", null="\\N")(["\\N", "tea"]) == [0, 2]


@pytest.mark.parametrize("text", ["Ame\u0301lie", "Toy\u00a0Story"])
def test_text_that_only_looks_like_a_known_id_is_pointed_out(lookup, text):
    rows, notes = lookup(in_a_cell(text), Remap(["Am\u00e9lie", "Toy Story"]))
    assert rows == [0] and ascii(text) in notes[0]


def test_a_shortened_id_among_text_is_pointed_out(lookup):
    assert "1e+05, which was looked up as text" in lookup(in_a_cell("1e+05"), Remap(["100000"]))[1][0]
    with pytest.warns(UserWarning, match="line 2.*set integers = true"):
        vocabulary("in.csv", column="item_id")


def test_cells_on_which_a_pattern_could_backtrack_for_hours(lookup):
    with pytest.raises(ValueError, match="not a plain number"):
        lookup(in_a_cell("9" * 500_000 + "x"), Bucketize([1]))
    with pytest.raises(ValueError, match="not a PostgreSQL array"):
        lookup(in_a_cell("{a," + " " * 500_000 + "{}"), Hash(4), "--list", "item_id=postgres")
    text = "(1," + "1" * 99 + "x"
    assert vocabulary(in_a_cell(text), column="item_id")([text]) == [1]


def test_decimal_commas(lookup):
    save("item_id;w\n1;4,5\n1;1.299\n1;-1.000,25\n1;1e2\n")
    source = {"file": Path("in.csv"), "column": "w", "numbers": True}
    numbers, weighted = [4.5, 1299, -1000.25, 100], ("in.csv", Remap([1]), "--weights", "item_id=w")
    assert lookup(*weighted, "--decimal-comma") == (numbers, [])
    assert read_values(source | {"decimal_comma": True}).items == numbers
    for read in lambda: lookup(*weighted), lambda: read_values(source):
        with pytest.raises(ValueError, match=f"line 2.*if it means 4.5, {advice('decimal_comma')}(true)?$"):
            read()
    save("item_id;w\n1;1.299\n")
    assert "if it means 1299, pass --decimal-comma" in lookup(*weighted)[1][0]
    with pytest.warns(UserWarning, match="if it means 1299"):
        read_values(source)
    save("item_id;w\n1;4.5\n")
    with pytest.raises(ValueError, match="has a decimal point"):
        lookup(*weighted, "--decimal-comma")
    assert lookup(save("item_id\n4,5\n"), Bucketize([4.4, 4.6]), "--decimal-comma")[0] == [2]

"""What a cell's text means: printed lists, nulls, look-alike ids and decimal commas."""

import re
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
    with pytest.raises(ValueError, match=r"line 2: '{tea,jam}' looks like a list.*set text = true"):
        vocabulary(in_a_cell("{tea,jam}"), column="item_id")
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
    for processor, flags in (remap, []), (Hash(4), []), (Hash(4), ["--list", "item_id=|"]):
        with pytest.raises(ValueError, match=r"line 2, column 'item_id': \\N is how.*pass --null"):
            lookup("in.csv", processor, *flags)
    assert lookup("in.csv", remap, "--type", "item_id=text") == ([1, 2], [])
    for flags in ["--null"], ["--null", "\\N"], ["--null", "item_id=\\N"]:
        assert lookup("in.csv", remap, *flags) == ([0, 2], [])
    with pytest.raises(ValueError, match=r"line 2.*set null = "):
        vocabulary("in.csv", column="item_id")
    assert vocabulary("in.csv", column="item_id", null="\\N")(["\\N", "tea"]) == [0, 2]


@pytest.mark.parametrize(
    ("text", "note"),
    [
        ("Ame\u0301lie", "a separate accent"),
        ("Toy\u00a0Story", "an unusual space"),
        (" tea", "spaces around it"),
        ("a|b", "pass --list 'item_id=|'"),
        ("a,b", "pass --list item_id=,"),
        ("NA", "pass --null NA"),
    ],
)
def test_odd_text_behind_a_hash_is_pointed_out(lookup, text, note):
    rows, notes = lookup(in_a_cell(text), Hash(4))
    assert note in notes[0] and lookup("in.csv", Hash(4), "--type", "item_id=text") == (rows, [])


def test_a_shortened_id_among_text_is_refused(lookup):
    with pytest.raises(ValueError, match=r"line 2.*shortened number"):
        lookup(in_a_cell("1e+05"), Hash(4))
    with pytest.raises(ValueError, match=r"line 2.*set integers = true"):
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
    save("item_id;w\n1;4.5\n")
    with pytest.raises(ValueError, match="has a decimal point"):
        lookup(*weighted, "--decimal-comma")
    assert lookup(save("item_id\n4,5\n"), Bucketize([4.4, 4.6]), "--decimal-comma")[0] == [2]


@pytest.mark.parametrize(
    ("last", "is_settled"), [("7", False), ("2.500", False), ("4.5", True), ("0.299", True), ("1234.567", True)]
)
def test_a_point_between_semicolons_needs_a_cell_or_a_flag_to_settle_it(lookup, last, is_settled):
    save(f"item_id;w\n1;3\n1;1.250\n1;{last}\n")
    source, numbers = {"file": Path("in.csv"), "column": "w", "numbers": True}, [3, 1.25, float(last)]
    weighted = "in.csv", Remap([1]), "--weights", "item_id=w", "--batch-size", "1", "--type", "w=number"
    for read in lambda: lookup(*weighted)[0], lambda: read_values(source).items:
        if is_settled:
            assert read() == pytest.approx(numbers)
            continue
        with pytest.raises(ValueError, match=f"line 3.*1250, {advice('decimal_comma')}.*{advice('decimal_point')}"):
            read()
    assert lookup(*weighted, "--decimal-point")[0] == pytest.approx(numbers)
    assert read_values(source | {"decimal_point": True}).items == numbers


def test_the_decimal_mark_in_lists_and_in_each_part(lookup):
    with pytest.raises(ValueError, match=r"line 3.*1\.299 is ambiguous"):
        lookup(save("item_id;x\n1|2;a\n3|1.299;a\n"), Bucketize([2]), "--list", "item_id=|")
    assert lookup(save("item_id;x\n[1.299];a\n"), Bucketize([2]), "--list", "item_id=json") == ([1], [])
    save("item_id;x\n4.5;a\n", "p/0.csv")
    with pytest.raises(ValueError, match=r"1\.csv: line 2.*ambiguous"):
        lookup(save("item_id;x\n1.299;a\n", "p/1.csv")[0], Bucketize([2]))

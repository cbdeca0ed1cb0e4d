"""Ids that a model knows only in another spelling, and inputs of which it knows nothing."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import embedkit as ek
from embedkit.processors import Cross, Modulo, Remap, Truncate

ROWS = ek.Table("t", np.arange(1, 11, dtype=np.float32)[:, None])  # row i holds i + 1, so 0 means no id
IDS = ["a", "b", "12", "Am\u00e9lie", "Toy Story", "Le\u0301on", "x|y"]
WRITERS = {
    "csv": lambda cells: pd.DataFrame({"k": cells}).to_csv("in.csv", index=False),
    "parquet": lambda cells: pq.write_table(pa.table({"k": cells}), "in.parquet"),
    "list.parquet": lambda cells: pq.write_table(pa.table({"k": [[cell] for cell in cells]}), "in.list.parquet"),
    "category.parquet": lambda cells: pd.DataFrame({"k": cells}, dtype="category").to_parquet("in.category.parquet"),
}


def save(*processors, **options):
    ek.save(ek.Engine([ek.Feature("k", ROWS, processors=processors, **options)]), "m")


def written():
    return np.load("o.npy")[:, 0].tolist()


@pytest.fixture(params=WRITERS)
def line_for(request, command):
    """Writes the column k, and gives the command that looks it up."""

    def write(cells):
        WRITERS[request.param](cells)
        return f"lookup m in.{request.param} o.npy --batch-size 2"

    return write


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        *((text, "pass --list") for text in ("a|b", "a|new", "a,b", "a, b", "a b", "a;b", "[a]")),
        ("a ", "without the spaces around it"),
        ("\ufeffa", "without unusual spaces"),
        ("Toy\u00a0Story", "without unusual spaces"),
        ("Ame\u0301lie", "in Unicode form NFC"),
        ("L\u00e9on", "in Unicode form NFD"),
        ("12.0", "'12.0' is known only as an integer, '12'"),
    ],
)
def test_another_spelling_of_a_known_id_is_refused(command, refused, line_for, text, cause):
    save(Truncate(5), Remap(IDS))
    line = line_for(["a", "b", "b", text])
    error = refused(line)
    assert cause in error and ("line 5" if "csv" in line else "row 3") in error
    command(f"{line} --allow-unknown k")
    assert written() == [1, 2, 2, 0]


def test_ids_that_are_just_new_pass(command, line_for):
    save(Remap(IDS))
    assert "Note" not in command(line_for(["new", "a new one", "x|y", "new|too", "a b", "Toy Story"]))
    assert written() == [0, 0, 7, 0, 0, 5]


@pytest.mark.parametrize(("known", "given"), [(["a", "b"], ["A", "B", "C"]), ([7, 8], [1, 2, 3])])
@pytest.mark.parametrize("unknown", ["drop", 9])
def test_an_input_with_no_known_id_is_refused(command, refused, line_for, known, given, unknown):
    save(Truncate(5), Remap(known, unknown=unknown))
    line = line_for(given)
    assert f"has {given[0]!r}, and the model has {known[0]!r}; if they really are all new, pass --allow" in refused(
        line
    )
    assert "Wrote 3 rows" in command(f"{line} --allow-unknown")
    assert "Wrote 4 rows" in command(line_for([*given, known[0]]))


def test_padding_is_neither_known_nor_unknown(command, refused, line_for):
    save(Remap([0, 7]), padding_id=0)
    assert "the input has 5" in refused(line_for([0, 5]))
    save(Remap([7]), padding_id=0)
    assert "Wrote 2 rows" in command(line_for([0, 0]))


def test_no_known_id_behind_another_processor(command, refused):
    Path("in.csv").write_text("k\n1\n2\n")
    save(Modulo(10), Remap([7]))
    assert "knows none of its 2 ids" in refused("lookup m in.csv o.npy")
    assert "Wrote 2 rows" in command("lookup m in.csv o.npy --allow-unknown k")
    assert "--allow-unknown is for ['k'], not 'j'" in refused("lookup m in.csv o.npy --allow-unknown j")


def test_a_type_that_is_needed_anyway_does_not_let_a_null_through(command, refused):
    save(Cross(10), key=("a", "b"))
    Path("in.csv").write_text("a,b\n1,\\N\n")
    assert "pass --null" in refused("lookup m in.csv o.npy --type a=id --type b=text")


@pytest.mark.parametrize("kind", ["parquet", "category.parquet"])
@pytest.mark.parametrize("ids", [["a", "b"], [5, 6]])
def test_parquet_text_is_split_when_asked(command, kind, ids):
    save(Remap(ids))
    WRITERS[kind]([f"{ids[0]}|{ids[1]}", None, str(ids[1])])
    command(f"lookup m in.{kind} o.npy --list k=|")
    assert written() == [3, 0, 2]

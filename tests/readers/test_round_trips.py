"""Random tables, written by real libraries in their dialects, and read back in tiny blocks."""

import csv
import io

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.csv
import pytest

from embedkit.readers import text_file
from embedkit.readers.cells import Cells
from embedkit.readers.options import Options
from embedkit.readers.rows import Dialect, split
from embedkit.readers.samples import Samples

PIECES = [*"abN7é😀,;|\t \"'\\\r\n", "\r\n", '""', '\\"', "::"]


def by_csv(**dialect):
    def write(table, path, separator):
        with open(path, "w", encoding="utf-8", newline="") as file:
            csv.writer(file, delimiter=separator, **dialect).writerows(
                [list(table), *zip(*table.values(), strict=True)]
            )

    return write


def by_pandas(**dialect):
    return lambda table, path, separator: pd.DataFrame(table).to_csv(path, sep=separator, **dialect)


def by_polars(**dialect):
    return lambda table, path, separator: pl.DataFrame(table).write_csv(path, separator=separator, **dialect)


def by_pyarrow(table, path, separator):
    pyarrow.csv.write_csv(pa.table(table), path, pyarrow.csv.WriteOptions(delimiter=separator))


WRITERS = {
    "csv": (by_csv(), {}),
    "csv, all quoted, CR": (by_csv(quoting=csv.QUOTE_ALL, lineterminator="\r"), {}),
    "csv, escapes": (by_csv(doublequote=False, escapechar="\\"), {"backslash_escapes": True}),
    "csv, escapes in quotes": (
        by_csv(doublequote=False, escapechar="\\", quoting=csv.QUOTE_NONNUMERIC),
        {"backslash_quotes": True},
    ),
    "csv, no quotes": (by_csv(quoting=csv.QUOTE_NONE, escapechar="\\"), {"backslash_escapes": True, "no_quotes": True}),
    "pandas": (by_pandas(lineterminator="\r\n"), {}),
    "pandas, decimal commas": (by_pandas(decimal=",", lineterminator="\r\n", index=False), {"decimal_comma": True}),
    "pandas, UTF-16": (by_pandas(encoding="utf-16", quoting=csv.QUOTE_NONNUMERIC, na_rep="NA"), {}),
    "polars": (by_polars(), {}),
    "polars, marked": (by_polars(include_bom=True, quote_style="always", null_value="NULL"), {}),
    "pyarrow": (by_pyarrow, {}),
}


def random_table(rng):
    rows = int(rng.integers(1, 40))

    def with_gaps(values):
        return [None if row and rng.random() < 0.2 else value for row, value in enumerate(values.tolist())]

    return {
        "text": ["".join(rng.choice(PIECES, rng.integers(6))) for _ in range(rows)],
        "id": rng.integers(-(2**63), 2**63, rows).tolist(),
        "gaps": with_gaps(rng.integers(-999, 999, rows) * 10 ** rng.integers(12, size=rows)),
        "number": with_gaps(rng.standard_normal(rows) * 10.0 ** rng.integers(-20, 20, rows)),
        "kept": ["".join(rng.choice(PIECES, rng.integers(6))) for _ in range(rows)],
    }


@pytest.mark.parametrize("writer", WRITERS)
def test_random_tables_come_back(tmp_path, monkeypatch, rng, writer):
    write, flags = WRITERS[writer]
    path, options = str(tmp_path / "t.csv"), Options(lambda *remedy: str(remedy), **flags)
    kinds = {"text": "text", "id": "id", "gaps": "id", "number": "number"}
    for separator in ",;\t|":
        table = random_table(rng)
        write(table, path, separator)
        monkeypatch.setattr(text_file, "FIRST_BLOCK", 4)
        monkeypatch.setattr(text_file, "BLOCK", int(rng.integers(1, 30)))
        samples = Samples(path, list(kinds), ["kept"], {}, Cells(kinds, {}, {}, options), options)
        chunks = list(samples.chunks(7))
        read = {name: [value for chunk in chunks for value in chunk.columns[name].to_pylist()] for name in kinds}
        read["kept"] = [value for chunk in chunks for value in chunk.kept["kept"].to_pylist()]
        assert read == table | {"text": [text or None for text in table["text"]]}


def test_any_text_is_split_as_pythons_strict_reader_splits_it(rng):
    for _ in range(1500):
        text = "".join(rng.choice([*'ab,,"\r\n', '""'], rng.integers(12))) + "\n"
        reader, expected, is_whole = csv.reader(io.StringIO(text, newline=""), strict=True), [], True
        try:
            for row in reader:
                expected.append((row or [""], reader.line_num))
        except csv.Error:
            is_whole = False
        rows = split(text.encode(), Dialect(","))
        assert [(rows.cells_of(row), line) for row, line in enumerate(rows.lines[1:])] == expected
        assert (rows.starts[-1] == len(text)) == is_whole


def test_no_dialect_writes_more_than_it_reads(rng):
    for _ in range(1500):
        text = "".join(rng.choice(PIECES, rng.integers(12))).encode()
        rows = split(text, Dialect(str(rng.choice([",", "::", " ", ""])), *rng.random(5) < 0.5))
        assert (np.diff(rows.offsets) >= 0).all() and len(rows.data) <= rows.starts[-1] <= len(text)
        pa.StringArray.validate(rows.as_arrow(np.arange(rows.firsts[-1])), full=True)

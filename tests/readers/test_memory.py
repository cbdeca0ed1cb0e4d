"""Small files that unpack to far more than a process should hold."""

import gzip
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import embedkit as ek
from embedkit.processors import Hash

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak from /proc")]
IDS = 20_000


@pytest.fixture
def measured(python, tmp_path):
    """Runs a statement, and gives what it printed and the MB by which it raised the process's peak memory."""
    table = ek.Table("t", np.ones((2, 1), np.float32))
    ek.save(ek.Engine([ek.Feature("a", table)]), tmp_path / "ids")
    ek.save(ek.Engine([ek.Feature("a", table, processors=[Hash(2)])]), tmp_path / "text")

    def run(statement):
        code = f"""
            import re, sys, pyarrow.compute, pyarrow.parquet
            from pathlib import Path
            from embedkit.cli.main import main
            from embedkit.interop.value_files import read_values

            def peak():
                return int(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1]) // 1024

            sys.stderr, before = sys.stdout, peak()
            try:
                {statement}
            except ValueError as error:
                print(error)
            print(peak() - before)
        """
        printed, growth = python(code).rsplit("\n", 1)
        return printed, int(growth)

    return run


@pytest.mark.parametrize(("empty_rows", "cap"), [(0, 400), (100_000, 600)])
def test_parquet_batches_are_bounded_by_their_ids(measured, tmp_path, empty_rows, cap):
    piece = pa.ListArray.from_arrays(np.arange(129) * IDS, np.ones(128 * IDS, np.int64))
    empty = pa.array([[]] * empty_rows, piece.type)
    pq.write_table(pa.table({"a": pa.chunked_array([empty, *[piece] * 64, empty])}), tmp_path / "in.parquet")
    _, growth = measured("main('lookup ids in.parquet o.npy'.split())")
    assert np.load(tmp_path / "o.npy")[:, 0].tolist() == [0] * empty_rows + [IDS] * 8192 + [0] * empty_rows
    assert growth < cap


def test_long_texts_are_bounded_in_batches_and_in_kept_row_groups(measured, tmp_path):
    column = pa.DictionaryArray.from_arrays(np.zeros(8192, np.int32), ["x" * 150_000])
    pq.write_table(pa.table({"a": column}), tmp_path / "in.parquet", store_schema=False)
    printed, growth = measured("main('lookup text in.parquet o.parquet --keep a'.split())")
    assert "8,192 rows" in printed and growth < 600


def test_csv_batches_are_bounded_by_their_ids(measured, tmp_path):
    (tmp_path / "in.csv.gz").write_bytes(gzip.compress(b"a\n" + (b"1|" * IDS + b"1\n") * 2048, 1))
    _, growth = measured("main('lookup ids in.csv.gz o.npy --list a=|'.split())")
    assert np.load(tmp_path / "o.npy")[:, 0].tolist() == [IDS + 1] * 2048 and growth < 250


@pytest.mark.parametrize(("start", "line"), [(b"", 1), (b"a\n1\n", 3), (b'a\n"', 2)])
def test_a_line_of_300_mb_is_refused_at_the_limit(measured, tmp_path, start, line):
    (tmp_path / "in.csv.gz").write_bytes(gzip.compress(start) + gzip.compress(b"1" * 10**6) * 300)
    for statement in (
        "main('lookup ids in.csv.gz o.npy'.split())",
        "read_values({'file': Path('in.csv.gz'), 'column': 'a'})",
    ):
        printed, growth = measured(statement)
        assert f"line {line} " in printed and "2 MiB" in printed and growth < 100


def test_recommending_with_a_large_k_holds_few_results(measured, tmp_path):
    """As one batch, the 8 million ids and scores would take about 400 MB."""
    table = ek.Table.random("t", 1000, 2)
    ek.save(ek.Engine([ek.Feature("a", table)]), tmp_path / "m")
    pq.write_table(pa.table({"a": np.arange(8000) % 1000}), tmp_path / "in.parquet")
    printed, growth = measured("main('recommend m in.parquet o.parquet --query a --items a -k 1000'.split())")
    assert "1,000 items for each of 8,000 rows" in printed and growth < 150

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from reference import T

import embedkit as ek
from embedkit.cli.main import main
from embedkit.cli.writers import group_rows


@pytest.mark.parametrize(("rows", "groups"), [(0, []), (100, [100]), (1024, [512, 512]), (1100, [512, 512, 76])])
def test_small_batches_are_gathered_into_row_groups(tmp_path, monkeypatch, rows, groups):
    monkeypatch.chdir(tmp_path)
    ek.save(ek.Engine([ek.Feature("a", ek.Table("t", T)), ek.Feature("b", ek.Table("u", -T), key="a")]), "m")
    ids, labels = np.arange(rows) % 5, [f"row {row // 3}" for row in range(rows)]
    pq.write_table(pa.table({"a": ids, "label": pa.array(labels, pa.string()).dictionary_encode()}), "in.parquet", 300)
    assert not main(["lookup", "m", "in.parquet", "out.parquet", "--batch-size", "60", "--keep", "label"])
    output = pq.ParquetFile("out.parquet")
    assert [output.metadata.row_group(i).num_rows for i in range(output.num_row_groups)] == groups
    expected = {"label": labels, "a_embedding": T[ids].tolist(), "b_embedding": (-T[ids]).tolist()}
    assert output.read().to_pydict() == expected


def test_a_wide_model_has_few_row_groups_however_long_the_file():
    def groups(rows):
        sizes = []
        while sum(sizes) < rows:
            sizes.append(group_rows(row_bytes=1000 * 64 * 4, columns=1000, rows_written=sum(sizes)))
        return sizes

    assert set(groups(12_000)) == {512}
    assert len(groups(1_000_000)) < 700 and max(groups(1_000_000)) < 3000

"""pyarrow reads an extension type that it does not know as the stored values, which may mean something else."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import embedkit as ek
from embedkit.cli.main import main
from embedkit.interop.value_files import read_values

MONTH = pa.field("a", pa.int64(), metadata={"ARROW:extension:name": "shop.month"})


@pytest.mark.parametrize(("field", "value"), [(MONTH, 1), (pa.field("a", pa.list_(MONTH)), [1])])
def test_it_is_refused_as_a_key_or_a_vocabulary_and_may_be_kept(tmp_path, monkeypatch, capsys, field, value):
    monkeypatch.chdir(tmp_path)
    ek.save(ek.Engine([ek.Feature("a", ek.Table("t", np.ones((2, 1))))]), "m")
    pq.write_table(pa.table([[value], [0]], schema=pa.schema([field, ("b", pa.int64())])), "in.parquet")
    message = "column 'a' has the extension type 'shop.month'"
    assert main(["lookup", "m", "in.parquet", "o.npy"]) == 1
    assert f"in.parquet: {message}" in capsys.readouterr().err
    with pytest.raises(TypeError, match=message):
        read_values({"file": tmp_path / "in.parquet", "column": "a"})
    flags = ["--column", "a=b", "--keep", "month", "--column", "month=a"]
    assert main(["lookup", "m", "in.parquet", "o.parquet", *flags]) == 0
    assert pq.read_table("o.parquet")["month"].to_pylist() == [value]

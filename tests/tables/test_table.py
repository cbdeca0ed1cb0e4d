import pickle

import numpy as np
import pytest
import reference
from reference import FLOATS, FORMATS, T

import embedkit as ek


@pytest.mark.parametrize("source", FORMATS)
@pytest.mark.parametrize("target", FORMATS)
def test_astype_between_any_formats(rng, source, target):
    table = reference.table(rng, 9, 20, source)
    values = reference.decode(table.data, source).astype(np.float32)
    expected = values.astype(FLOATS[target]) if target in FLOATS else reference.pack(values, target)
    if (source, target) == ("int8_compact", "int8"):  # exact, so not the bytes of a new quantization
        scales = reference.COMPACT_SCALES[np.packbits(table.data[:, :8] & 1, axis=1, bitorder="little")]
        expected = np.hstack([table.data ^ 128, scales.view(np.uint8), (-128 * scales).view(np.uint8)])
    for converted in (table.astype(target), pickle.loads(pickle.dumps(table.astype(target)))):
        assert converted.data.tobytes() == (table.data if source == target else expected).tobytes()
        assert converted.spec == ek.TableSpec("t", 9, 20, target)
        assert converted.nbytes == converted.data.nbytes
        assert converted.data.ctypes.data % 64 == 0


def test_wraps_without_a_copy_where_it_can():
    for data in (T, T[::2], T[:, 1:3], T.astype(np.float16)):
        assert np.shares_memory(ek.Table("t", data).data, data)
    assert ek.Table("t", T.astype(FLOATS["bfloat16"]).view(np.uint16), "bfloat16").data.tolist() == T.tolist()
    assert repr(ek.Table("t", T)) == "Table('t', rows=5, dim=4, format='float32', nbytes=80)"


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: ek.Table("t", T, "int8"), TypeError, r"table 't': .*astype\('int8'\)"),
        (lambda: ek.Table("t", T, "float16"), TypeError, r"astype\('float16'\)"),
        (lambda: ek.Table("t", T, "fp32"), ValueError, "not 'fp32'"),
        (lambda: ek.Table("t", T[:, :0]), ValueError, "need at least 1"),
        (lambda: ek.Table(T, "t"), TypeError, "name must be a string"),
        (lambda: ek.Table("t", T * 20_000).astype("float16"), ValueError, "table 't': row 3 .* float16 cannot hold"),
        (lambda: ek.TableSpec("t", 5, 3, "int4"), ValueError, "multiple of 2"),
        (lambda: ek.TableSpec("t", -1, 4, "int4"), ValueError, "rows must be from 0"),
        (lambda: ek.TableSpec("t", 5, 4, "int4", float("nan")), ValueError, "ids_per_sample"),
    ],
)
def test_bad_tables(build, error, message):
    with pytest.raises(error, match=message):
        build()


@pytest.mark.parametrize("format", ["float32", "bfloat16", "int8"])
def test_a_random_row_depends_only_on_the_seed_the_name_and_its_number(format):
    small, large = (ek.Table.random("t", rows, 64, std=2, seed=1, format=format) for rows in (10, 20_000))
    assert len(pickle.dumps(large)) < 1000, "its rows are not made yet"
    assert pickle.loads(pickle.dumps(small)).data.tobytes() == large.data[:10].tobytes() == small.data.tobytes()
    assert large.astype("float32").data.std() == pytest.approx(2, rel=0.01)
    for other in (ek.Table.random("u", 10, 64, std=2, seed=1), ek.Table.random("t", 10, 64, std=2)):
        assert other.astype(format).data.tobytes() != small.data.tobytes()


@pytest.mark.parametrize("options", [{"std": -1}, {"std": float("nan")}, {"seed": -1}, {"format": "int3"}])
def test_a_random_table_checks_its_arguments_at_once(options):
    with pytest.raises(ValueError, match=f"table 't': {next(iter(options))} must be"):
        ek.Table.random("t", 10, 4, **options)

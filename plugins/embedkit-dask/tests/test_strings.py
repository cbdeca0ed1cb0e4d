from datetime import date
from decimal import Decimal
from uuid import UUID

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from embedkit_dask import lookup_partitions

import embedkit as ek

TABLE = ek.Table("t", np.arange(1.0, 6)[:, None])
TITLES = ["[REC]", "[1]", "[...]", '["a", "b"]', "('Til Tuesday)"]
CAUSE = "column 'k' .* a list that Dask has turned into a string"


@pytest.fixture
def look_up(tmp_path):
    def run(cells, vocabulary, dtype=object, delayed=False):
        processors = [ek.processors.Remap(vocabulary)] if vocabulary else []
        ek.save(ek.Engine([ek.Feature("k", TABLE, processors=processors)]), tmp_path / "model")
        frame = pd.DataFrame({"k": pd.Series(cells, dtype=dtype), "unread": "['tea']"})
        frame = dd.from_delayed([dask.delayed(frame)], meta=frame) if delayed else dd.from_pandas(frame, 1)
        return np.concatenate(lookup_partitions(frame, tmp_path / "model").compute(scheduler="sync")["k_embedding"])

    return run


@pytest.mark.parametrize("delayed", [False, True])
@pytest.mark.parametrize("form", [list, tuple, np.array, lambda bag: list(np.array(bag))])
@pytest.mark.parametrize("bag", [["tea", "jam"], ["it's"], [b"tea"], ["tea"] * 2000, [1, 20], [3]], ids=lambda b: b[0])
def test_lists_that_became_strings_are_refused(look_up, bag, form, delayed):
    with pytest.raises(TypeError, match=CAUSE) as caught:
        look_up([form(bag), None, form([])], None if isinstance(bag[0], int) else ["tea", "jam"], delayed=delayed)
    assert len(str(caught.value)) < 600


@pytest.mark.parametrize("delayed", [False, True])
def test_lists_among_single_values_are_refused(look_up, delayed):
    with pytest.raises(TypeError, match=CAUSE):
        look_up(["tea", ["tea", "jam"]], ["tea", "jam"], delayed=delayed)


def hashed(frame, tmp_path):
    ek.save(ek.Engine([ek.Feature("k", TABLE, processors=[ek.processors.Hash(5)])]), tmp_path / "model")
    return np.concatenate(lookup_partitions(frame, tmp_path / "model").compute(scheduler="sync")["k_embedding"])


ROUTES = {
    "from pandas": lambda frame: dd.from_pandas(frame, 2),
    "renamed": lambda frame: dd.from_pandas(frame.rename(columns={"k": "j"}), 2).rename(columns={"j": "k"}),
    "delayed": lambda frame: dd.from_delayed([dask.delayed(frame)], meta=frame),
    "persisted": lambda frame: dd.from_pandas(frame, 2).persist(scheduler="sync"),
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("value", [7, -(2**63), Decimal(7), Decimal("1E+3"), 0.5, True, date(2024, 1, 2)], ids=repr)
def test_numbers_that_became_strings_are_not_hashed(tmp_path, route, value):
    frame = ROUTES[route](pd.DataFrame({"k": pd.Series([value, None, value], dtype=object)}))
    with pytest.raises(TypeError, match=r"column 'k' .* that Dask has turned into a string"):
        hashed(frame, tmp_path)


@pytest.mark.parametrize("value", [7, UUID(int=7), [7, 8], {"a": 1}], ids=repr)
def test_any_object_among_the_text_of_a_pandas_frame_is_refused(tmp_path, value):
    with pytest.raises(TypeError, match=r"column 'k' .* that Dask has turned into a string"):
        hashed(dd.from_pandas(pd.DataFrame({"k": ["tea", value]}), 1), tmp_path)


def test_text_of_digits_is_hashed(tmp_path):
    frame = pd.DataFrame({"k": pd.Series(["7", "12", None], dtype=object), "unread": [[1], [2], [3]]})
    frame.to_parquet(tmp_path / "in.parquet")
    frame.to_csv(tmp_path / "in.csv")
    for source in (
        dd.from_pandas(frame, 2),
        dd.read_parquet(tmp_path / "in.parquet"),
        dd.read_csv(tmp_path / "in.csv", dtype={"k": str}),
        ROUTES["delayed"](frame).astype({"k": pd.ArrowDtype(pa.string())}),
    ):
        assert hashed(source, tmp_path).tolist() == ek.load(tmp_path / "model").lookup(frame)[:, 0].tolist()


def test_text_in_brackets_is_text(look_up):
    for row, title in enumerate(TITLES, 1):
        assert look_up([title], TITLES).tolist() == [row]


def test_the_remedies_work(look_up):
    assert look_up([["tea", "jam"]], ["tea", "jam"], pd.ArrowDtype(pa.list_(pa.string()))).tolist() == [3]
    assert look_up(["['tea']"], ["['tea']"], pd.ArrowDtype(pa.string())).tolist() == [1]
    with dask.config.set({"dataframe.convert-string": False}):
        assert look_up([["tea", "jam"]], ["tea", "jam"]).tolist() == [3]


@pytest.mark.parametrize("route", ROUTES)
def test_lists_of_numbers_are_not_hashed(tmp_path, route):
    with pytest.raises(TypeError, match=CAUSE):
        hashed(ROUTES[route](pd.DataFrame({"k": [[1, 2], [3]]})), tmp_path)

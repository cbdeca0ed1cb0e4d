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


def test_lists_among_single_values_give_a_warning(look_up):
    with pytest.warns(UserWarning, match=CAUSE):
        look_up(["tea", ["tea", "jam"]], ["tea", "jam"])


@pytest.mark.filterwarnings("error::UserWarning")
def test_text_in_brackets_is_text(look_up):
    for row, title in enumerate(TITLES, 1):
        assert look_up([title], TITLES).tolist() == [row]


def test_the_remedies_work(look_up):
    assert look_up([["tea", "jam"]], ["tea", "jam"], pd.ArrowDtype(pa.list_(pa.string()))).tolist() == [3]
    assert look_up(["['tea']"], ["['tea']"], pd.ArrowDtype(pa.string())).tolist() == [1]
    with dask.config.set({"dataframe.convert-string": False}):
        assert look_up([["tea", "jam"]], ["tea", "jam"]).tolist() == [3]

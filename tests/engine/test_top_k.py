import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from example_plugins import SortedIds
from reference import T

import embedkit as ek
from embedkit.processors import Cross, Hash, Modulo, PositionWeighted, Remap, Truncate

TABLE, ONE, TWO = ek.Table("t", T[:, :1]), [1.0], [[1.0], [-1.0]]  # row r scores r + 1 against the query 1
TITLES = Remap(list("abcde"))


def engine_with(*processors, **options):
    return ek.Engine([ek.Feature("f", TABLE, processors=processors, **options)])


def best(engine, queries=ONE, **filters):
    return engine.top_k("f", queries, 3, **filters)[0].tolist()


class OnlyIdsOf:
    """It has the least that a plugin needs. Ids from 100 have rows 0 to 3, and all others get row 4."""

    table_rows = 5

    def __call__(self, batch):
        return batch.replace(ids=np.where((batch.ids >= 100) & (batch.ids < 104), batch.ids - 100, 4))

    def ids_of(self, rows):
        if (rows > 3).any():
            raise IndexError("that row has no id")
        return rows + 100


class WithMask(OnlyIdsOf):
    def row_mask(self):
        return np.arange(5) < 4


def test_a_plugin_with_rows_that_have_no_id_needs_a_row_mask():
    with pytest.raises(ValueError, match=r"OnlyIdsOf on feature 'f': ids_of: that row has no id; .* needs a row_mask"):
        best(engine_with(OnlyIdsOf()))


@pytest.mark.parametrize(
    ("engine", "expected"),
    [
        (engine_with(), [4, 3, 2]),
        (engine_with(padding_id=3), [4, 2, 1]),
        (engine_with(padding_id=-1), [4, 3, 2]),
        (engine_with(Truncate(0), TITLES, PositionWeighted([1]), pooling=None, length=1), ["e", "d", "c"]),
        (engine_with(TITLES, padding_id="d"), ["e", "c", "b"]),
        (engine_with(TITLES, padding_id=4), ["e", "d", "c"]),
        (engine_with(Remap(["a", "b"], unknown=4)), ["b", "a", None]),
        (engine_with(Remap(["a", "b", "<unknown>"], unknown=2)), ["b", "a", None]),
        (engine_with(Remap([2**64 - 1, 7, 9], [3, 0, 0])), [2**64 - 1, 7, None]),
        (engine_with(Remap([-1, 5], unknown="raise"), padding_id=0), [5, -1, None]),
        (engine_with(Remap(["x", "y"], [70, 80]), Remap([80, 60, 70])), ["x", "y", None]),
        (engine_with(Remap([])), [None] * 3),
        (engine_with(SortedIds([30, 10], np.array([1, 3]))), [10, 30, None]),
        (engine_with(WithMask()), [103, 102, 101]),
    ],
)
def test_only_rows_that_have_an_id_come_back(engine, expected):
    ids, scores = engine.top_k("f", ONE, 3)
    assert ids.tolist() == expected and (np.isinf(scores) == ids.mask).all()
    if expected[0] is not None:
        stranger = "?" if isinstance(expected[0], str) else 999
        assert best(engine, exclude=[expected[0], stranger])[:2] == expected[1:]
        assert best(engine, allow=[stranger, expected[1]]) == [expected[1], None, None]


BAGS = [["e", "?"], []]


@pytest.mark.parametrize(
    "exclude",
    [
        BAGS,
        ["e", None],
        [{"e"}, set()],
        ek.Batch.from_lists({"seen": BAGS}),
        pa.array(BAGS),
        pl.Series(BAGS),
        pd.Series(BAGS),
        np.ma.masked_equal(np.array([["e", "-"], ["-", "-"]], object), "-"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_forms_of_exclude(exclude):
    assert best(engine_with(TITLES), TWO, exclude=exclude) == [["d", "c", "b"], ["a", "b", "c"]]


@pytest.mark.parametrize("form", [list, set, np.array, pa.array, pl.Series, pd.Series, lambda ids: [ids]])
def test_forms_of_one_list(form):
    assert best(engine_with(TITLES), allow=form(["a", "d"])) == ["d", "a", None]
    assert best(engine_with(TITLES), exclude=form(["a", "d"])) == ["e", "c", "b"]


def test_an_earlier_result_gives_the_next_page():
    engine = engine_with(Remap([0, 10, 20, 30]))
    for queries, expected in [(ONE, [0, None, None]), (TWO, [[0, None, None], [30, None, None]])]:
        assert best(engine, queries, exclude=engine.top_k("f", queries, 3)[0]) == expected
    assert best(engine, exclude=engine.top_k("f", ONE, 2, allow=[30])[0]) == [20, 10, 0]
    assert best(engine, allow=[]) == [None] * 3 and best(engine, exclude=[]) == [30, 20, 10]


@pytest.mark.parametrize("metric", ["dot", "cosine", "l2"])
def test_it_has_the_scores_of_the_search_in_rows(rng, metric):
    table, queries = ek.Table.random("t", 300, 20, std=1, format="int8"), rng.normal(size=(40, 20))
    engine = ek.Engine([ek.Feature("f", table, processors=[Remap(np.arange(300) * 7)])])
    (ids, scores), (rows, expected) = (
        engine.top_k("f", queries, 9, metric=metric),
        ek.top_k(table, queries, 9, metric=metric),
    )
    assert (ids == rows * 7).all() and scores.tobytes() == expected.tobytes()


@pytest.mark.parametrize(
    ("engine", "arguments", "message"),
    [
        (engine_with(Hash(5)), {}, "feature 'f': its ids cannot be recovered from its rows, because Hash"),
        (engine_with(TITLES, Modulo(5)), {}, "because Modulo"),
        (engine_with(Cross(5), key=("a", "b")), {}, "reads several keys"),
        (engine_with(TITLES), {"exclude": [[1], [2]]}, "'exclude' holds integers"),
        (engine_with(), {"allow": ["a"]}, "'allow' holds text"),
        (engine_with(TITLES), {"exclude": [["a"]]}, "1 bags, but there are 2 queries"),
        (engine_with(TITLES), {"exclude": "ab"}, "not one str"),
        (engine_with(TITLES), {"allow": [["a", "b"], ["c"], []]}, "allow has 3 bags"),
        (engine_with(TITLES), {"allow": np.ones(5, bool)}, "not booleans"),
        (engine_with(), {"allow": [True] * 5}, "bool"),
        (engine_with(), {"exclude": engine_with().prepare({"f": [1, 2]})}, "prepared batch"),
        (engine_with(), {"queries": [[np.nan]]}, "must be finite"),
        (engine_with(), {"queries": [[1.0, 2.0]]}, "must have shape"),
    ],
)
def test_bad_searches(engine, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        best(engine, **{"queries": TWO} | arguments)


@pytest.mark.parametrize(
    ("name", "method", "error"),
    [
        ("ids_of", lambda self, rows: {}[3], KeyError),
        ("ids_of", lambda self: None, TypeError),
        ("ids_of", lambda self, rows: rows + 0.5, TypeError),
        ("row_mask", lambda self, extra: None, TypeError),
    ],
)
def test_an_error_in_a_plugins_member_names_both(name, method, error):
    with pytest.raises(error, match=f"processor Broken on feature 'f': {name}"):
        best(engine_with(type("Broken", (OnlyIdsOf,), {name: method})()))


def test_an_unknown_user_gets_nothing():
    engine = engine_with(TITLES)
    queries = engine.lookup({"f": ["?", "a"]})
    for metric in ("dot", "cosine"):
        ids, scores = engine.top_k("f", queries, 2, metric=metric)
        assert ids.mask.tolist() == [[True] * 2, [False] * 2] and (scores[0] == -np.inf).all()
    assert ek.training.ranking_metrics(engine.top_k("f", queries, 2), [["a"], ["e"]])["hit_rate"] == 0.5
    assert best(engine, [0.0]) == [None] * 3 and engine.top_k("f", [0.0], 1, metric="l2")[0].tolist() == ["a"]


@pytest.mark.parametrize("ids", [None, [7, 0], [7, 0, -1, -2], [7, 0, 2**64 - 1], ["g", ""]])
def test_what_lies_under_the_mask_is_no_id(ids):
    engine, ids = engine_with(*([Remap(ids)] if ids else [])), ids or list(range(5))
    found = engine.top_k("f", [ONE], 2, allow=ids[:1])[0]
    for plain in np.asarray(found), np.vstack([found]), found.filled():
        first, left_over = np.asarray(plain)[0].tolist()
        assert first == ids[0] and left_over not in ids


@pytest.mark.parametrize(
    "form", [list, pa.array, pl.Series, pd.Series, np.array, lambda bags: [set(bag) for bag in bags]]
)
def test_each_query_may_have_its_own_allow(form):
    engine, allow = engine_with(TITLES), form([["a"], ["c"], ["d"]])
    assert best(engine, [ONE] * 3, allow=allow, exclude=[[], [], ["d"]]) == [
        ["a", None, None],
        ["c", None, None],
        [None] * 3,
    ]
    with pytest.raises(ValueError, match="allow has 3 bags, but there are 2 queries"):
        best(engine, TWO, allow=allow)


@pytest.mark.parametrize("form", [np.array, lambda flags: np.array(flags, float), list])
def test_a_matrix_of_zeros_and_ones_is_not_read_as_ids(form):
    flags = form([[0, 0, 0, 1, 1], [1, 0, 0, 0, 0]])
    for use in (
        lambda: ek.top_k(TABLE, TWO, 2, exclude=flags),
        lambda: best(engine_with(), TWO, exclude=flags),
        lambda: best(engine_with(), TWO, allow=flags),
        lambda: ek.training.ranking_metrics([[4], [1]], flags),
    ):
        with pytest.raises(TypeError, match=r"only zeros and ones.*booleans"):
            use()
    assert ek.training.ranking_metrics([[4], [1]], np.array(flags, bool))["recall"] == 0.25

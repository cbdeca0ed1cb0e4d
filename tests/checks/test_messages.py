"""Errors and warnings stay short, and a refused call keeps nothing alive."""

import gc
import weakref

import numpy as np
import pytest
from screens import fits_a_screen

import embedkit as ek
from embedkit._checks.errors import RowError, blaming, context_of
from embedkit.processors import Hash

LONG = "x" * 100_000


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("kind", [ValueError, TypeError, KeyError, lambda cause: RowError(1, cause)])
def test_a_blamed_error_frees_its_frames(no_collector, kind):
    def refuse(array):
        with blaming("outer"), blaming("inner"):
            raise kind("wrong")

    array = np.zeros(1)
    alive = weakref.ref(array)
    try:
        refuse(array)
    except Exception:
        del array
    assert alive() is None


def test_a_refused_update_frees_the_old_tables(no_collector):
    rows = np.ones((5, 4), np.float32)
    alive, engine = weakref.ref(rows), ek.Engine([ek.Feature("a", ek.Table("t", rows))])
    try:
        engine.updated("a", [0], np.full((1, 4), np.nan))
    except ValueError:
        del engine, rows
    assert alive() is None


@pytest.mark.parametrize("middle", [LONG, "\n" * 500], ids=["long", "tall"])
@pytest.mark.parametrize("kind", [ValueError, RuntimeError])
def test_blaming_keeps_both_ends_of_a_long_message(middle, kind):
    with pytest.raises(kind) as caught, blaming(f"file {LONG}"), blaming(f"table {LONG}"):
        raise kind(f"the cause{middle}the advice")
    message = str(caught.value)
    assert fits_a_screen(message) and message.endswith("the advice")
    assert context_of(caught.value).cause.startswith("the cause")
    assert all(map(fits_a_screen, getattr(caught.value, "__notes__", [])))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: ek.Batch(["a"], [10**5000], [0, 1]), "an integer of 16,610 bits"),
        (lambda: ek.Batch(["a"], np.array([LONG], object), [0, 1]), "pass integers"),
        (lambda: ek.Batch(["a"], np.zeros(1, [(LONG, "i4")]), [0, 1]), "must be integers"),
        (lambda: ek.Batch([LONG, LONG], [], [0]), "repeats"),
        (lambda: Hash(-(10**5000)), "a negative integer"),
        (lambda: Hash([LONG] * 1000), "must be an integer"),
    ],
)
def test_large_input_gives_a_short_error(call, cause):
    with pytest.raises((ValueError, TypeError), match=cause) as caught:
        call()
    assert fits_a_screen(str(caught.value))

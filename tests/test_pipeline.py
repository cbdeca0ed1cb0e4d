import itertools
import queue
import subprocess
import sys
import threading
from functools import partial
from types import SimpleNamespace

import pytest
from threadpoolctl import threadpool_limits

from embedkit._native.runtime.threads import default_threads
from embedkit._system import read_ahead
from embedkit.pipeline import Call, Constant, Pipeline, record


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """On a busy machine, a thread that is not blocked at all may outlast the usual short wait."""
    monkeypatch.setattr(read_ahead, "SOURCE_WAIT_SECONDS", 30)


def background_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("embedkit")]


def test_arguments_derive_from_each_record():
    records = [SimpleNamespace(fields={"n": n, "text": "ab"}) for n in range(5)]
    fields, shared = record.attribute("fields"), [1]
    call = Call(
        lambda *args, **kwargs: (args, kwargs), fields["n"].apply(str), [fields["n"], {"t": (fields["text"], 1.0)}], k=1
    )
    results = list(Pipeline(records, {"call": call, "same": Constant(shared), "true": Constant(True)}))
    assert [source for source, _ in results] == records
    assert results[3][1] == {"call": (("3", [3, {"t": ("ab", 1.0)}]), {"k": 1}), "same": [1], "true": True}
    assert results[3][1]["same"] is shared and results[3][1]["true"] is True


def test_a_shared_step_runs_once_for_each_record_in_the_background():
    class Parser:
        def parse(self, value):
            calls.append((value, threading.current_thread() is threading.main_thread()))
            return value * 2

    calls, parser = [], Parser()
    outputs = [Call(str, record[0].apply(parser.parse)), Call(float, Call(parser.parse, record[0]))]
    assert [result for _, result in Pipeline([[1], [2]], outputs)] == [["2", 2.0], ["4", 4.0]]
    assert calls == [(1, False), (2, False)]


@pytest.mark.parametrize("depth", [1, 3])
def test_it_runs_ahead_by_depth_and_leaves_no_thread(depth):
    pulled, ahead = [], threading.Event()

    def records():
        for n in itertools.count():
            pulled.append(n)
            if n == depth:
                ahead.set()
            yield n

    pipeline = Pipeline(records(), record, depth=depth)
    for _ in pipeline:
        assert ahead.wait(30)
        break
    assert pulled == list(range(depth + 1)) and not background_threads()


def broken_source():
    yield from [{"a": "1"}, {"a": "2"}]
    raise OSError("the source broke")


@pytest.mark.parametrize(
    ("records", "error", "message"),
    [
        ([{"a": "1"}, {"a": "2"}, {"a": "x"}, {"a": "4"}], ValueError, r"record 2, at int\(record\['a'\]\): invalid"),
        ([{"a": "1"}, {"a": "2"}, {}], KeyError, r"record 2, at record\['a'\]"),
        (broken_source(), OSError, "the source broke"),
    ],
)
def test_an_error_reaches_the_caller_at_its_record(records, error, message):
    seen = []
    with pytest.raises(error, match=message):
        for _, value in Pipeline(records, record["a"].apply(int), depth=4):
            seen.append(value)
    assert seen == [1, 2] and not background_threads()


def test_stop_iteration_in_a_step_does_not_end_the_loop_quietly():
    with pytest.raises(RuntimeError):
        list(Pipeline([iter([])], record.apply(next)))


def test_equal_steps_give_one_draw_and_distinct_functions_two():
    counter = itertools.count()

    def draw(_):
        return next(counter)

    steps = [Call(draw, record), Call(draw, record), Call(partial(draw), record), Call(partial(draw), record)]
    assert list(Pipeline([None], steps)) == [(None, [0, 0, 1, 2])]


def test_dicts_whose_keys_are_equal_but_not_alike_stay_apart():
    assert repr(list(Pipeline([5], [{1: record}, {True: record}]))) == "[(5, [{1: 5}, {True: 5}])]"


def test_reuse_through_many_levels_costs_one_call_for_each():
    def add(left, right):
        calls.append(left)
        return left + right

    calls, first, second, nested = [], record, record, record
    for _ in range(60):
        first, second, nested = Call(add, first, first), Call(add, second, second), [nested, nested]
    [(_, (*sums, lists))] = Pipeline([1], [first, second, nested])
    assert sums == [2**60, 2**60] and len(calls) == 60 and lists[0] is lists[1]
    assert len(repr(first)) < 250 and repr(first).startswith("add(add(")


def test_a_long_chain_runs_and_its_error_is_short():
    step = record
    for _ in range(5000):
        step = step.apply(abs)
    assert list(Pipeline([-3], step)) == [(-3, 3)]
    with pytest.raises(TypeError, match=r"record 0, at len\(abs\(") as caught:
        list(Pipeline([-3], step.apply(len)))
    assert len(str(caught.value)) < 300


def test_the_thread_follows_the_callers_thread_limit():
    pipeline = Pipeline(range(3), Call(lambda _: default_threads(), record))
    with threadpool_limits(1, "openmp"):
        assert [count for _, count in pipeline] == [1] * 3
    assert [count for _, count in pipeline] == [default_threads()] * 3


def test_a_thread_left_in_its_source_runs_no_more_steps(monkeypatch):
    def records():
        yield "first"
        idle.set()
        yield from iter(source.get, None)

    monkeypatch.setattr(read_ahead, "SOURCE_WAIT_SECONDS", 0)
    source, idle, seen = queue.Queue(), threading.Event(), []
    for _ in Pipeline(records(), record.apply(seen.append)):
        assert idle.wait(30)
        break
    [thread] = background_threads()
    source.put("late")
    thread.join(30)
    assert seen == ["first"] and not thread.is_alive()


def test_nothing_that_blocks_holds_up_leaving_or_exit(python):
    code = """
    import queue, signal, sys, threading
    from embedkit._system import read_ahead
    from embedkit.pipeline import Pipeline, record
    signal.alarm(60)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    read_ahead.STEP_WAIT_SECONDS = 120
    idle = threading.Semaphore(0)

    def block():
        idle.release()
        queue.Queue().get()

    def records():
        yield 1
        block()

    def interrupt():
        idle.acquire()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    for _ in Pipeline(records(), record):
        idle.acquire()
        break
    try:
        for _ in Pipeline(records(), record):
            idle.acquire()
            raise KeyError
    except KeyError:
        print("raised")
    try:
        for _ in Pipeline(records(), record):
            threading.Timer(0.05, interrupt).start()
    except KeyboardInterrupt:
        print("interrupted")
    still_open = iter(Pipeline(records(), record))
    next(still_open), idle.acquire()
    for _ in Pipeline(records(), record):
        idle.acquire()
        sys.exit()
    """
    assert python(code).split() == ["raised", "interrupted"]


@pytest.mark.slow
def test_exit_is_clean_while_the_thread_waits_for_standard_input():
    code = "import sys; from embedkit.pipeline import *; next(iter(Pipeline(sys.stdin.buffer, record)))"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, bufsize=0) as process:
        process.stdin.write(b"one line, and then nothing\n")
        assert process.wait(60) == 0

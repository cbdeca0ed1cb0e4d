import itertools
import threading
from types import SimpleNamespace

import pytest

from embedkit.pipeline import Call, Constant, Pipeline, record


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

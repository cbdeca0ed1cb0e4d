"""Whatever interrupts a change finds all of it or none, and no lock stays held."""

import copy
import io
import os
import pickle
import signal
import sys
import threading
from functools import partial

import numpy as np
import pytest
from live_models import EVERYONE, answers, contents, learn, live_trainer

import embedkit as ek
from embedkit.training import SGD, Trainer
from embedkit.training.run_arrays import all_arrays, stage_restore
from embedkit.training.trainer import run_of

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning"),
    pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning"),  # an interrupt inside a finalizer
    pytest.mark.usefixtures("example_plugins"),
]
NEW = {"user": ["cy", "dee", "ann"], "item": [3, 3, 1], "tag": ["x", "z", "y"]}
OLD = {"user": ["ann"], "item": [1], "tag": ["x"]}


def stepping(folder):
    trainer = live_trainer()
    return trainer, partial(trainer.step, trainer.engine.prepare(OLD), np.ones((1, 13)))


def admitting(folder):
    return (trainer := live_trainer()), partial(trainer.prepare, NEW)


def assigning(folder):
    return (trainer := live_trainer()), partial(trainer.assign, "tag", ["z", "x"], np.ones((2, 4)))


def forgetting(folder):
    return (trainer := live_trainer()), partial(trainer.forget, "user", ["ann"])


def expiring(folder):
    return (trainer := live_trainer()), partial(trainer.expire, 1)


def applying(folder):
    """The first delta of a mapped model: some tables grow, and the others become writable."""
    if not (folder / "delta").exists():
        ek.save((source := live_trainer()).engine, folder / "base")
        since = source.engine.version
        learn(source, NEW)
        source.save_delta(folder / "delta", since)
    served = ek.load(folder / "base", mmap=True)
    answers(served)
    return Trainer(served, None), partial(served.apply, folder / "delta")


def restoring(folder):
    """What `load_state_dict` does."""
    learn(source := live_trainer(), NEW)
    run = run_of(trainer := live_trainer())
    return trainer, partial(run.model.change, partial(stage_restore, run, all_arrays(run_of(source))))


KINDS = pytest.mark.parametrize("kind", [stepping, admitting, assigning, forgetting, expiring, applying, restoring])


def at_points(function, visit):
    """Call `visit(number)` at each line of embedkit's Python that `function` runs, the first time that it does.

    So are entering a function and leaving it, and a line whose `with` block ends. Returns how many points there were.
    """
    visited, previous, package = set(), {}, os.path.dirname(ek.__file__)

    def trace(frame, event, argument):
        if not frame.f_code.co_filename.startswith(package):
            return None
        point = frame.f_code, previous.get(frame.f_code), frame.f_lineno, event
        previous[frame.f_code] = None if event == "return" else frame.f_lineno
        if event != "exception" and point not in visited:
            visited.add(point)
            visit(len(visited))
        return trace

    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(None)
    return len(visited)


def started(kind, folder):
    trainer, change = kind(folder)
    contents(trainer)  # this makes the record of use, which a server would otherwise lack
    return trainer, change


def outcomes(kind, folder):
    kind(folder)[1]()  # the first call imports modules and fills caches
    trainer, change = kind(folder)
    before, points = contents(trainer), at_points(change, lambda _: None)
    assert contents(trainer) != before
    return before, contents(trainer), points


def in_another_thread(function):
    (thread := threading.Thread(target=function, daemon=True)).start()
    thread.join(30)
    assert not thread.is_alive(), "a lock is still held"


def interrupt_at(kind, folder, stride):
    before, after, points = outcomes(kind, folder)
    seen = set()
    for point in [
        *range(1 + np.random.default_rng(0).integers(stride), points, stride),
        *range(points - 9, points + 1),
    ]:
        trainer, change = started(kind, folder)

        def interrupt(number, point=point):
            if number == point:
                raise KeyboardInterrupt

        try:
            at_points(change, interrupt)
        except KeyboardInterrupt:
            in_another_thread(trainer.discard)
        seen.add(is_done := contents(trainer) == after)
        if not is_done:
            assert contents(trainer) == before, f"point {point} left half a change"
            in_another_thread(change)
            assert contents(trainer) == after, f"point {point} spoilt the next try"
    assert seen == {False, True}


def fork_at(kind, folder, stride):
    before, after, _ = outcomes(kind, folder)
    (trainer, change), codes = started(kind, folder), []

    def look():
        """A thread of its own shows what a child of another thread would find, such as a lock that is held."""
        if not (child := os.fork()):
            code = 2
            try:
                signal.alarm(60)
                if (code := [after, before].index(contents(trainer))) == 1 and len(codes) % 10 == 0:
                    change()
                    code = 1 if contents(trainer) == after else 3
            finally:
                os._exit(code)
        codes.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))

    at_points(change, lambda number: number % stride or in_another_thread(look))
    in_another_thread(look)
    assert set(codes) == {0, 1} and contents(trainer) == after


@KINDS
def test_ctrl_c_finds_all_of_a_change_or_none(kind, tmp_path):
    interrupt_at(kind, tmp_path, 41)


@KINDS
def test_a_fork_finds_all_of_a_change_or_none(kind, tmp_path):
    fork_at(kind, tmp_path, 83)


@pytest.mark.slow
@KINDS
def test_so_does_ctrl_c_at_every_point(kind, tmp_path):
    interrupt_at(kind, tmp_path, 1)


@pytest.mark.slow
@KINDS
def test_so_does_a_fork_at_every_point(kind, tmp_path):
    fork_at(kind, tmp_path, 1)


def test_steps_that_a_timer_interrupts_leave_no_lock_and_no_half_step():
    table = ek.Table("t", np.zeros((2000, 64)))
    trainer, batch = Trainer(ek.Engine([ek.Feature("k", table)]), SGD(1)), {"k": np.arange(2000)}

    def interrupt(*_):
        trainer.discard()
        raise KeyboardInterrupt

    previous = signal.signal(signal.SIGALRM, interrupt)
    try:
        for delay in np.random.default_rng(0).uniform(1e-4, 1e-3, 300):
            try:
                signal.setitimer(signal.ITIMER_REAL, delay)
                while True:
                    trainer.step(batch, np.full((2000, 64), -1, np.float32))
            except KeyboardInterrupt:
                trainer.discard()
                assert (table.data == trainer.steps).all()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    in_another_thread(partial(trainer.step, batch, np.zeros((2000, 64))))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda engine: pickle.loads(pickle.dumps(engine))])
def test_a_copy_made_during_a_delta_is_of_one_version(duplicate, tmp_path):
    def served_and_delta():
        trainer, apply = applying(tmp_path)
        return trainer.engine, apply

    served, apply = served_and_delta()
    versions, points = {served.version: answers(served)}, at_points(partial(duplicate, served), lambda _: None)
    apply()
    versions[served.version], seen = answers(served), set()
    for point in range(1, points, max(1, points // 40)):
        (served, apply), copies, appliers = served_and_delta(), [], []

        def overtake(number, point=point, apply=apply, appliers=appliers):
            if number == point:
                appliers.append(threading.Thread(target=apply))
                appliers[0].start()
                appliers[0].join(0.02)  # it has to wait if the copy holds the lock just now

        at_points(lambda served=served, copies=copies: copies.append(duplicate(served)), overtake)
        assert answers(copies[0]) == versions[copies[0].version]
        seen.add(copies[0].version)
        for applier in appliers:
            applier.join()
    assert len(seen) == 2


def test_a_trainer_that_is_pickled_while_it_grows_is_whole():
    trainer = live_trainer()

    class Overtaken(pickle.Pickler):
        def reducer_override(self, thing):
            if isinstance(thing, ek.Table) and thing.name == "biases" and trainer.steps == 1:
                learn(trainer, NEW)
            return NotImplemented

    Overtaken(file := io.BytesIO()).dump(trainer)
    resumed = pickle.loads(file.getvalue())
    assert contents(resumed) == contents(trainer) and resumed.engine.version == trainer.engine.version
    for its in (trainer, resumed):
        learn(its, EVERYONE)
    assert contents(resumed) == contents(trainer)


def test_a_listener_hears_of_every_row_that_changes():
    trainer, heard = live_trainer(track_changes=False), []

    class Listener:
        def stage(self, change):
            return [partial(heard.append, {name: sorted(set(rows.tolist())) for name, rows in change.rows().items()})]

    run_of(trainer).model.listen(listener := Listener())
    trainer.step(trainer.engine.select("tag").prepare({"tag": ["y"]}), np.ones((1, 4)))
    trainer.assign("user", ["cy"], np.ones((1, 4)))
    trainer.forget("item", [2])
    assert heard == [{"tags": [1]}, {"users": [2], "biases": [2]}, {"items": [1]}] and listener

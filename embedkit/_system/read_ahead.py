"""A background thread that prepares records, and that its caller can always walk away from."""

import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from queue import SimpleQueue
from typing import Any

from .._native.runtime.threads import fork_depth, set_thread_limit, thread_limit

SOURCE_WAIT_SECONDS = 0.1  # a source that is slower than this may be idle for good
STEP_WAIT_SECONDS = 5.0  # a step may still write to the caller's arrays, so it is worth a longer wait


class ReadAhead:
    """Gives `(record, prepare(record, its number))` in order. Each `ask` lets the thread read one more record.

    The thread is a daemon, and not an executor's: Python waits for those at exit, however long they block.
    """

    def __init__(self, records: Iterable[Any], prepare: Callable[[Any, int], Any]) -> None:
        self._requests: SimpleQueue[int] = SimpleQueue()  # each is the caller's thread limit
        self._results: SimpleQueue[tuple[Any, Any] | BaseException | None] = SimpleQueue()
        self._stopped = self._in_step = self._interrupted = False
        self._fork_depth = fork_depth()
        # At exit Python frees sys.stdin, which closes its buffer, and aborts if a thread is still reading that.
        self._kept_alive = sys.__stdin__
        prepared = self._prepared(records, prepare)
        self._thread = threading.Thread(target=self._run, args=(prepared,), name="embedkit-pipeline", daemon=True)
        self._thread.start()

    def _prepared(self, records: Iterable[Any], prepare: Callable[[Any, int], Any]) -> Iterator[tuple[Any, Any]]:
        # In a generator, a step's StopIteration becomes an error and cannot pass for the end of the records.
        for number, record in enumerate(records):
            self._in_step = True  # set before the check, so that `stop` sees this flag or we see `_stopped`
            if self._stopped:
                return
            outputs = prepare(record, number)
            self._in_step = False
            yield record, outputs

    def _run(self, prepared: Iterator[tuple[Any, Any]]) -> None:
        while True:
            limit = self._requests.get()
            if self._stopped:
                return
            set_thread_limit(limit)
            try:
                self._results.put(next(prepared, None))
            except BaseException as error:
                self._results.put(error)

    def ask(self) -> None:
        self._requests.put(thread_limit())

    def take(self) -> tuple[Any, Any] | None:
        """The next result that was asked for, or None after the last record."""
        if fork_depth() != self._fork_depth:
            raise RuntimeError("a loop over a Pipeline cannot go on in a forked child; start a new loop there")
        try:
            result = self._results.get()
        except BaseException:  # from a signal handler, such as Ctrl-C's
            self._interrupted = True
            raise
        if isinstance(result, BaseException):
            try:
                raise result
            finally:
                del result  # or this frame and the error's traceback would keep each other alive
        return result

    def stop(self) -> None:
        """End the thread. One that stays blocked is left behind, and ends when its source or step returns."""
        # The garbage collector may close an abandoned loop in a forked child, or on the thread itself.
        if fork_depth() != self._fork_depth:
            return
        self._stopped = True
        self.ask()
        if threading.current_thread() is not self._thread:
            self._thread.join(STEP_WAIT_SECONDS if self._in_step and not self._interrupted else SOURCE_WAIT_SECONDS)

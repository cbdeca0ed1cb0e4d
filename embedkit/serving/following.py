"""Keeps a served model up to date with its file, its folder of deltas and its folder of filters."""

import math
import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from threading import Thread
from typing import NamedTuple
from weakref import ref

from .._checks.errors import blaming
from .._system.files import StrPath
from .._system.text import printable
from ..containers.container import Container
from ..engine.engine import model_of
from ..readers.id_files import read_ids
from ..storage.delta_folder import finished_files_in, version_after
from ..storage.model import load
from ..storage.reader import ModelFile
from .answers import Served, log
from .metrics import Metrics
from .options import Options

POLL_SECONDS, RETRY_SECONDS = 0.25, 2.0
_SUFFIXES = re.compile(r"(\.(txt|csv|tsv|parquet|gz|bz2|zst))*$", re.IGNORECASE)


def _stamp(path: StrPath) -> tuple[int, ...]:
    """It changes whenever the file does."""
    try:
        status = os.stat(path)
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class _Outcome(NamedTuple):
    stamp: object
    cause: str | None = None  # of a refusal
    next_try: float = math.inf


class _Attempts:
    """What became of each file of one kind, so that it is read again only when that could end otherwise."""

    def __init__(self, logs_causes: bool = True) -> None:
        self.outcomes, self._logs_causes = dict[str, _Outcome](), logs_causes

    def attempt(self, path: str, stamp: object, action: Callable[[], object]) -> bool:
        """Returns whether the action was run, and went well."""
        last = self.outcomes.get(path)
        if last is not None and last.stamp == stamp and time.monotonic() < last.next_try:
            return False
        try:
            action()
        except Exception as error:
            # A fault in the file lasts until the file changes. Any other, such as a disk's, may pass.
            wait = math.inf if isinstance(error, ValueError | TypeError) else RETRY_SECONDS
            self.outcomes[path] = _Outcome(stamp, printable(str(error) or repr(error)), time.monotonic() + wait)
            if last is None or last.cause != self.outcomes[path].cause:
                cause = self.outcomes[path].cause if self._logs_causes else "/model has the cause"
                log.warning("%s is not in use, and will be tried again: %s", printable(path), cause)
            return False
        self.outcomes[path] = _Outcome(stamp)
        return True

    def files_in(self, folder: StrPath | None) -> list[str] | None:
        """None if there is no folder, or it cannot be read now. What has left the folder is forgotten."""
        paths = list[str]()
        if folder is None or not self.attempt(
            name := os.fspath(folder), object(), lambda: paths.extend(finished_files_in(name))
        ):
            return None
        self.outcomes = {path: self.outcomes[path] for path in paths if path in self.outcomes}
        return paths

    def refused(self) -> dict[str, str]:
        outcomes = self.outcomes.copy().items()
        return {printable(os.path.basename(os.path.normpath(path))): its.cause for path, its in outcomes if its.cause}


class _Following:
    """One load of the model file, and what has been read for it from the two folders."""

    def __init__(self, options: Options, metrics: Metrics, earlier: Served | None) -> None:
        self._options, self.newest = options, os.path.getmtime(options.path)
        self.served = Served(load(options.path, mmap=options.mmap, verify=True, threads=1), options, metrics)
        # An error in a file of ids may quote one.
        self.deltas, self.filters, self._last_seen = _Attempts(), _Attempts(logs_causes=False), dict[str, object]()
        if earlier is not None:
            if lost := earlier.routes.keys() - self.served.routes.keys():
                raise ValueError(f"it is another kind of model, without {min(lost)}; restart the server to serve it")
            for name, named in earlier.filters.items():  # these stay if their files cannot be read just now
                with suppress(TypeError):
                    self.served.set_filter(name, named.ids)
        self.take_deltas()
        self.read_filters(at_once=True)

    def _take_delta(self, path: str) -> None:
        if not model_of(engine := self.served.engine).version.settle().includes(str(version_after(path))):
            engine.apply(path)
        self.newest = max(self.newest, os.path.getmtime(path))

    def _is_foreign(self, path: str) -> bool:
        with suppress(OSError, ValueError):
            return not version_after(path).is_related_to(model_of(self.served.engine).version.settle())
        return False

    def take_deltas(self) -> None:
        """A delta that did not fit is tried again after each one that did, since that may have closed a gap."""
        paths, gained = self.deltas.files_in(self._options.deltas) or [], True
        while gained:
            version = self.served.engine.version
            for path in paths:
                self.deltas.attempt(path, _stamp(path), partial(self._take_delta, path))
            if gained := self.served.engine.version != version:
                for path, outcome in self.deltas.outcomes.items():
                    if outcome.cause and not self._is_foreign(path):
                        self.deltas.outcomes[path] = outcome._replace(next_try=0)

    def _read_filter(self, name: str, path: str, namesakes: list[str]) -> None:
        if namesakes:
            raise ValueError(f"{namesakes[0]} is for the same filter")
        (items,) = self.served.engine.select(str(self.served.items)).features
        self.served.set_filter(name, frozenset(read_ids(path, items)))

    def read_filters(self, at_once: bool = False) -> None:
        """Half a list of ids looks like a whole one, so a file is read only once it has stopped changing."""
        if (paths := self.filters.files_in(self._options.filters)) is None:
            return
        by_name, stamps = dict[str, list[str]](), {path: _stamp(path) for path in paths}
        for path in paths:
            by_name.setdefault(_SUFFIXES.sub("", os.path.basename(path), count=1), []).append(path)
        self.served.filters = {name: its for name, its in self.served.filters.items() if name in by_name}
        for name, (path, *others) in by_name.items():
            if at_once or stamps[path] == self._last_seen.get(path):
                self.filters.attempt(path, (stamps[path], others), partial(self._read_filter, name, path, others))
        self._last_seen = dict(stamps)

    def has_reached(self, path: str) -> bool:
        """Whether the file holds what is served already, as after `embedkit update` with a delta."""
        with blaming(path, ValueError):
            file, engine = ModelFile(Container(path)), self.served.engine
            formats = {name: table.format for name, table in engine.tables.items()}
            if str(file.version) != engine.version or {name: its.format for name, its in file.specs.items()} != formats:
                return False
            file.container.file.verify()
        return True


class Follower:
    """`served` is always a whole model that has caught up. Making a follower raises if the first cannot be loaded."""

    def __init__(self, options: Options) -> None:
        for folder in (options.deltas, options.filters):
            if folder is not None and not os.path.isdir(folder):
                raise ValueError(f"there is no folder {os.fspath(folder)}")
        self._options, self.metrics, self._model = options, Metrics(), _Attempts()
        self._model.outcomes[options.path] = _Outcome(_stamp(options.path))
        self._current, self._process = _Following(options, self.metrics, None), 0

    @property
    def served(self) -> Served:
        return self._current.served

    def refused(self) -> dict[str, dict[str, str]]:
        kinds = {"model": self._model, "deltas": self._current.deltas, "filters": self._current.filters}
        return {kind: its.refused() for kind, its in kinds.items()}

    def _load_again(self) -> None:
        # A mapped file that was written over must be let go, even if it has the same model again.
        if self._options.mmap or not self._current.has_reached(self._options.path):
            earlier, self._current = self.served, _Following(self._options, self.metrics, self.served)
            self.metrics.count_ids(earlier.engine)
            log.info("Loaded %s again, and is at version %s", printable(self._options.path), self.served.engine.version)

    def catch_up(self) -> None:
        stamp = _stamp(self._options.path)  # before the deltas, among which is then the one that led to this file
        self._current.take_deltas()
        self._current.read_filters()
        self._model.attempt(self._options.path, stamp, self._load_again)
        self.publish()

    def publish(self) -> None:
        self.metrics.count_ids(self.served.engine)
        self.metrics.set_files(time.time() - self._current.newest, self.refused())

    def start(self) -> None:
        """Follow from now on, for as long as this object lives. A forked child needs a thread of its own."""
        if self._process != os.getpid():
            self._process = os.getpid()
            Thread(target=_follow, args=(ref(self),), name="embedkit-follower", daemon=True).start()


def _follow(reference: "ref[Follower]") -> None:
    while (follower := reference()) is not None:
        try:
            follower.catch_up()
        except Exception as error:
            log.error("Following the files has failed with %s, and will be tried again", type(error).__name__)
        del follower
        time.sleep(POLL_SECONDS)

"""The one owner of a model's changing state: its rows, its vocabularies, its learned parameters and its version.

`Engine`, `Trainer`, storage and interop all go through a `Model`:

    to read it between two changes       with model.lock: ...
    to read it without waiting           model.gate.read(function), which sees whole deltas and admissions
    to change it                         with model.changing(tables): ...; model.commit(actions, changed)
    to make a related model              model.derive(features)

Related models share their unchanged tables. When one of them is about to change such a table, it is copied, and the
oldest of them keeps the original, which may be the user's own array.
"""

import gc
import os
import threading
import weakref
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from operator import setitem
from typing import Any, NamedTuple, cast

import numpy as np

from .._checks import require
from .._checks.brevity import shown
from .._checks.coerce import Array
from .._checks.names import listing
from .._native.drivers.backward import run_together
from .._native.runtime.forks import PerProcess
from .._native.runtime.threads import check_threads
from .._system.ranks import Ranks, ranks_of
from ..plugins.members import parameters_of
from ..plugins.protocols import Backend
from ..plugins.registry import registry
from ..tables.table import Table, spread_of, writable_copy
from .chains import check_chains
from .feature import Feature, changed, tables_of
from .learning import note_changed_parameters, with_own_state
from .live import each_once, find_live
from .preparation import Recipe
from .request import Counts, Gate
from .versions import Action, Tracker, Version, VersionCell
from .view import Context, View

PARAMETERS = "parameters"  # the name under which the learned parameters are tracked, all as one row
KEPT_VIEWS = 16  # a server may select the same few sets of features for every request


class Options(NamedTuple):
    """`Engine`'s keyword arguments."""

    backend: str | Backend = "cpu"
    bad_ids: str = "raise"
    threads: int | None = None


class Notes(NamedTuple):
    """What a model carries beside its features, in files, pickles and related models."""

    metadata: Mapping[str, str] = {}
    # By feature, a label. Features with equal labels shared one vocabulary until `updated` grew it for one table.
    vocabulary_kin: Mapping[str, str] = {}


class Share:
    """The related models that hold one table, oldest first. A pickle keeps only its identity, and they join again."""

    def __init__(self) -> None:
        # Related models join under different locks, so each change is one operation on a dict, which keeps their order.
        self._holders: dict[weakref.ref[Model], None] = {}

    def join(self, model: "Model") -> None:
        for holder in self._holders.copy():
            if holder() is None:
                self._holders.pop(holder, None)
        self._holders[weakref.ref(model)] = None

    def leave(self, models: Collection["Model"]) -> None:
        for model in models:
            self._holders.pop(weakref.ref(model), None)

    def holders(self) -> list["Model"]:
        return [model for holder in self._holders.copy() if (model := holder()) is not None]

    def __reduce__(self) -> tuple[Any, ...]:
        return Share, ()


class _Commits:
    """Makes `os.fork` wait for the commits in progress, so that a child never starts with half of one."""

    def __init__(self) -> None:
        self.condition, self.running, self.forking = threading.Condition(), set[int](), 0

    def run(self, actions: list[Action]) -> None:
        try:
            with self.condition:
                self.condition.wait_for(lambda: not self.forking)
                self.running.add(threading.get_ident())
            run_together(actions)
        finally:
            with self.condition:
                self.running.discard(threading.get_ident())
                self.condition.notify_all()

    def hold(self) -> None:
        with self.condition:
            self.forking += 1
            self.condition.wait_for(lambda: self.running <= {threading.get_ident()})

    def release(self) -> None:
        with self.condition:
            self.forking -= 1
            self.condition.notify_all()


_commits = PerProcess(_Commits)
os.register_at_fork(before=lambda: _commits.get().hold(), after_in_parent=lambda: _commits.get().release())


def any_alive(objects: "weakref.WeakSet[Any]", beyond: int = 0) -> bool:
    """Whether there are more than `beyond`, not counting those that only wait for the garbage collector."""
    if len(objects) > beyond:
        gc.collect()
    return len(objects) > beyond


def _owned_rows(table: Table) -> int:
    return table.rows if (spread := spread_of(table)) is None else sum(map(len, spread.owned))


def _version_on(branch: str | None) -> VersionCell:
    return VersionCell(None if branch is None else Version.first(branch))


class Model:
    def __init__(self, features: Sequence[Feature], options: Options) -> None:
        self.features, self.tables = tuple(features), tables_of(features)
        require.choice(options.bad_ids, ("raise", "skip"), "bad_ids")
        check_threads(options.threads)
        backend = options.backend
        self.backend = registry.factory("backend", backend)() if isinstance(backend, str) else backend
        if isinstance(self.backend, type) or not hasattr(self.backend, "compile"):
            raise TypeError(f"backend must be a name, or an instance with a compile method, not {shown(self.backend)}")
        check_chains(features)
        self.ranks, self._first_branch = ranks_of(self.backend), 0
        if self.ranks is not None:
            self._spread_over(self.ranks, options.bad_ids)
            features = self.features
        self.options, self.notes = options, Notes()
        self.recipe, self.counts = Recipe(features, options.bad_ids == "skip"), Counts(len(features))
        self.places = {feature.name: place for place, feature in enumerate(features)}
        self.live, self.gate = find_live(features), Gate()
        self.vocabularies = each_once(self.live.values())
        for live in self.vocabularies:
            live.entries.holders.add(self)
        self.version, self.tracker = _version_on(self._shared_branch(0)), cast(Tracker | None, None)
        self.runs = weakref.WeakSet[Any]()  # the runs that train this model, and so have optimizer state for its rows
        self.changes = 0  # how many commits have ended
        self.changes_when_pickled = 0
        self.shares: dict[str, Share] = {}  # by table
        # It is reentrant so that a signal handler can save in the middle of a step, before that step's commit.
        self._lock = PerProcess(threading.RLock)
        self.context = Context(
            self.backend, options.bad_ids, options.threads, self.recipe, self.counts, self.gate, self.places, self.live
        )
        self._views = weakref.WeakValueDictionary[tuple[str, ...], View]()
        self._recent_views = deque[View](maxlen=KEPT_VIEWS)

    def _spread_over(self, ranks: Ranks, bad_ids: str) -> None:
        with ranks.operation("Engine"):
            tables = cast(Any, self.backend).__spread__(self.features, bad_ids)
            self.features, self.tables = tuple(changed(f, table=tables[f.table.name]) for f in self.features), tables
            drawn = ranks.gather("naming the version", [np.frombuffer(os.urandom(8), np.uint64)])
            self._first_branch = int(drawn[0][0][0])

    def _shared_branch(self, change: int) -> str | None:
        """A branch name that is equal on all ranks, which count on from one random number. None without ranks."""
        return None if self.ranks is None else f"{(self._first_branch + change) % 2**64:016x}"

    @property
    def lock(self) -> "threading.RLock":
        """While it is held, no other thread changes the model."""
        return self._lock.get()

    def feature(self, name: object) -> Feature:
        if not isinstance(name, str) or name not in self.places:
            raise ValueError(f"there is no feature {shown(name)}; there are {listing(self.places, near=name)}")
        return self.features[self.places[name]]

    def view(self, names: tuple[str, ...]) -> View:
        """The path of a request through these features. It follows the model when that moves to other tables."""
        if (view := self._views.get(names)) is None:
            with self.lock:
                view = self._views.setdefault(names, View(list(map(self.feature, names)), self.context))
                self._recent_views.append(view)
        return view

    def derive(self, features: Sequence[Feature], backend: str | Backend | None = None) -> "Model":
        """A related model with these features. Hold `lock` from reading the tables for them until this returns."""
        if self.ranks is not None:
            raise ValueError("a model on a DistributedBackend cannot be copied; save it, and load that file")
        options = self.options if backend is None else self.options._replace(backend=backend)
        model = Model(with_own_state(features), options)
        model.notes = self.notes
        if Recipe(features, options.bad_ids == "skip").agrees_with(self.recipe, model.places):
            model.recipe.token = self.recipe.token  # its processors are only copies, so it prepares batches alike
        for name, table in model.tables.items():
            if table is self.tables.get(name):
                if name not in self.shares:
                    self.join(name, Share())
                model.join(name, self.shares[name])
        return model

    def join(self, table: str, share: Share) -> None:
        self.shares[table] = share
        share.join(self)

    def move_to(self, copies: Mapping[str, Table]) -> None:
        """Read these copies from now on, in place of the tables with their names."""
        self.features = tuple(
            changed(feature, table=copies[feature.table.name]) if feature.table.name in copies else feature
            for feature in self.features
        )
        self.tables = tables_of(self.features)
        for view in list(self._views.values()):
            view.rebind(list(map(self.feature, view.names)))
        with self.gate.lock:  # waits for readers that are retrying; `open` makes the other readers retry
            self.gate.open()

    def _shared_among(self, tables: Collection[str]) -> dict[str, list["Model"]]:
        """Those of the tables that a related model also holds, with all their holders."""
        holders = {name: share.holders() for name, share in self.shares.items() if name in tables}
        return {name: models for name, models in holders.items() if len(models) > 1}

    def _stop_sharing(self, shared: Mapping[str, list["Model"]]) -> None:
        with ExitStack() as locks:
            for model in sorted({model for models in shared.values() for model in models}, key=id):
                locks.enter_context(model.lock)  # in one order for all threads, so that none waits in a circle
            if self._shared_among(shared) != shared:
                return  # another thread got there first, and the caller will look again
            movers = {name: models[1:] if models[0] is self else [self] for name, models in shared.items()}
            copies = {name: writable_copy(self.tables[name]) for name in shared}
            for model in {model for models in movers.values() for model in models}:
                model.move_to({name: copies[name] for name, models in movers.items() if model in models})
            for name, models in movers.items():
                self.shares[name].leave(models)
                share = Share()
                for model in models:
                    model.join(name, share)

    def make_writable(self, tables: Collection[str]) -> None:
        """Replace the read-only tables with writable copies. A mapped table is copied page by page, as it changes."""
        with self.lock:
            if read_only := [name for name in tables if not self.tables[name].data.flags.writeable]:
                self.move_to({name: writable_copy(self.tables[name]) for name in read_only})
                for name in read_only:
                    self.shares.pop(name, Share()).leave([self])

    def track_changes(self, start: int | None = None) -> None:
        """Start tracking changes. A checkpoint passes its version number as `start`, and then fills in the stamps."""
        with self.lock:
            if self.tracker is None:
                sizes = {f"tables.{name}": _owned_rows(table) for name, table in self.tables.items()} | {PARAMETERS: 1}
                sizes |= {live.name: live.entries.capacity for live in self.vocabularies}
                self.tracker = Tracker(self.version.settle().number if start is None else start, sizes)

    def version_for(self, features: Sequence[Feature]) -> VersionCell:
        """The version for a copy of these features.

        For a subset it is settled first, so that the digest of a partial file never names the whole model.
        """
        if len(features) < len(self.features):
            self.version.settle()
        return self.version

    def next_stamp(self) -> int | None:
        """What the next commit will write for the rows that it changes, if changes are tracked."""
        return None if self.tracker is None else self.tracker.stamp_for(self.version.settle())

    @contextmanager
    def changing(self, tables: Collection[str]) -> Iterator[None]:
        """Hold `lock`, and stop sharing these tables. That may replace `self.features` and `self.tables`."""
        while True:
            with self.lock:
                if not (shared := self.shares and self._shared_among(tables)):
                    yield
                    return
            self._stop_sharing(shared)

    def require_own_vocabularies(self, changed: Collection[str]) -> None:
        """Raise if another model also holds a vocabulary that is among these names."""
        for live in self.vocabularies:
            if live.name in changed and any_alive(live.entries.holders, beyond=1):
                raise ValueError(
                    f"the Vocabulary of feature {shown(live.features[0])} is also in another engine, whose rows would "
                    "not follow a change to it; drop that engine, or make it with select, astype or copy.deepcopy"
                )

    def commit(
        self,
        actions: list[Action],
        changed: Mapping[str, Any],
        *,
        whole: bool,
        alters_lookups: bool = True,
        version: VersionCell | None = None,
    ) -> None:
        """Inside `changing`, run actions that cannot fail as one change.

        Args:
            actions: Compiled callables, so that Ctrl-C cannot come between them.
            changed: The rows that they change, by their names in the tracker, apart from those that they stamp.
            whole: Whether lookups must see all of the change or none. A step does not ask that, to be quick.
            alters_lookups: False for a change to nothing but a vocabulary's counts and times, which keeps the version.
            version: The one that the change leads to, if it is not this model's own.
        """
        branch = self._shared_branch(self.changes + 1)
        self.require_own_vocabularies(changed)
        if not alters_lookups:
            version, whole = self.version, False
        elif self.tracker is not None and (stamp := self.next_stamp()) is not None:
            actions = [*actions, *self.tracker.stamping(changed, stamp)]
            version = self.version.after_change(self.recipe, branch)
        actions = [*actions, partial(setattr, self, "version", version or _version_on(branch))]
        try:
            if whole:
                with self.gate.lock:
                    _commits.get().run([self.gate.close, *actions, self.gate.open])
            else:
                _commits.get().run(actions)
        finally:
            self.changes += 1
            if PARAMETERS in changed:
                note_changed_parameters()

    def arrays(self, features: Sequence[Feature]) -> dict[str, Array]:
        """By name, all that can change in these features. Only the arrays of vocabularies are copies."""
        features = [self.feature(feature.name) for feature in features]
        arrays = {f"tables.{name}": table.data for name, table in tables_of(features).items()} | self.parameters(
            features
        )
        for live in self.vocabularies:
            if any(feature.name in live.features for feature in features):
                arrays |= {f"{live.name}.{name}": array for name, array in live.entries.snapshot().items()}
        return arrays

    def parameters(self, features: Sequence[Feature]) -> dict[str, Array]:
        return {
            f"processors.{feature.name}.{place}.{name}": values
            for feature in features
            for place, processor in enumerate(feature.processors)
            for name, values in parameters_of(processor).items()
        }

    def overwrite(self, values: Mapping[str, Array], others: Mapping[str, Array] = {}) -> None:
        """Give these `values` to the `arrays` of those names, or to a trainer's arrays in `others`, as one change."""
        tables = [name for name in self.tables if f"tables.{name}" in values]
        with self.changing(tables):
            targets = {f"tables.{name}": self.tables[name].data for name in tables}
            changed: dict[str, Any] = dict.fromkeys([*targets, PARAMETERS], slice(None))
            targets |= self.parameters(self.features) | dict(others)
            actions: list[Action] = [
                partial(setitem, targets[name], ..., values[name]) for name in targets if name in values
            ]
            for live in self.vocabularies:
                parts = (name.rpartition(".") for name in values)
                if snapshot := {part: values[f"{owner}.{part}"] for owner, _, part in parts if owner == live.name}:
                    actions.insert(0, live.entries.stage_restore(snapshot))
                    changed[live.name] = slice(None)
            self.commit(actions, changed, whole=True)

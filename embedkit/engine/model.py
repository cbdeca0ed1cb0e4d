"""The one owner of a model's changing state: its rows, its id maps, its processors' state and its version.

`Engine`, `Trainer`, storage and interop all go through a `Model`:

    to read it between two changes       with model.lock: ...
    to read it without waiting           model.gate.read(function), which sees every change but a step whole
    to change it                         model.change(stage), where stage(change) fills in a `Change`
    to follow its changes                model.listen(listener)
"""

import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, TypeVar
from weakref import WeakValueDictionary, ref

from .._checks import require
from .._checks.brevity import shown
from .._checks.errors import blaming
from .._checks.names import listing
from .._native.runtime.threads import check_threads
from .._peers import peers_of
from ..plugins.members import can_learn, can_train
from ..plugins.protocols import Backend, label
from ..plugins.registry import registry
from ..search.request import codes_of, searchable
from ..tables.held import Action
from ..tables.memory import lock
from ..tables.records import Records
from ..tables.table import Table, storage_of
from .chains import check_chains
from .change import Change, Listener
from .claims import claim
from .feature import Feature, changed, tables_of
from .following import FollowingIndex
from .items import Items
from .live import each_once, find_live
from .preparation import Recipe
from .request import Counts, Gate
from .states import by_place, fingerprints
from .versions import Tracker, Version, VersionCell
from .view import Context, View

T = TypeVar("T")
READY_MODEL = "embedkit.model"  # in the metadata, with the settings of a model of `embedkit.models`
KEPT_VIEWS = 16  # a server may select the same few sets of features for every request
Share = dict  # the pickles of release 0.2.0 name it, for each table that two engines shared


class Options(NamedTuple):
    """`Engine`'s keyword arguments."""

    backend: str | Backend = "cpu"
    bad_ids: str = "raise"
    threads: int | None = None


class Model:
    def __init__(self, features: Sequence[Feature], options: Options) -> None:
        tables = tables_of(features)
        require.choice(options.bad_ids, ("raise", "skip"), "bad_ids")
        check_threads(options.threads)
        backend = options.backend
        self.backend = registry.factory("backend", backend)() if isinstance(backend, str) else backend
        if isinstance(self.backend, type) or not hasattr(self.backend, "compile"):
            raise TypeError(f"backend must be a name, or an instance with a compile method, not {shown(self.backend)}")
        check_chains(features)
        if spread := getattr(self.backend, "__spread__", None):
            tables = spread(features, options.bad_ids)
            features = [changed(feature, table=tables[feature.table.name]) for feature in features]
        self.features, self.tables, self.options = tuple(features), tables, options
        self.places = {feature.name: place for place, feature in enumerate(features)}
        self.peers, self.gate = peers_of(self.backend), Gate()
        self.recipe, self.counts = Recipe(features, options.bad_ids == "skip"), Counts(len(features))
        self.live = find_live(features)
        self.id_maps = each_once(self.live.values())
        self.vocabularies = [live for live in self.id_maps if live.is_vocabulary]
        self.metadata: Mapping[str, str] = {}
        self.records: Mapping[str, Records] = {}
        self.relays = False  # whether it takes deltas although it tracks changes
        self.version, self._listeners = self._unrelated_version(), list[ref[Listener]]()
        self.tracker: Tracker | None = None
        self.writes_when_pickled = 0
        self._exported: tuple[VersionCell | None, dict[str, int]] = None, {}  # with the processors' fingerprints then
        # What gives rows to ids must not change for one model while another reads its own tables through it.
        givers = [its for its in by_place(features).values() if hasattr(its, "with_ids")]
        self._claims = [claim(its, self) for its in (*givers, *(live.processor for live in self.vocabularies))]
        self.context = Context(
            self.backend, options.bad_ids, options.threads, self.recipe, self.counts, self.gate, self.places, self.live
        )
        self._views = WeakValueDictionary[tuple[str, ...], View]()
        self._recent_views = deque[View](maxlen=KEPT_VIEWS)
        self._items: dict[str, Items] = {}
        self.indexes: dict[str, FollowingIndex] = {}  # by table

    @property
    def lock(self) -> "threading.RLock":
        """While it is held, no other thread changes the model."""
        return self.gate.lock

    @property
    def backend_name(self) -> str:
        return self.options.backend if isinstance(self.options.backend, str) else label(self.backend)

    def feature(self, name: object) -> Feature:
        if not isinstance(name, str) or name not in self.places:
            raise ValueError(f"there is no feature {shown(name)}; there are {listing(self.places, near=name)}")
        return self.features[self.places[name]]

    def view(self, names: tuple[str, ...]) -> View:
        """The path of a request through these features."""
        if (view := self._views.get(names)) is None:
            view = self._views.setdefault(names, View(list(map(self.feature, names)), self.context))
            self._recent_views.append(view)
        return view

    def items(self, name: str) -> Items:
        """What a search of this feature's table needs."""
        if name not in self._items:
            with blaming(f"feature {name!r}"):
                self._items.setdefault(name, Items(self.feature(name)))
        return self._items[name]

    def _guard(self, table: Table) -> None:
        """From now on, only this model's commits change the table."""
        self._claims.append(claim(table, self))
        lock(table, self._claims[-1])

    def index(self, table: Table) -> None:
        with self.lock:
            searchable(table)
            if storage_of(table).loan is not None:
                raise ValueError(
                    f"table {shown(table.name)} is in a PyTorch tensor, which could change without the index; "
                    "copy the engine with astype"
                )
            if (codes := codes_of(table, self.options.threads)) is not None:
                self._guard(table)
                self.listen(index := FollowingIndex(table, codes))
                self.indexes[table.name] = index

    def require_growth(self, what: str) -> None:
        if not (can_train(self.backend) and getattr(self.backend, "grows_tables", True)):
            raise ValueError(
                f"the backend {self.backend_name} cannot grow {what}; use a Vocabulary, and give it a capacity"
            )

    def change(self, stage: Callable[[Change], T]) -> T:
        """Make one change, and return what `stage` returns. If that raises, nothing has changed."""
        return self.gate.write(partial(self._staged, stage))

    def _staged(self, stage: Callable[[Change], T]) -> tuple[list[Action], bool, T]:
        result = stage(change := Change(self))
        if not change.alters_answers:
            return change.actions, False, result
        if change.version is None and self.tracker is not None:
            change.version = self.next_version()
        version = partial(setattr, self, "version", change.version or self._unrelated_version())
        actions = []
        for reference in self._listeners:
            if (listener := reference()) is not None:
                actions += listener.stage(change)
        return [*actions, *change.actions, *change.afterwards, version], change.whole, result

    def next_version(self) -> VersionCell:
        """The one that a tracked change leads to."""
        return self.version.after_change(self.recipe, self.peers.new_branch())

    def listen(self, listener: Listener) -> None:
        """Tell it of every change, for as long as something else keeps it alive."""
        with self.lock:
            self._listeners = [*(its for its in self._listeners if its() is not None), ref(listener)]

    def _unrelated_version(self) -> VersionCell:
        return VersionCell(None if (branch := self.peers.new_branch()) is None else Version.first(branch))

    def track_changes(self, tracker: Tracker | None = None) -> None:
        """Start tracking changes, or go on with a tracker that was saved. From now on only commits change the model."""
        with self.lock:
            if self.tracker is None:
                start = self.version_for_export(self.features).settle().number
                learners = [its for its in by_place(self.features).values() if can_learn(its)]
                self._claims += [claim(its, self) for its in learners]
                for table in self.tables.values():
                    self._guard(table)
                self.listen(tracker := tracker or Tracker(start))
                self.tracker = tracker

    def records_for(self, features: Sequence[Feature]) -> dict[str, Records]:
        """Copies of the records for a file or a copy of these features. A part of a model gets none. Hold `lock`."""
        return {name: its.copy() for name, its in self.records.items()} if len(features) == len(self.features) else {}

    def metadata_for(self, features: Sequence[Feature], given: Mapping[str, str] | None = None) -> Mapping[str, str]:
        """The metadata for such a file or copy. What makes it a ready model goes with the whole model alone."""
        if READY_MODEL not in self.metadata or not isinstance(given, Mapping | None):
            return self.metadata if given is None else given
        others = {
            name: text for name, text in (self.metadata if given is None else given).items() if name != READY_MODEL
        }
        return others | {READY_MODEL: self.metadata[READY_MODEL]} if len(features) == len(self.features) else others

    def version_for_export(self, features: Sequence[Feature]) -> VersionCell:
        """The version for a file or a copy of these features. Hold `lock` until they have been read.

        A plugin's state may change without a commit, so each export compares it with what the last export saw.
        """
        (last_version, before), now = self._exported, fingerprints(self.features)
        if differing := [place for place in now if before.get(place, now[place]) != now[place]]:
            if last_version is self.version:
                self.change(lambda change: setattr(change, "alters_answers", True))
            if self.tracker is not None:
                for place in differing:
                    self.tracker.stamps_of(place, 1)[0] = self.tracker.stamp_for(self.version.settle())
        self._exported = self.version, now
        if len(features) < len(self.features):  # so that the digest of a partial file never names the whole model
            self.version.settle()
        return self.version

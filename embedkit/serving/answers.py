"""One loaded model, and its answers to requests."""

import logging
import traceback
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from .._checks.brevity import shown
from .._checks.coerce import Array
from .._checks.errors import blaming
from .._checks.names import listing
from ..engine import Engine
from ..engine.engine import model_of
from ..engine.filters import Filter
from ..engine.model import READY_MODEL
from ..models import ALS, FactorizationMachine
from ..models.loading import of_engine
from ..search import Recommendations
from ..tables.table import storage_of
from .arrow_streams import read_stream, written_stream
from .messages import (
    ARROW,
    Choosing,
    ForItem,
    ForSample,
    ForUser,
    Items,
    Lookup,
    Probabilities,
    Refusal,
    Reply,
    Rows,
    Vectors,
    decoded,
)
from .metrics import Metrics
from .options import MOST_REPLY_VALUES, Options

T = TypeVar("T")
log = logging.getLogger("embedkit.serving")
UNSOUND = Refusal(503, "the model's file was written over while it was mapped, and is not whole yet").reply


class Route(NamedTuple):
    request: type[Any]
    reply: type[Any]
    answer: Callable[[Any], Reply]


class NamedFilter(NamedTuple):
    ids: frozenset[Any]
    rows: Filter


def _or_refusal(answer: Callable[[], T]) -> T | Reply:
    try:
        return answer()
    except Refusal as refusal:
        return refusal.reply
    except (ValueError, TypeError, IndexError) as error:
        return Refusal(422, error).reply
    except Exception as error:
        # The error's message is left out, since it may hold an id.
        log.error("%s in a request, at\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
        return Refusal(500, "the server has failed, and its log says where").reply


class Served:
    """`routes` has the POST requests that this model can answer."""

    def __init__(self, engine: Engine, options: Options, metrics: Metrics) -> None:
        self.engine, self._options, self._metrics = engine, options, metrics
        self._mapped_files = set(filter(None, (storage_of(table).file for table in engine.tables.values())))
        self.filters: dict[str, NamedFilter] = {}
        self.routes = {"/lookup": Route(Lookup, Vectors, self._lookup)}
        self.items, self._als = options.items, None
        ready = of_engine(engine, None, options.path) if READY_MODEL in engine.metadata else None
        if isinstance(ready, FactorizationMachine):
            self.routes["/predict"] = Route(Rows, Probabilities, partial(self._predict, ready))
        if options.query or options.items:
            if not (options.query and options.items):
                raise ValueError("--query and --items go together")
            with blaming(options.path):
                self._search({key: [] for feature in engine.features for key in feature.keys})
            self.routes["/recommend"] = Route(ForSample, Items, self._for_sample)
        elif options.metric != "dot":
            raise ValueError("--metric needs --query and --items")
        elif isinstance(ready, ALS):
            self.items, self._als = "item", ready
            self.routes["/recommend"] = Route(ForUser, Items, lambda wish: self._for_users([wish])[0])
        if self.items is not None:
            self.routes["/similar"] = Route(ForItem, Items, self._for_item)
            engine.index(self.items)
        elif options.filters is not None:
            raise ValueError("--filters needs an ALS model, or --query and --items")

    def set_filter(self, name: str, ids: frozenset[Any]) -> None:
        self.filters = self.filters | {name: NamedFilter(ids, self.engine.filter(str(self.items), ids))}

    def is_sound(self) -> bool:
        """False once the file that it is mapped from has been written over."""
        try:
            for file in self._mapped_files:
                file.require_unchanged()
        except (OSError, ValueError):
            return False
        return True

    def answer(self, path: str, bodies: Sequence[bytes], is_arrow: bool) -> list[Reply]:
        """A reply to each of these requests for one route. It never raises."""
        route = self.routes[path]
        if not self.is_sound():
            return [UNSOUND] * len(bodies)
        if is_arrow:
            return [_or_refusal(partial(self._lookup_arrow, body)) for body in bodies]
        requests = [_or_refusal(partial(decoded, body, route.request)) for body in bodies]
        self._answer_together(requests)
        return [its if isinstance(its, Reply) else _or_refusal(partial(route.answer, its)) for its in requests]

    def _answer_together(self, requests: list[Any]) -> None:
        """Replace users' requests with replies, where one search can serve several. That costs far less for each."""
        groups = defaultdict(list)
        for place, its in enumerate(requests):
            if isinstance(its, ForUser) and its.allow is None:
                groups[its.k, its.filter].append(place)
        for places in groups.values():
            # If one of them is bad, each is left to be answered alone.
            if isinstance(replies := _or_refusal(partial(self._for_users, [requests[at] for at in places])), list):
                for place, reply in zip(places, replies, strict=True):
                    requests[place] = reply

    def _at_one_version(self, compute: Callable[[], Array]) -> tuple[Array, str]:
        values, version = model_of(self.engine).gate.read(lambda: (compute(), self.engine.version))
        if not np.isfinite(values).all():  # JSON would have null in its place
            raise ValueError("the result is too large for float32")
        return values, version

    def _vectors(self, engine: Engine, rows: int, columns: Any, shared: Any) -> tuple[Array, str]:
        if rows > (most := max(1, MOST_REPLY_VALUES // engine.width)):
            raise Refusal(413, f"a reply may have {MOST_REPLY_VALUES:,} values, so send at most {most:,} rows")
        return self._at_one_version(partial(engine.lookup, columns, shared=shared))

    def _lookup(self, wish: Lookup) -> Reply:
        engine = self.engine if wish.features is None else self.engine.select(*wish.features)
        rows = max(map(len, wish.columns.values()), default=0)
        pooled, version = self._vectors(engine, rows, wish.columns, wish.shared)
        return Reply.of(Vectors({name: pooled[:, its].tolist() for name, its in engine.columns.items()}, version))

    def _lookup_arrow(self, body: bytes) -> Reply:
        pooled, version = self._vectors(self.engine, (table := read_stream(body)).num_rows, table, None)
        return Reply(200, written_stream(self.engine.to_arrow(pooled), version), ARROW)

    def _predict(self, model: FactorizationMachine, rows: Rows) -> Reply:
        chances, version = self._at_one_version(partial(model.predict, rows.columns, shared=rows.shared))
        return Reply.of(Probabilities(chances.tolist(), version))

    def _allowed(self, wish: Choosing) -> Any:
        if wish.filter is None:
            return None if wish.allow is None else [wish.allow]
        if (named := self.filters.get(wish.filter)) is None:
            raise ValueError(f"there is no filter {shown(wish.filter)}; there are {listing(self.filters) or 'none'}")
        if wish.allow is None:
            return named.rows
        self.engine.filter(str(self.items), wish.allow)  # refuses ids of the wrong kind, which the set would just lack
        return [[id for id in wish.allow if id in named.ids]]

    def _replies(self, found: Recommendations) -> list[Reply]:
        sources: list[Any] = found.sources.tolist()
        self._metrics.count_sources(sources)
        ids, scores, offsets = found.ids.tolist(), found.scores.tolist(), found.offsets.tolist()
        return [
            Reply.of(Items(ids[start:stop], scores[start:stop], source, found.version))
            for start, stop, source in zip(offsets, offsets[1:], sources, strict=False)
        ]

    def _count_unknown(self, feature: str, column: list[Any]) -> None:
        view = self.engine.select(feature)
        view.prepare({view.features[0].keys[0]: column})

    def _for_users(self, wishes: list[ForUser]) -> list[Reply]:
        """They all have the same `k` and allowed items."""
        assert self._als is not None
        users, first = [its.user for its in wishes], wishes[0]
        history = [its.history or [] for its in wishes] if any(its.history for its in wishes) else None
        exclude = [its.exclude or [] for its in wishes] if any(its.exclude for its in wishes) else None
        found = self._als.recommend(users, first.k, history=history, exclude=exclude, allow=self._allowed(first))
        self._count_unknown("user", [[its for its in users if its is not None]])
        if history is not None:
            self._count_unknown("item", history)
        return self._replies(found)

    def _search(self, columns: Any, **more: Any) -> Recommendations:
        options: dict[str, Any] = {"query": self._options.query, "items": self.items, "metric": self._options.metric}
        return self.engine.recommend(columns, **options | more)

    def _for_sample(self, wish: ForSample) -> Reply:
        for key, column in wish.columns.items():
            if len(column) != 1:
                raise ValueError(f"column {shown(key)} must have one row, not {len(column)}; a list goes in a list")
        return self._replies(
            self._search(wish.columns, k=wish.k, exclude=[wish.exclude or []], allow=self._allowed(wish))
        )[0]

    def _for_item(self, wish: ForItem) -> Reply:
        columns = {self.engine.select(str(self.items)).features[0].keys[0]: [wish.item]}
        choice = {"k": wish.k, "exclude": [[wish.item]], "allow": self._allowed(wish)}
        return self._replies(self._search(columns, query=self.items, metric="cosine", **choice))[0]

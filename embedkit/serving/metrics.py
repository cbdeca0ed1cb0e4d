"""The figures at /metrics. With PROMETHEUS_MULTIPROC_DIR set, the client library adds them up over the workers."""

import os
from collections.abc import Mapping
from functools import cache
from threading import Lock
from weakref import WeakKeyDictionary

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector

from ..engine import Engine

FOLDER_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)


class Metrics:
    """A label is a route, a status, a feature or a fixed word, and never something that a client has sent."""

    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()

        def counter(name: str, about: str, *labels: str) -> Counter:
            return Counter(f"embedkit_{name}", about, labels, registry=registry)

        def gauge(name: str, about: str, *labels: str) -> Gauge:
            return Gauge(f"embedkit_{name}", about, labels, registry=registry, multiprocess_mode="mostrecent")

        latency = Histogram(
            "embedkit_request_seconds", "Time to a reply", ["route"], registry=registry, buckets=SECONDS
        )
        self._latency = cache(latency.labels)  # finding a label's child takes longer than counting
        self._requests = cache(counter("requests", "Requests", "route", "status").labels)
        self._sources = cache(counter("recommendations", "Lists of items, by where they came from", "source").labels)
        self._ids = {
            "ids": counter("ids", "Ids in requests", "feature"),
            "unknown": counter("unknown_ids", "Those of them that the model does not know", "feature"),
        }
        self._age = gauge("newest_delta_age_seconds", "Age of the newest delta in use, or of a newer model file")
        self._refused = gauge("refused_files", "Files that are not in use; /model has the causes", "kind")
        self._counted, self._lock = WeakKeyDictionary[Engine, dict[str, dict[str, int]]](), Lock()

    def count_request(self, route: str, status: int, seconds: float) -> None:
        self._requests(route, status).inc()
        self._latency(route).observe(seconds)

    def count_sources(self, sources: list[str]) -> None:
        for source in set(sources):
            self._sources(source).inc(sources.count(source))

    def count_ids(self, engine: Engine) -> None:
        """Add what the engine has counted since the last call."""
        with self._lock:
            earlier, self._counted[engine] = self._counted.get(engine, {}), engine.stats()
            for feature, counts in self._counted[engine].items():
                for name, counter in self._ids.items():
                    if more := counts[name] - earlier.get(feature, {}).get(name, 0):
                        counter.labels(feature).inc(more)

    def set_files(self, age: float, refused: Mapping[str, Mapping[str, str]]) -> None:
        self._age.set(age)
        for kind, files in refused.items():
            self._refused.labels(kind).set(len(files))

    def text(self) -> bytes:
        if FOLDER_VARIABLE not in os.environ:
            return generate_latest(self._registry)
        MultiProcessCollector(registry := CollectorRegistry())  # type: ignore[no-untyped-call]
        return generate_latest(registry)

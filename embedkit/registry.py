"""Finds plugins on first use, and looks up what they register."""

import os
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from importlib import import_module
from typing import Any

import pluggy

from ._checks.errors import blaming
from .protocols import Hooks, Processor

BUILT_IN = {
    "processor": "embedkit.processors",
    "backend": "embedkit.backends",
    "sharding strategy": "embedkit.sharding.strategies",
}
KINDS = {
    "processor": "embedkit_processors",
    "sharding strategy": "embedkit_sharding_strategies",
    "backend": "embedkit_backends",
}
OFF_SWITCH = "EMBEDKIT_DISABLE_PLUGINS"

Factories = Mapping[str, Callable[..., Any]]


def _installed() -> Iterator[tuple[str, Callable[[], object]]]:
    if os.environ.get(OFF_SWITCH, "").strip().lower() in ("", "0", "false", "no"):
        from importlib.metadata import entry_points  # slow to import

        for entry in sorted(entry_points(group="embedkit"), key=lambda entry: (entry.name, entry.value)):
            yield f"{entry.name} ({entry.value})", entry.load


def _offers(plugin: object) -> dict[str, Factories]:
    # A manager for each plugin, so that a broken one leaves nothing behind.
    manager = pluggy.PluginManager("embedkit")
    manager.add_hookspecs(Hooks)
    manager.register(plugin)
    manager.check_pending()
    offers: dict[str, Factories] = {}
    for kind, hook in KINDS.items():
        for factories in getattr(manager.hook, hook)():
            if not isinstance(factories, Mapping) or not all(
                isinstance(name, str) and callable(factory) for name, factory in factories.items()
            ):
                raise TypeError(f"{hook} must return {{name: factory}}, not {factories!r}")
            offers[kind] = dict(factories)
    if not offers:
        raise TypeError(f"it offers nothing; mark one of {', '.join(KINDS.values())} with @embedkit.hookimpl")
    return offers


class Registry:
    """What each plugin offers, as {plugin: {kind: {name: factory}}}."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # a plugin may use embedkit while it is being imported
        self._built_in: dict[str, dict[str, Factories]] = {}
        self._plugins: dict[str, dict[str, Factories]] = {}
        self._pending: list[tuple[str, Callable[[], object]]] | None = None

    def plugins(self, kinds: Iterable[str] = BUILT_IN) -> dict[str, dict[str, Factories]]:
        """Only the built-ins of these `kinds` are loaded, so that a server need not import the planner."""
        with self._lock:
            for module in (BUILT_IN[kind] for kind in kinds):
                if module not in self._built_in:
                    self._built_in[module] = _offers(import_module(module))
            if self._pending is None:
                self._pending = list(_installed())
            while self._pending:
                label, load = self._pending.pop(0)
                try:
                    self._plugins[label] = _offers(load())
                except (Exception, SystemExit) as error:
                    warnings.warn(f"embedkit plugin {label} was not loaded: {error!r}", RuntimeWarning, stacklevel=2)
            return self._built_in | self._plugins

    def factory(self, kind: str, name: str) -> Callable[..., Any]:
        offered = {plugin: offers.get(kind, {}) for plugin, offers in self.plugins([kind]).items()}
        owners = [plugin for plugin, factories in offered.items() if name in factories]
        if len(owners) > 1:
            raise ValueError(f"the {kind} {name!r} is registered by both {' and '.join(owners)}; uninstall one")
        if not owners:
            known = sorted({known for factories in offered.values() for known in factories})
            raise ValueError(f"unknown {kind} {name!r}; the known ones are: {', '.join(known)}")
        return offered[owners[0]][name]


registry = Registry()


def make_processor(name: str, /, **options: Any) -> Processor:
    """The processor that a plugin, or embedkit itself, registered under `name`."""
    factory = registry.factory("processor", name)
    with blaming(f"processor {name!r}"):
        processor: Processor = factory(**options)
    return processor

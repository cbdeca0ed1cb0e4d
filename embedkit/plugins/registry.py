"""Finds plugins on first use, and looks up what they register."""

import os
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from importlib import import_module
from typing import Any

import pluggy

from .._checks.brevity import shortened, shown
from .._checks.errors import blaming
from .._native.runtime.forks import PerProcess
from .._native.runtime.threads import fork_depth
from .hooks import Hooks
from .protocols import Processor

BUILT_IN = {
    "processor": "embedkit.processors",
    "backend": "embedkit.backends",
    "sharding strategy": "embedkit.sharding.strategies",
    "optimizer": "embedkit.training.optimizers",
}
KINDS = {
    "processor": "embedkit_processors",
    "sharding strategy": "embedkit_sharding_strategies",
    "backend": "embedkit_backends",
    "optimizer": "embedkit_optimizers",
}
OFF_SWITCH = "EMBEDKIT_DISABLE_PLUGINS"
FORK_WAIT_SECONDS = 5  # bounded, since the plugin may itself be waiting for the thread that forks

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
                raise TypeError(f"{hook} must return {{name: factory}}, not {factories!r:.200}")
            offers[kind] = dict(factories)
    if not offers:
        raise TypeError(f"it offers nothing; mark one of {', '.join(KINDS.values())} with @embedkit.hookimpl")
    return offers


def _warn_not_loaded(label: str, cause: str) -> None:
    warnings.warn(shortened(f"embedkit plugin {label} was not loaded: {cause}"), RuntimeWarning, stacklevel=2)


class Registry:
    """What each plugin offers, as {plugin: {kind: {name: factory}}}."""

    def __init__(self) -> None:
        self._lock = PerProcess(threading.RLock)  # a plugin may use embedkit while it is being imported
        self._built_in: dict[str, dict[str, Factories]] = {}
        self._plugins: dict[str, dict[str, Factories]] = {}
        self._pending: list[tuple[str, Callable[[], object]]] | None = None
        self._is_loaded = False
        self._loading: dict[str, int] = {}  # the plugins being imported, each with the fork depth at which it began

    def plugins(self, kinds: Iterable[str] = BUILT_IN) -> dict[str, dict[str, Factories]]:
        """Only the built-ins of these `kinds` are loaded, so that a server need not import the planner."""
        modules = [BUILT_IN[kind] for kind in kinds]
        if self._is_loaded and all(module in self._built_in for module in modules):
            return self._built_in | self._plugins
        with self._lock.get():
            for module in modules:
                if module not in self._built_in:
                    self._built_in[module] = _offers(import_module(module))
            if self._pending is None:
                self._pending = list(_installed())
            # A fork interrupted these imports. Trying again would wait for ever on the lost thread's import lock.
            for label in [label for label, depth in self._loading.items() if depth != fork_depth()]:
                del self._loading[label]
                _warn_not_loaded(label, "the process forked while it was being imported")
            while self._pending:
                self._load(*self._pending.pop(0))
            self._is_loaded = not self._loading
            return self._built_in | self._plugins

    def _load(self, label: str, load: Callable[[], object]) -> None:
        self._loading[label] = fork_depth()
        try:
            self._plugins[label] = _offers(load())
        except (Exception, SystemExit) as error:
            _warn_not_loaded(label, repr(error))
        except KeyboardInterrupt:  # the next call tries again
            self._pending = [(label, load), *(self._pending or ())]
            raise
        finally:
            self._loading.pop(label, None)

    def hold_for_fork(self) -> None:
        """Let another thread finish loading plugins first: a child cannot complete an import that it had begun."""
        self._lock.get().acquire(timeout=FORK_WAIT_SECONDS)

    def release_after_fork(self) -> None:
        with suppress(RuntimeError):  # the wait ran out, so the lock is not ours
            self._lock.get().release()

    def factory(self, kind: str, name: str) -> Callable[..., Any]:
        offered = {plugin: offers.get(kind, {}) for plugin, offers in self.plugins([kind]).items()}
        owners = [plugin for plugin, factories in offered.items() if name in factories]
        if len(owners) > 1:
            raise ValueError(f"the {kind} {shown(name)} is registered by both {' and '.join(owners)}; uninstall one")
        if not owners:
            known = sorted({known for factories in offered.values() for known in factories})
            hint = "If it comes from a plugin, install that"
            raise ValueError(f"unknown {kind} {shown(name)}; the known ones are: {', '.join(known)}. {hint}")
        return offered[owners[0]][name]


registry = Registry()
os.register_at_fork(before=registry.hold_for_fork, after_in_parent=registry.release_after_fork)


def make_processor(name: str, /, **options: Any) -> Processor:
    """The processor that a plugin, or embedkit itself, registered under `name`.

    Args:
        name: Such as "truncate". `embedkit info` lists them.
        options: The processor's own arguments.

    Raises:
        ValueError: No plugin, or more than one, has that name.

    Example:
        >>> ek.make_processor("truncate", length=50)
        Truncate(length=50, keep='first')
    """
    factory = registry.factory("processor", name)
    with blaming(f"processor {name!r}"):
        processor: Processor = factory(**options)
    return processor

"""State that stays usable in a forked child.

A child has only the thread that forked. A lock that any other thread held stays locked there for ever, and what it
guarded may be half written. `os.register_at_fork` is not enough, since a server that calls libc's fork skips it.
"""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from .threads import fork_depth

T = TypeVar("T")


class PerProcess(Generic[T]):
    """A value of which each process has its own. For a lock: `lock = PerProcess(Lock)`, then `with lock.get():`.

    A child's value is `inherit(the parent's)`, or without `inherit` a new one from `make`. It is made on first use.
    """

    def __init__(self, make: Callable[[], T], inherit: Callable[[T], T] | None = None) -> None:
        self._inherit = inherit or (lambda _: make())
        self._by_depth = {fork_depth(): make()}

    def get(self) -> T:
        depth = fork_depth()
        if depth not in self._by_depth:
            # Several threads may get here together. setdefault is atomic, so they all end up with the same value.
            known = self._by_depth.copy()
            self._by_depth.setdefault(depth, self._inherit(known[max(known)]))
        return self._by_depth[depth]


class cached_property(Generic[T]):
    """As in functools, whose version holds one lock for all instances in Python 3.11."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute

    def __get__(self, instance: object, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        value: T = vars(instance).setdefault(self._compute.__name__, self._compute(instance))
        return value

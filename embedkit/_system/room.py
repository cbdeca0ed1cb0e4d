"""Arrays with spare rows at their end, so that adding a row takes constant time on average."""

from .._checks.coerce import Array
from .._native.runtime.pages import zeros_on_huge_pages
from .files import private_copy, require_intact


def roomier(length: int, needed: int) -> int:
    """The length to give an array that has become too short."""
    return max(needed, length + length // 2)


def with_room(array: Array, rows: int) -> Array:
    """A writable array that starts with `array` and has at least this many rows. Any further rows are zeros.

    It is `array` itself if that will do.
    """
    if rows <= len(array):
        return array if array.flags.writeable else private_copy(array)
    require_intact(array)
    longer = zeros_on_huge_pages((roomier(len(array), rows), *array.shape[1:]), array.dtype)
    longer[: len(array)] = array
    return longer

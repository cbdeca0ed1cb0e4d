"""What the 64 bits of a key's ids stand for."""

from enum import IntEnum
from typing import NoReturn

from .._checks.brevity import shortened, shown


class Kind(IntEnum):  # in the order of abi.pxd
    SIGNED_IDS = 0
    UNSIGNED_IDS = 1
    TEXT = 2
    NUMBERS = 3

    @property
    def public_name(self) -> str:
        return ("id", "id", "text", "number")[self]


class AsNumbers(IntEnum):
    """When a column is read as numbers, and not as ids."""

    NEVER = 0
    IF_FLOATS = 1
    ALWAYS = 2


_WAYS_TO_ROWS = {
    "id": ("integers", "use Modulo or a Remap of integers, or pass strings"),
    "text": ("text", "use Hash or a Remap of strings, or pass integers"),
    "number": ("numbers", "use Bucketize"),
}


def reject_kind(key: str, kind: int, taker: str) -> NoReturn:
    holds, advice = _WAYS_TO_ROWS[Kind(kind).public_name]
    raise TypeError(f"{shown(key)} holds {holds}, which {shortened(taker, 400)} cannot take; {advice}")

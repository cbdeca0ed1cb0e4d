"""Keeps messages to a screen, whatever the size of the input that they quote."""

import reprlib

LONGEST_VALUE = 120  # characters of one name or value
LONGEST_MESSAGE = 1600
MOST_LINES = 20
_GAP = " ... "


def shortened(text: str, limit: int = LONGEST_MESSAGE) -> str:
    """`text` without its middle, if it is too long. A message begins with its place and ends with its advice."""
    if len(text) > limit:
        half = (limit - len(_GAP)) // 2
        text = text[:half] + _GAP + text[-half:]
    if text.count("\n") < MOST_LINES:
        return text
    lines = text.split("\n")
    half = MOST_LINES // 2
    return "\n".join(lines[:half]) + _GAP + "\n".join(lines[-half:])


class _Brief(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxlevel, self.maxstring, self.maxother = 3, LONGEST_VALUE, LONGEST_VALUE

    def repr_int(self, x: int, level: int) -> str:
        # Python refuses to print an integer of more than 4,300 digits.
        return (
            repr(x)
            if x.bit_length() <= 128
            else f"{'a negative' if x < 0 else 'an'} integer of {x.bit_length():,} bits"
        )


def shown(value: object, limit: int = LONGEST_VALUE) -> str:
    """A short `repr`, for quoting a user's name or value. It never builds the whole text of a large container."""
    if type(value) is str and len(value) <= LONGEST_VALUE:  # a usual name, which calls that succeed also quote
        return shortened(repr(value), limit)
    return shortened(_Brief().repr(value), limit)


def shown_type(kind: object) -> str:
    """The short name of a type of NumPy, Arrow or Polars. The full name of a record type lists all its fields."""
    return shortened(str(kind), LONGEST_VALUE)

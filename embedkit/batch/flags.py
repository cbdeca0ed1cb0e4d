"""Tells a matrix of zeros and ones, which was meant as flags, from bags of ids."""

from .._checks.coerce import Array


def refuse_flags(ids: Array, lengths: Array, what: str, advice: str, rows: int | None = None) -> None:
    """Raise for equally long bags of only 0 and 1, with one for each of `rows`. Bags of two may well be ids."""
    width = int(lengths[0]) if len(lengths) else 0
    if width > 2 and rows in (None, width) and (lengths == width).all() and ids.min() >= 0 and ids.max() <= 1:
        raise TypeError(f"{what} holds only zeros and ones, which would be read as the ids 0 and 1; {advice}")

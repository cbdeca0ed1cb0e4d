"""Names in error messages. A model may have thousands, so a message shows a few: those nearest to what was asked."""

import heapq
from collections.abc import Collection, Iterable

from .brevity import LONGEST_VALUE, shown

SHOWN = 8
LONGEST = LONGEST_VALUE  # characters of one name that are compared
_FINALISTS = 50


def nearest(word: object, known: Iterable[str], count: int, cutoff: float = 0.0) -> list[str]:
    """Up to `count` names, the most like `word` first."""
    from difflib import SequenceMatcher  # only errors need it

    text = (word if isinstance(word, str) else shown(word))[-LONGEST:]
    pairs = {text[i : i + 2] for i in range(len(text) - 1)} or {text}

    def roughly(name: str) -> tuple[int, int]:
        return sum(pair in name for pair in pairs), -abs(len(name) - len(text))

    # difflib would take a second over 10,000 names, so it only ranks those that share the most pairs of letters.
    finalists = heapq.nlargest(_FINALISTS, map(str, known), key=roughly)
    likeness = {name: SequenceMatcher(None, name[-LONGEST:], text).ratio() for name in finalists}
    return [name for name in heapq.nlargest(count, likeness, key=likeness.__getitem__) if likeness[name] >= cutoff]


def suggestion(word: object, known: Iterable[str]) -> str:
    return "".join(f" (did you mean {shown(match)}?)" for match in nearest(word, known, 1, cutoff=0.6))


def a_few(names: Collection[str], near: object = None) -> tuple[list[str], str]:
    """All the names if they are few, else those nearest to `near` or the first; and words for how many are left."""
    if len(names) <= SHOWN:
        return list(names), ""
    few = list(names)[:SHOWN] if near is None else nearest(near, names, SHOWN)
    return few, f" and {len(names) - len(few):,} more"


def listing(names: Collection[str], near: object = None) -> str:
    """Such as "['a', 'b']", or "['a', 'b', ...] and 992 more"."""
    few, rest = a_few(names, near)
    return f"[{', '.join(map(shown, few))}]{rest}"

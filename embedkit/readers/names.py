"""Matches the names that a user asks for to the names of a file's columns."""

import re
import unicodedata
from collections.abc import Callable, Sequence

from .._checks.brevity import shown
from .._checks.names import listing
from .options import Options

_WORD_BREAKS = re.compile(r"[\s_.-]+")


def without_case(name: str) -> str:
    return name.strip().casefold()


def bare(name: str) -> str:
    """The name without case or word breaks: equal for "item_id", "Item Id", "itemId" and R's "Item.Id"."""
    return _WORD_BREAKS.sub("", unicodedata.normalize("NFKC", name).casefold()) or name


_SPELLINGS: tuple[Callable[[str], str], ...] = (str, without_case, bare)


class Names:
    """A file's column names. The closest spelling wins: exact, then in any case, then with other breaks in words."""

    def __init__(self, names: Sequence[str], options: Options) -> None:
        self._names, self._options = names, options
        self._places: dict[tuple[Callable[[str], str], str], list[int]] = {}
        for place, name in enumerate(names):
            for spell in _SPELLINGS:
                self._places.setdefault((spell, spell(name)), []).append(place)

    def _candidates(self, name: str) -> list[int]:
        return next(filter(None, (self._places.get((spell, spell(name))) for spell in _SPELLINGS)), [])

    def __contains__(self, name: str) -> bool:
        return bool(self._candidates(name))

    def place_of(self, name: str) -> int:
        places = self._candidates(name)
        if len(places) == 1:
            return places[0]
        alike, advice = [self._names[place] for place in places], self._options.advice("column", f"{name:.60}=NAME")
        if not alike:
            raise ValueError(
                f"there is no column {shown(name)} among {listing(self._names, near=name)}; "
                f"if it has another name, {advice}"
            )
        if len(set(alike)) == 1:
            raise ValueError(f"there are {len(alike)} columns {shown(alike[0])}; rename all but one")
        raise ValueError(f"column {shown(name)} could be any of {listing(alike)}; {advice}")

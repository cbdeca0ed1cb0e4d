"""What a user can say about a file where the file itself does not tell."""

import codecs
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from .._checks import require
from .._checks.brevity import shown

_TAB_SPELLINGS = ("\\t", "tab")  # a tab is hard to type in a shell


@dataclass
class Options:
    """Each field but `advice` is a flag of the command line, and has the same name in a config.

    `advice(option, value)` words the remedy in an error, such as "pass --no-quotes" or "set no_quotes = true".
    """

    advice: Callable[[str, str | bool], str]
    encoding: str | None = None
    separator: str | None = None
    names: Sequence[str] | None = None  # of the columns, in a file without a header
    row_names: bool = False  # whether each row starts with a cell that the header lacks
    no_quotes: bool = False
    backslash_quotes: bool = False
    backslash_escapes: bool = False
    decimal_comma: bool = False
    decimal_point: bool = False
    null: Sequence[str] = ()
    empty_rows: str | None = None  # "skip" or "keep"; None refuses them

    def __post_init__(self) -> None:
        if self.encoding is not None:
            try:
                "".encode(codecs.lookup(self.encoding).name)  # which also refuses codecs that are not for text
            except LookupError:
                raise ValueError(f"unknown encoding {shown(self.encoding)}") from None
        if self.decimal_comma and self.decimal_point:
            raise ValueError("a file cannot have both decimal commas and decimal points")
        if self.separator in _TAB_SPELLINGS:
            self.separator = "\t"
        if self.separator is not None and (not self.separator or set(self.separator) & set('\r\n"')):
            raise ValueError(f"the separator {shown(self.separator)} is empty, or has a quote or a line break")
        for text in self.names or ():
            require.typed(text, str, "a column's name")
        for text in self.null:
            require.typed(text, str, "the text for a null")

"""What the text of one id or number means. `cells` converts plain spellings in bulk, and asks here for the rest."""

import re
from decimal import Decimal

from .._checks.brevity import shown
from .options import Options

# How PostgreSQL and Hive, R, SQL clients, spreadsheets, Python and pandas write a missing value.
NULL_WORDS = ("\\N", "NA", "NULL", "null", "N/A", "n/a", "#N/A", "None", "<NA>")
NUMBER = r"[+-]?(([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?|(?i:nan|inf|infinity))"
THOUSANDS_OR_DECIMALS = r"[+-]?[1-9][0-9]{0,2}\.[0-9]{3}"  # such as 1.299
SHORTENED_ID = r"[1-9](\.[0-9]+)?[eE]\+[0-9]{2}"  # such as 1e+05, which as text is not the id 100000
FLOAT_DIGITS = 15  # an id with more may have been rounded on its way through a float64
ROUNDED_DIGITS = 6  # that printf's %g, and a spreadsheet's cell of the usual width, keep of a longer number

_NUMBER = re.compile(NUMBER)
_INTEGER = re.compile(r"[+-]?0*[0-9]{1,40}")
_GROUP_MARKS = ". \u00a0\u202f'"
_WITH_DECIMAL_COMMA = re.compile(
    rf"[+-]?([0-9]*|[1-9][0-9]{{0,2}}([{_GROUP_MARKS}][0-9]{{3}})+)(,[0-9]*)?([eE][+-]?[0-9]+)?"
)
_TO_DECIMAL_POINT = str.maketrans(",", ".", _GROUP_MARKS)
_WITH_GROUPS = re.compile(r"[+-]?[1-9][0-9]{0,2}([, \u00a0\u202f'][0-9]{3})+(\.[0-9]+)?")
_FLOAT = re.compile(r"[+-]?(?P<whole>[0-9]{1,40})(\.(?P<fraction>[0-9]{0,40}))?(?P<exponent>[eE][+-]?[0-9]{1,3})?")


class Unreadable(ValueError):
    """Text that is no spelling of a number at all, so that the caller may suggest what else it is."""


def _with_decimal_point(text: str, decimal_comma: bool) -> str:
    if not decimal_comma:
        return text
    if _WITH_DECIMAL_COMMA.fullmatch(text):
        return text.translate(_TO_DECIMAL_POINT)
    if "." in text and _NUMBER.fullmatch(text):
        raise ValueError(f"{shown(text)} has a decimal point, but the file was said to have decimal commas")
    return text


def _refusal(text: str, wanted: str, options: Options, decimal_comma: bool) -> ValueError:
    fault, as_point = f"{shown(text)} is not {wanted}", text.translate(_TO_DECIMAL_POINT)
    causes = ["if it has thousands separators, save the file without them"] if _WITH_GROUPS.fullmatch(text) else []
    if not decimal_comma and as_point != text and _WITH_DECIMAL_COMMA.fullmatch(text) and _NUMBER.fullmatch(as_point):
        causes.append(f"if it means {as_point:.60}, {options.advice('decimal_comma', True)}")
    return Unreadable("; ".join([fault, *causes]))


def _may_have_lost_digits(match: re.Match[str], value: int) -> bool:
    """Whether a writer may have rounded an id to give this float, such as 1.23457E+11."""
    digits, exponent = len(str(abs(value))), match["exponent"] or ""
    written = len((match["whole"] + (match["fraction"] or "")).lstrip("0"))
    if digits > FLOAT_DIGITS:
        return True
    if written >= digits:
        return False
    if exponent.startswith("E+"):  # a spreadsheet, which writes what the cell shows, and shortens from 12 digits up
        return written > 1 or digits >= 12
    return exponent.startswith("e+") and written == ROUNDED_DIGITS  # R, Python and Java write every digit but zeros


def read_id(text: str, options: Options, decimal_comma: bool) -> int | None:
    """An integer of any size, or None for a missing one. `text` has no spaces around it."""
    if text in NULL_WORDS or text.lower() == "nan":
        return None
    plain = _with_decimal_point(text, decimal_comma)
    if _INTEGER.fullmatch(plain):
        return int(Decimal(plain))  # `int` alone limits the number of leading zeros
    match = _FLOAT.fullmatch(plain)
    may_be_thousands = not decimal_comma and re.fullmatch(THOUSANDS_OR_DECIMALS, plain)
    if not match or may_be_thousands or (value := int(Decimal(plain))) != Decimal(plain):
        raise _refusal(text, "an integer id", options, decimal_comma)
    if _may_have_lost_digits(match, value):
        raise ValueError(
            f"{shown(text)} is not an integer id: it may have lost digits as a float; export the column as integers"
        )
    return value


def read_number(text: str, options: Options, decimal_comma: bool) -> float | None:
    """A number, or None for a missing one. `text` has no spaces around it."""
    if text in NULL_WORDS:
        return None
    plain = _with_decimal_point(text, decimal_comma)
    if not _NUMBER.fullmatch(plain):
        raise _refusal(text, f"a plain number, such as 1234{',' if decimal_comma else '.'}5", options, decimal_comma)
    return float(plain)


class DecimalMark:
    """Whether 1.299 is clear in one file. Spreadsheets write semicolons in the countries where it means 1299."""

    def __init__(self, separator: str | None, options: Options) -> None:
        self.is_settled = separator != ";" or options.decimal_comma or options.decimal_point
        self._options, self._doubt = options, ""

    def see(self, number: str, place: str) -> None:
        if re.fullmatch(THOUSANDS_OR_DECIMALS, number):
            self._doubt = self._doubt or f"{place}: {number} is ambiguous; if it means {number.replace('.', '')}"
        elif "." in number:
            self.is_settled = True

    def refuse_doubt(self) -> None:
        """Call this at the end of the file, since its last number may still settle the mark."""
        if self._doubt and not self.is_settled:
            comma, point = (self._options.advice(option, True) for option in ("decimal_comma", "decimal_point"))
            raise ValueError(f"{self._doubt}, {comma}, or else {point}")

"""The bodies of requests and replies. The OpenAPI document is made of these classes."""

from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct

from .._checks.brevity import shortened
from .._system.text import printable
from .options import MOST_IN_A_LIST, MOST_PLACES

JSON, ARROW = "application/json", "application/vnd.apache.arrow.stream"

# No type here nests without end, so the decoder refuses a deeply nested body at its third bracket.
_SHORT = Meta(max_length=MOST_IN_A_LIST)
Ids = Annotated[list[int | str], _SHORT]
Value = int | float | str | bool | None
Columns = dict[str, Annotated[list[Value | Annotated[list[Value], _SHORT]], _SHORT]]


class Rows(Struct, forbid_unknown_fields=True):
    """Each column has a value or a list for each row. `shared` has one row, which counts for all."""

    columns: Columns
    shared: Columns | None = None


class Lookup(Rows):
    """With `features`, only those are looked up, and only their keys are needed."""

    features: Annotated[list[str], _SHORT] | None = None


class Choosing(Struct, forbid_unknown_fields=True, kw_only=True):
    k: Annotated[int, Meta(ge=1, le=MOST_PLACES)] = 10
    allow: Ids | None = None
    filter: str | None = None


class ForUser(Choosing):
    """A user, a visitor's history, or both. With neither, the reply has the most popular items."""

    user: int | str | None = None
    history: Ids | None = None
    exclude: Ids | None = None


class ForSample(Choosing):
    """`columns` has one row, with the keys of the query's features."""

    columns: Columns
    exclude: Ids | None = None


class ForItem(Choosing):
    item: int | str


class Vectors(Struct):
    vectors: dict[str, list[list[float]]]
    version: str


class Items(Struct):
    items: list[int | str]
    scores: list[float]
    source: Literal["model", "popular", "none"]
    version: str


class Probabilities(Struct):
    probabilities: list[float]
    version: str


class Health(Struct):
    version: str


class FeatureFacts(Struct):
    keys: list[str]
    width: int
    rows: int
    format: str


class ModelFacts(Struct):
    """`refused` has the cause for each file that is not in use: under "model", "deltas" or "filters", by its name."""

    version: str
    routes: list[str]
    features: dict[str, FeatureFacts]
    filters: dict[str, int]
    refused: dict[str, dict[str, str]]


class Error(Struct):
    error: str


class Reply(NamedTuple):
    status: int
    body: bytes
    content_type: str = JSON

    @classmethod
    def of(cls, message: Any, status: int = 200) -> "Reply":
        return cls(status, msgspec.json.encode(message))


class Refusal(Exception):
    def __init__(self, status: int, cause: object) -> None:
        self.reply = Reply.of(Error(shortened(printable(str(cause)))), status)


def decoded(body: bytes, kind: type[Any]) -> Any:
    try:
        return msgspec.json.decode(body or b"{}", type=kind)
    except msgspec.ValidationError as error:
        raise Refusal(422, error) from None
    except ValueError as error:
        raise Refusal(400, error) from None

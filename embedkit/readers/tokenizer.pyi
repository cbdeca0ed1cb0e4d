from .._checks.coerce import Array
from .rows import Dialect

def split(text: bytes, dialect: Dialect) -> tuple[Array, Array, Array, Array, Array, int | None]: ...

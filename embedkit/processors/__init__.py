"""The built-in feature processors."""

from collections.abc import Callable

from ..protocols import Processor, hookimpl
from .modulo import Modulo
from .remap import Remap
from .truncate import Truncate
from .weights import PositionWeighted, Unweighted

__all__ = ["Modulo", "PositionWeighted", "Remap", "Truncate", "Unweighted"]


@hookimpl
def embedkit_processors() -> dict[str, Callable[..., Processor]]:
    return {
        "truncate": Truncate,
        "position_weighted": PositionWeighted,
        "modulo": Modulo,
        "remap": Remap,
        "unweighted": Unweighted,
    }

"""The built-in feature processors."""

from collections.abc import Callable

from ..plugins.hooks import hookimpl
from ..plugins.protocols import Processor
from .bucketize import Bucketize
from .constant import Constant
from .modulo import Cross, Hash, Modulo
from .remap import Remap, restore_remap
from .truncate import Truncate
from .vocabulary import Vocabulary, restore_vocabulary
from .weights import PositionWeighted, Unweighted

__all__ = [
    "Bucketize",
    "Constant",
    "Cross",
    "Hash",
    "Modulo",
    "PositionWeighted",
    "Remap",
    "Truncate",
    "Unweighted",
    "Vocabulary",
]


@hookimpl
def embedkit_processors() -> dict[str, Callable[..., Processor]]:
    return {
        "truncate": Truncate,
        "position_weighted": PositionWeighted,
        "modulo": Modulo,
        "remap": restore_remap,
        "vocabulary": restore_vocabulary,
        "hash": Hash,
        "bucketize": Bucketize,
        "cross": Cross,
        "constant": Constant,
        "unweighted": Unweighted,
    }

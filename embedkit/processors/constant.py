"""One row for every sample."""

import numpy as np

from ..batch import Batch
from ..plugins.protocols import ProcessorState


class Constant:
    """Gives every sample the row 0, whatever its key holds. A table behind it is a bias.

    Example:
        >>> ek.processors.Constant()(ek.Batch.from_lists({"k": ["tea", None]})).ids.tolist()
        [0, 0]
    """

    combines_keys = False
    pure = True
    table_rows = 1

    def __call__(self, batch: Batch) -> Batch:
        """The batch with one 0 in each bag."""
        return Batch(batch.keys, np.zeros(count := len(batch.keys) * batch.size, np.int32), np.arange(count + 1))

    def state(self) -> ProcessorState:
        """The name that a model file stores."""
        return ProcessorState("constant")

    def __repr__(self) -> str:
        return "Constant()"

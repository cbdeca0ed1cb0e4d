import numpy as np
import pytest
from reference import T

import embedkit as ek
from embedkit.backends import CpuBackend

TABLE = ek.Table("t", T)


def test_the_public_cpu_backend_conforms():
    ek.testing.check_backend(CpuBackend())


def test_it_checks_what_a_wrapping_backend_gives_it():
    lookup = CpuBackend().compile([ek.Feature("a", TABLE)], bad_ids="skip", threads=None)
    batch, out = ek.Batch.from_lists({"a": [[1, 99]]}), np.zeros((1, 4), np.float32)
    assert lookup(batch, out) == 1 and out.tolist() == T[1:2].tolist()
    for bad in np.zeros((1, 4), np.int8), np.zeros((1, 3), np.float32), np.broadcast_to(out, (1, 4)), None:
        with pytest.raises((TypeError, ValueError), match="out"):
            lookup(batch, bad)
    with pytest.raises(ValueError, match="'a' is a sequence"):
        CpuBackend().compile([ek.Feature("a", TABLE, pooling=None, length=2)], bad_ids="raise", threads=None)
    with pytest.raises(ValueError, match="bad_ids"):
        CpuBackend().compile([ek.Feature("a", TABLE)], bad_ids="ignore", threads=None)

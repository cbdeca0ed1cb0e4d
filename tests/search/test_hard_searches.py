"""Many more seeds than tests/native/kernels/test_screening.py has, which also runs under emulation and sanitizers."""

import numpy as np
import pytest
from hard_searches import KINDS, attack


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_screening_gives_the_bits_of_the_scan(kind):
    for seed in range(20):
        attack(np.random.default_rng([seed, KINDS.index(kind)]), kind)

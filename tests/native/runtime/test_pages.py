"""Arrays on huge pages."""

import mmap

import numpy as np
import pytest

import embedkit as ek
from embedkit._native.drivers.backward import Backward
from embedkit._native.drivers.descriptors import PooledFeature
from embedkit._native.runtime.pages import HUGE_PAGE, zeros_on_huge_pages
from embedkit.tables.formats import FLOAT32

LARGE_ALIGNMENT = HUGE_PAGE if hasattr(mmap, "MADV_HUGEPAGE") else 64


@pytest.mark.parametrize(("rows", "alignment"), [(1, 64), (1000, 64), (200_001, LARGE_ALIGNMENT)])
def test_arrays_are_zeroed_aligned_and_writable(rows, alignment):
    array = zeros_on_huge_pages((rows, 3), np.dtype(np.float32))
    assert (array.shape, array.dtype, array.ctypes.data % alignment) == ((rows, 3), np.float32, 0)
    array[-1] = 1
    assert array.sum() == 3


def test_a_backward_pass_that_is_repeated_settles_on_huge_pages():
    batch, grad = ek.Batch(["k"], np.zeros((9000, 1), np.int32), None), np.ones((9000, 64), np.float32)
    tables = [([(PooledFeature(FLOAT32.block(grad, 64), "sum"), batch, 0, grad, None)], True, None)]
    backward, memories = Backward(1), []
    for _ in range(3):
        assert backward.collect(tables, False) == [1]
        memories.append(backward.memory)
    assert memories[1] is memories[2]
    assert memories[1].ctypes.data % LARGE_ALIGNMENT == 0

"""What the drivers do with a format that a kernel lacks. No public call can ask for one."""

import numpy as np
import pytest
from reference import FORMATS

from embedkit._native.drivers.rowwise import transform
from embedkit.tables import formats


def block(format):
    layout = formats.LAYOUTS[format]
    return layout.block(np.zeros((3, layout.row_items(16)), layout.dtype), 16)


def test_the_reference_knows_every_format():
    assert sorted(FORMATS) == sorted(formats.FORMATS)


@pytest.mark.parametrize(("source", "target"), [("int8", "int4"), ("int2", "float16"), ("float16", "bfloat16")])
def test_a_missing_kernel_is_an_error(source, target):
    with pytest.raises(NotImplementedError, match="no kernel"):
        transform(block(source), block(target), False, 1)


def test_a_stated_width_must_match_the_rows():
    with pytest.raises(ValueError, match="int8 rows of width 16 have 24 entries, not 20"):
        formats.LAYOUTS["int8"].block(np.zeros((3, 20), np.uint8), 16)

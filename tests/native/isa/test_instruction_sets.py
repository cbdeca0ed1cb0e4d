import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from reference import ROOT

from embedkit._native.isa import selected as isa

RESULTS = """
    import hashlib, numpy as np, embedkit as ek
    from embedkit._native.isa import selected as isa
    values = np.random.default_rng(0).integers(-999, 999, (40, 36)).astype(np.float32) / 64
    digest = hashlib.sha256(ek.embedding_bag(values, np.arange(40), [0, 9, 40]))
    values[::3] = np.where(values[::3] < 0, np.copysign(0, values[::3] + 7), values[::3])  # zeros of both signs
    for format in ("int8", "int4", "int2", "int8_compact"):
        for optimize in (False, True):
            digest.update(ek.prepack(values, format, optimize=optimize))
    print(isa.active, digest.hexdigest())
"""
KERNEL_TESTS = [
    ROOT / "tests" / path for path in ("native/kernels", "engine/test_engine.py", "search/test_hard_searches.py")
]
others = pytest.mark.parametrize("name", [name for name in isa.available if name != isa.active])


@pytest.mark.slow
@others
def test_the_kernel_tests_pass_on(name):
    command = [sys.executable, "-P", "-m", "pytest", "-q", "-p", "no:cacheprovider", *KERNEL_TESTS]
    result = subprocess.run(command, env=os.environ | {"EMBEDKIT_ISA": name}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@others
def test_prepack_gives_the_same_bytes_on(python, name):
    assert python(RESULTS, EMBEDKIT_ISA=name).split() == [name, python(RESULTS).split()[1]]


def test_a_set_that_cannot_run_is_refused(python):
    foreign = "neon" if platform.machine() == "x86_64" else "avx2"
    assert f"EMBEDKIT_ISA is {foreign!r}, but" in python("import embedkit", fails=True, EMBEDKIT_ISA=foreign)


@pytest.mark.skipif(platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs qemu-x86_64")
@pytest.mark.parametrize(("cpu", "name"), [("Nehalem", "portable"), ("Haswell", "avx2")])
def test_an_older_cpu_gets_kernels_that_it_can_run(python, cpu, name):
    old = python(RESULTS, prefix=["qemu-x86_64", "-cpu", cpu], EMBEDKIT_ISA="", OPENBLAS_CORETYPE="Nehalem")
    assert old.split() == [name, python(RESULTS).split()[1]]


SCREENED = """
    import numpy as np, embedkit as ek
    from embedkit._native.isa import selected as isa
    values = np.random.default_rng(0).integers(-99, 99, (2000, 64)).astype(np.float32)
    print(isa.byte_dot, ek.top_k(values, values[:50], 3)[0].sum(), ek.Index(values).top_k(values[0], 3)[0].sum())
"""


@pytest.mark.slow
def test_the_byte_dot_instruction_can_be_switched_off(python):
    assert python(SCREENED, EMBEDKIT_BYTE_DOT="0").split() == ["None", *python(SCREENED).split()[1:]]
    assert "EMBEDKIT_BYTE_DOT must be 0 or 1" in python("import embedkit", fails=True, EMBEDKIT_BYTE_DOT="no")


@pytest.mark.slow
@pytest.mark.skipif(isa.active != "avx512" or platform.system() != "Linux", reason="reads Linux's list of x86 flags")
def test_vnni_is_detected(python):
    listed = "avx512_vnni" in Path("/proc/cpuinfo").read_text()
    assert python(SCREENED, EMBEDKIT_BYTE_DOT="").split()[0] == ("vnni" if listed else "None")

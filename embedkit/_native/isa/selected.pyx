"""Picks the kernels for this CPU. Importing a module built for another CPU kills the process."""

import os
from importlib import import_module
from importlib.util import find_spec

from cpython.pycapsule cimport PyCapsule_GetPointer


cdef extern from "isa/detect.h":
    bint cpu_has_avx512()
    bint cpu_has_avx2()
    bint cpu_has_neon()
    bint cpu_has_vnni()
    bint cpu_has_sdot()


def _choose(usable):
    wanted = os.environ.get("EMBEDKIT_ISA", "").strip().lower() or usable[0]
    if wanted not in usable:
        raise ImportError(f"EMBEDKIT_ISA is {wanted!r:.80}, but this CPU and build can run only: {', '.join(usable)}")
    return wanted


def _choose_byte_dot(isa):
    """The instruction that sums products of bytes for a search, which only some CPUs with these kernels have."""
    setting = os.environ.get("EMBEDKIT_BYTE_DOT", "").strip()
    if setting not in ("", "0", "1"):
        raise ImportError(f"EMBEDKIT_BYTE_DOT must be 0 or 1, not {setting!r:.80}")
    if setting == "0":
        return None
    if isa == "avx512" and cpu_has_vnni():
        return "vnni"
    return "sdot" if isa == "neon" and cpu_has_sdot() else None


cdef const Kernels* _kernels_of(str name) except NULL:
    module = import_module(f"embedkit._native.isa.{name}")
    return <const Kernels*>PyCapsule_GetPointer(module.kernels, "embedkit.kernels")


_best_first = {"avx512": cpu_has_avx512(), "avx2": cpu_has_avx2(), "neon": cpu_has_neon(), "portable": True}
available = tuple([name for name, runs in _best_first.items() if runs and find_spec(f"embedkit._native.isa.{name}")])
active = _choose(available)
kernels = _kernels_of(active)
narrow_kernels = _kernels_of("avx2") if active == "avx512" else kernels
lanes = kernels.lanes
byte_dot = _choose_byte_dot(active)

"""Builds the Cython extensions. Metadata is in pyproject.toml."""

import os
import sysconfig
import tempfile
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, LinkError

NATIVE = Path("embedkit/_native")
# No contraction and no fast-math: results must not depend on the compiler's choices.
FLAGS = ["-g0", "-ffp-contract=off", "-fwrapv", "-fno-math-errno", "-fno-strict-aliasing", "-fvisibility=hidden"]
# The loops unroll only at -O3, so a toolchain's usual -O2 is overridden. A lower level asks for a quick build.
QUICK = bool({"-O0", "-O1", "-Og"} & set(os.environ.get("CFLAGS", "").split()))
if not QUICK:
    FLAGS.append("-O3")
# GCC runs out of registers if it merges the loops into one function, or gives every row a pointer of its own.
LOOP_FLAGS = ["-fno-inline-functions-called-once", "-fno-ivopts"]
# Nor does it unroll a loop over 16 vectors unless it is allowed to.
LOOP_FLAGS.append("--param=max-completely-peeled-insns=2000")
# Vectors are passed only to inlined functions, so notes on their calling convention do not apply.
LOOP_FLAGS.append("-Wno-psabi")
AVX2_FLAGS = ["-mavx2", "-mfma", "-mf16c"]
AVX512_FLAGS = [*AVX2_FLAGS, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
ISA_FLAGS = {"avx512": AVX512_FLAGS, "avx2": AVX2_FLAGS, "neon": [], "portable": []}
VECTOR_UNITS = {"x86_64": ["avx512", "avx2"], "aarch64": ["neon"], "arm64": ["neon"]}
OPENMP_PROBE = "#include <omp.h>\nint probe(void) { return omp_get_max_threads(); }\n"


def extension(source, flags=(), macros=()):
    return Extension(
        ".".join(source.with_suffix("").parts),
        [str(source)],
        include_dirs=[str(NATIVE), numpy.get_include()],
        define_macros=[("NPY_NO_DEPRECATED_API", "NPY_1_7_API_VERSION"), *macros],
        extra_compile_args=[*FLAGS, *flags],
        depends=[str(header) for header in NATIVE.rglob("*.h")],
    )


def isa_source(isa):
    return NATIVE / f"isa/{isa}.pyx"


def isa_extension(isa):
    macros = [("EMBEDKIT_SIMD_HEADER", f'"isa/{isa}.h"')]
    if not QUICK:
        macros += [("CYTHON_INLINE", "inline __attribute__((always_inline))"), ("EMBEDKIT_SPECIALIZED", None)]
    return extension(isa_source(isa), [*ISA_FLAGS[isa], *LOOP_FLAGS], macros)


class BuildKernels(build_ext):
    """Compiles in parallel, and adds OpenMP where the compiler has it."""

    def finalize_options(self):
        super().finalize_options()
        self.parallel = self.parallel or os.cpu_count()

    def has_openmp(self):
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "probe.c")
            source.write_text(OPENMP_PROBE)
            try:
                objects = self.compiler.compile([str(source)], folder, extra_postargs=["-fopenmp"])
                self.compiler.link_shared_object(objects, "probe.so", folder, extra_postargs=["-fopenmp"])
            except (CompileError, LinkError):
                self.warn("this compiler has no OpenMP; embedkit will run on one thread")
                return False
        return True

    def build_extensions(self):
        if self.has_openmp():
            threads = next(module for module in self.extensions if module.name.endswith(".threads"))
            threads.extra_compile_args.append("-fopenmp")
            threads.extra_link_args.append("-fopenmp")
        super().build_extensions()


machine = sysconfig.get_platform().rsplit("-", 1)[-1]
isas = [*VECTOR_UNITS.get(machine, []), "portable"]  # the slowest to compile comes first
others = sorted(set(Path("embedkit").rglob("*.pyx")) - set(map(isa_source, ISA_FLAGS)))
setup(
    cmdclass={"build_ext": BuildKernels},
    ext_modules=cythonize(
        [*map(isa_extension, isas), *map(extension, others)],
        build_dir="build/cython",
        compiler_directives={
            "language_level": 3,
            "boundscheck": False,
            "wraparound": False,
            "cdivision": True,
            "auto_pickle": False,
        },
    ),
)

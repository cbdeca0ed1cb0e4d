"""Builds the Cython extensions. Metadata is in pyproject.toml."""

import os
import re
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
GCC_LOOP_FLAGS = ["-fno-inline-functions-called-once", "-fno-ivopts"]
# Nor does it unroll a loop over 16 vectors unless it is allowed to.
GCC_LOOP_FLAGS.append("--param=max-completely-peeled-insns=2000")
AVX2_FLAGS = ["-mavx2", "-mfma", "-mf16c"]
AVX512_FLAGS = [*AVX2_FLAGS, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
ISA_FLAGS = {"avx512": AVX512_FLAGS, "avx2": AVX2_FLAGS, "neon": [], "portable": []}
VECTOR_UNITS = {"x86_64": ["avx512", "avx2"], "aarch64": ["neon"], "arm64": ["neon"]}
GCC_PROBE = "#ifdef __clang__\n#error harmless: this is Clang, so the flags for GCC are left out\n#endif\nint probe;\n"
# For compiling and for linking. Apple's clang refuses -fopenmp, but its front end has OpenMP and can use LLVM's libomp.
OPENMP_FLAGS = [(["-fopenmp"], ["-fopenmp"]), (["-Xpreprocessor", "-fopenmp"], ["-lomp"])]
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


def architectures():
    """Those that the compiler builds for. On macOS, one module can hold code for several."""
    platform = sysconfig.get_platform()
    if platform.startswith("macosx") and (asked := re.findall(r"-arch\s+(\S+)", os.environ.get("ARCHFLAGS", ""))):
        return list(dict.fromkeys(asked))
    machine = platform.rsplit("-", 1)[-1]
    return ["x86_64", "arm64"] if machine == "universal2" else [machine]


def isa_flags(isa, architecture):
    """A universal module needs code for each architecture. Where `isa` is foreign, that code is never imported."""
    built = isa if isa in VECTOR_UNITS.get(architecture, []) else "portable"
    return [f'-DEMBEDKIT_SIMD_HEADER="isa/{built}.h"', *ISA_FLAGS[built]]


def isa_extension(isa, targets):
    if len(targets) == 1:
        flags = isa_flags(isa, targets[0])
    else:
        flags = [word for target in targets for flag in isa_flags(isa, target) for word in (f"-Xarch_{target}", flag)]
    macros = [("CYTHON_INLINE", "inline __attribute__((always_inline))"), ("EMBEDKIT_SPECIALIZED", None)]
    # Vectors are passed only to inlined functions, so notes on their calling convention do not apply.
    return extension(isa_source(isa), [*flags, "-Wno-psabi"], [] if QUICK else macros)


class BuildKernels(build_ext):
    """Compiles in parallel, and adds OpenMP and GCC's loop flags where the compiler has them."""

    def finalize_options(self):
        super().finalize_options()
        self.parallel = self.parallel or os.cpu_count()

    def can_build(self, code, compile_flags, link_flags=()):
        # macOS would leave symbols for later, and so accept a libomp that lacks one of the architectures.
        strictly = ["-Wl,-undefined,error"] if sysconfig.get_platform().startswith("macosx") else []
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "probe.c")
            source.write_text(code)
            try:
                objects = self.compiler.compile([str(source)], folder, extra_postargs=compile_flags)
                self.compiler.link_shared_object(objects, "probe.so", folder, extra_postargs=[*link_flags, *strictly])
            except (CompileError, LinkError):
                return False
        return True

    def add_openmp(self, module):
        for compile_flags, link_flags in OPENMP_FLAGS:
            if self.can_build(OPENMP_PROBE, compile_flags, link_flags):
                module.extra_compile_args += compile_flags
                module.extra_link_args += link_flags
                return
        self.warn("this compiler has no OpenMP; embedkit will run on one thread")

    def build_extensions(self):
        self.add_openmp(next(module for module in self.extensions if module.name.endswith(".threads")))
        if self.can_build(GCC_PROBE, []):
            for module in self.extensions:
                if module.name.rpartition(".isa.")[2] in ISA_FLAGS:
                    module.extra_compile_args += GCC_LOOP_FLAGS
        super().build_extensions()


targets = architectures()
# The slowest to compile comes first.
isas = [*dict.fromkeys(isa for target in targets for isa in VECTOR_UNITS.get(target, [])), "portable"]
if os.environ.get("EMBEDKIT_PORTABLE_ONLY"):  # for tests of packaging and of other Pythons, in a third of the time
    isas = ["portable"]
others = sorted(set(Path("embedkit").rglob("*.pyx")) - set(map(isa_source, ISA_FLAGS)))
setup(
    cmdclass={"build_ext": BuildKernels},
    ext_modules=cythonize(
        [*(isa_extension(isa, targets) for isa in isas), *map(extension, others)],
        build_dir="build/cython",
        cache="CYTHON_CACHE_DIR" in os.environ,
        compiler_directives={
            "language_level": 3,
            "boundscheck": False,
            "wraparound": False,
            "cdivision": True,
            "auto_pickle": False,
            "freethreading_compatible": True,  # embedkit/_native/README.md lists what guards the shared state
        },
    ),
)

"""What setup.py asks of the compiler on each platform. Nothing is compiled."""

import runpy
import shlex
import shutil
import subprocess
import sysconfig

import pytest
from reference import ROOT

BOTH = "-arch arm64 -arch x86_64"


@pytest.fixture
def isa_modules(monkeypatch):
    setuptools, cython = pytest.importorskip("setuptools"), pytest.importorskip("Cython.Build")

    def modules_for(platform, archflags):
        modules = []
        monkeypatch.chdir(ROOT)
        monkeypatch.setenv("ARCHFLAGS", archflags)
        monkeypatch.setattr(sysconfig, "get_platform", lambda: platform)
        monkeypatch.setattr(cython, "cythonize", lambda extensions, **_: modules.extend(extensions))
        monkeypatch.setattr(setuptools, "setup", lambda **_: None)
        runpy.run_path("setup.py")
        flags = {module.name.rpartition(".")[2]: module.extra_compile_args for module in modules}
        return {name: words for name, words in flags.items() if "EMBEDKIT_SIMD_HEADER" in " ".join(words)}

    return modules_for


@pytest.mark.parametrize(
    ("platform", "archflags", "expected"),
    [
        ("linux-x86_64", BOTH, "avx2 avx512 portable"),
        ("linux-aarch64", "", "neon portable"),
        ("linux-riscv64", "", "portable"),
        ("macosx-11.0-arm64", "-arch x86_64", "avx2 avx512 portable"),
        ("macosx-10.9-universal2", "-arch arm64", "neon portable"),
        ("macosx-10.9-universal2", "", "avx2 avx512 neon portable"),
        ("macosx-11.0-arm64", BOTH, "avx2 avx512 neon portable"),
    ],
)
def test_each_target_gets_its_kernels(isa_modules, platform, archflags, expected):
    assert sorted(isa_modules(platform, archflags)) == expected.split()


@pytest.mark.skipif(not shutil.which("clang"), reason="needs Clang")
@pytest.mark.parametrize(("isa", "home"), [("avx512", "x86_64"), ("avx2", "x86_64"), ("neon", "arm64")])
def test_each_half_of_a_universal_module_gets_its_own_flags(isa_modules, isa, home):
    flags = isa_modules("macosx-10.9-universal2", "")[isa]
    command = ["clang", "-###", "--target=x86_64-apple-macos11", *BOTH.split(), *flags, "-c", "-xc", "/dev/null"]
    plan = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    jobs = [shlex.split(line) for line in plan.splitlines() if '"-cc1"' in line]
    assert len(jobs) == 2 and "error:" not in plan
    for job in jobs:
        is_home = job[job.index("-triple") + 1].startswith(home)
        headers = [word for word in job if word.startswith("EMBEDKIT_SIMD_HEADER")]
        assert headers == [f'EMBEDKIT_SIMD_HEADER="isa/{isa if is_home else "portable"}.h"']
        assert ("+avx2" in job) == (is_home and home == "x86_64")

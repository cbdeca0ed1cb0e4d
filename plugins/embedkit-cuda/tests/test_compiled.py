"""What NVRTC makes of the kernel. Compiling needs no GPU."""

import re
import tomllib
from collections import Counter
from functools import cache
from importlib import metadata
from pathlib import Path

import pytest
from embedkit_cuda import layout, runtime


@cache
def compiled(target, *options):
    from cupy_backends.cuda.libs import nvrtc

    program = nvrtc.createProgram(runtime.SOURCE, "lookup.cu", (), ())
    try:
        nvrtc.compileProgram(program, [*runtime.OPTIONS, *options, "-ftz=true", f"-arch={target}"])  # CuPy adds -ftz
    finally:
        assert not nvrtc.getProgramLog(program)
    return nvrtc.getCUBIN(program) if target.startswith("sm") else nvrtc.getPTX(program).decode()


@pytest.mark.parametrize("architecture", [75, 90])
def test_nvrtc_compiles_vector_loads_and_nothing_that_the_shim_cannot_run(architecture):
    ptx = compiled(f"compute_{architecture}")
    assert compiled(f"sm_{architecture}").startswith(b"\x7fELF")
    assert ".entry lookup" in ptx and re.search(r"ld\.global\.nc\.v4\.[fb]32", ptx)
    assert not [word for word in ("bar.sync", "barrier", "shfl", ".shared", ".local") if word in ptx]


@pytest.mark.parametrize("architecture", [75, 90])
def test_four_rows_are_loaded_before_any_is_decoded(architecture):
    # Decoding converts or multiplies, so the loads between two such instructions are in flight together.
    stretches = re.split(r"\b(?:cvt|fma|mul)\.\S*f32", compiled(f"compute_{architecture}"))
    loads = [re.findall(r"ld\.global\.nc\.(?:v(\d)\.)?[a-z](\d+)", stretch) for stretch in stretches]
    together = [Counter(f"{lanes or 1}x{bits}" for lanes, bits in stretch) for stretch in loads]
    words_of_a_row = {
        "float32": ["4x32"],
        "float16": ["2x32"],
        "bfloat16": ["2x32"],
        "int8": ["1x32"] * 3,
        "int8_compact": ["1x32"] * 3,
        "int4": ["1x16", "1x32"],
        "int2": ["1x8", "1x32"],
    }
    for format in layout.FORMATS:
        four_rows = Counter(words_of_a_row[format] * 4)
        matches = [stretch for stretch in together if stretch >= four_rows]
        assert matches, format
        together.remove(matches[0])


def test_each_extra_asks_cupy_for_the_toolkit():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    assert project["optional-dependencies"] == {f"cuda{n}": [f"cupy-cuda{n}x[ctk]>=14"] for n in (12, 13)}


@pytest.mark.skipif(not list(metadata.distributions(name="cuda-toolkit")), reason="CuPy's ctk extra is not installed")
def test_the_extra_compiles_without_a_system_toolkit():
    # CuPy 14 looks for these headers with cuda.pathfinder, and may demand them whatever the source includes.
    from cuda.pathfinder import find_nvidia_header_directory

    headers = Path(find_nvidia_header_directory("cudart"))
    assert "site-packages" in headers.parts and (headers / "cuda_runtime.h").exists()
    assert compiled("sm_90", f"-I{headers}").startswith(b"\x7fELF")

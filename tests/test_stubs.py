"""Holds each .pyi file to the compiled module that it describes."""

import os
import subprocess
import sys

import pytest
from reference import ROOT

CYTHON_ADDS = r".*\.(__test__|__pyx_capi__)"
# A compiled special method shows no signature, which stubtest accepts only beside a stub that has parameters.
UNKNOWABLE = r".*\.((Edit|Sighting|Stamping)\.__call__|Gate\.__init__)"


@pytest.mark.slow
def test_every_compiled_module_matches_its_stub(tmp_path):
    # An instruction set's module only includes the kernel body, and may not run on this CPU.
    sources = [path for path in (ROOT / "embedkit").rglob("*.pyx") if not path.with_suffix(".h").exists()]
    assert [path for path in sources if not path.with_suffix(".pyi").exists()] == []
    modules = [".".join(path.relative_to(ROOT).with_suffix("").parts) for path in sources]
    (tmp_path / "allowed").write_text(f"{CYTHON_ADDS}\n{UNKNOWABLE}")
    options = ["--allowlist", "allowed", "--ignore-disjoint-bases", "--mypy-config-file", ROOT / "pyproject.toml"]
    result = subprocess.run(
        [sys.executable, "-m", "mypy.stubtest", *options, *modules],
        cwd=tmp_path,
        env=os.environ | {"MYPYPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr

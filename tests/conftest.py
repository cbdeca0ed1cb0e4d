import os
import subprocess
import sys
import textwrap

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

collect_ignore = ["install"]  # `tox -e install` runs these, where embedkit is absent

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=120, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def python(tmp_path):
    """Runs code in a fresh interpreter, outside the checkout, and returns what it printed."""

    def run(code, *, prefix=(), fails=False, **environment):
        result = subprocess.run(
            [*prefix, sys.executable, "-c", textwrap.dedent(code)],
            cwd=tmp_path,
            env=os.environ | environment,
            capture_output=True,
            text=True,
            timeout=240,
        )
        assert bool(result.returncode) == fails, result.stderr
        return (result.stderr if fails else result.stdout).strip()

    return run


@pytest.fixture
def install(tmp_path):
    """Lays out a one-module distribution with an entry point, where the `python` fixture finds it."""

    def add(name, source):
        (tmp_path / f"{name}.py").write_text(textwrap.dedent(source))
        metadata = tmp_path / f"{name}-1.dist-info"
        metadata.mkdir()
        (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
        (metadata / "entry_points.txt").write_text(f"[embedkit]\n{name} = {name}\n")

    return add


@pytest.fixture
def example_plugins(monkeypatch):
    """Registers example_plugins.py in this process, as an entry point would."""
    import example_plugins

    from embedkit.plugins import registry

    registry.registry.plugins()
    monkeypatch.setitem(registry.registry._plugins, "examples", registry._offers(example_plugins))

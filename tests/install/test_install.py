"""Installs the committed project as users do, and uses it outside the checkout. Run `tox -e install`."""

import os
import re
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
EXAMPLE = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
PLUGINS = ["recency", "ftrl", "dask", "cuda"]


def python(*arguments, cwd, fails=False, **environment):
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True, timeout=900)
    assert bool(result.returncode) == fails, result.stdout + result.stderr
    return result.stderr if fails else result.stdout


def install(folder, *requirements, **environment):
    python(
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-cache-dir",
        "--target",
        "site",
        *requirements,
        cwd=folder,
        **environment,
    )
    return lambda *arguments: python(*arguments, cwd=folder, PYTHONPATH=str(folder / "site"))


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clone")
    subprocess.run(["git", "clone", "-q", ROOT, folder], check=True)
    return folder


@pytest.fixture(scope="module")
def sdist(clone, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    python("-m", "build", "--sdist", "--outdir", folder, clone, cwd=folder)
    return next(folder.glob("*.tar.gz"))


@pytest.fixture(scope="module")
def wheel(clone, tmp_path_factory):
    """The wheel that WHEEL names, or a new one. These tests are about packaging, so its kernels need not be quick."""
    if os.environ.get("WHEEL"):
        return os.environ["WHEEL"]
    folder = tmp_path_factory.mktemp("wheel")
    python("-m", "pip", "wheel", "--no-deps", f"git+file://{clone}", cwd=folder, CFLAGS="-O1")
    return str(next(folder.glob("*.whl")))


def test_an_unbuilt_checkout_says_what_to_do(clone):
    assert "pip install -e ." in python("-c", "import embedkit", cwd=clone, fails=True)


def test_the_sdist_holds_every_source(clone, sdist):
    tracked = subprocess.check_output(["git", "ls-files", "embedkit"], cwd=clone, text=True).split()
    with tarfile.open(sdist) as archive:
        assert set(tracked) <= {name.partition("/")[2] for name in archive.getnames()}


def test_the_wheel_and_the_plugins(clone, wheel, tmp_path):
    plugins = [f"git+file://{clone}#subdirectory=plugins/embedkit-{name}" for name in PLUGINS]
    run = install(tmp_path, wheel, *plugins)
    run("-c", f"{EXAMPLE}\nimport embedkit_dask, embedkit_cuda.runtime\nek.make_processor('recency', half_life=2)")
    report = run("site/bin/embedkit", "info")
    assert "recency" in report and "ftrl" in report and "cuda" in report and "without OpenMP" not in report
    assert (tmp_path / "site/embedkit/py.typed").exists() and (tmp_path / "site/embedkit/batch/jagged.pyi").exists()


@pytest.mark.parametrize("name", ["recency", "ftrl"])
def test_an_example_plugin_passes_its_own_tox_run(clone, wheel, tmp_path, name):
    tox, folder = ["-m", "tox", "--workdir", tmp_path], clone / f"plugins/embedkit-{name}"
    assert " passed" in python(*tox, cwd=folder, EMBEDKIT_SOURCE=wheel)


@pytest.mark.parametrize("name", ["my_recency", "my_momentum"])
def test_a_plugin_from_the_manual_passes_its_own_tox_run(clone, wheel, tmp_path, name):
    files = re.findall(rf"```\w+\n# file: {name}/(.*?)\n(.*?)```", (clone / "docs/plugins.md").read_text(), re.DOTALL)
    for file, text in files:
        (tmp_path / file).write_text(text)
    assert "1 passed" in python("-m", "tox", cwd=tmp_path, EMBEDKIT_SOURCE=wheel)


def test_the_sdist_with_a_compiler_that_lacks_openmp(sdist, tmp_path):
    compiler = tmp_path / "cc-without-openmp"
    compiler.write_text('#!/bin/sh\ncase "$*" in *-fopenmp*) exit 1;; esac\nexec cc "$@"\n')
    compiler.chmod(0o755)
    run = install(tmp_path, sdist, CC=str(compiler), CFLAGS="-O0", EMBEDKIT_PORTABLE_ONLY="1")
    run("-c", f"{EXAMPLE}\nassert (ek.embedding(np.ones((1, 64)), [0] * 99_999, threads=4) == 1).all()")
    assert "threads: 1 (built without OpenMP)" in run("-m", "embedkit", "info")


@pytest.mark.parametrize("order", ["torch, embedkit as ek", "embedkit as ek, torch"])
def test_a_repaired_wheel_beside_pytorch(wheel, tmp_path, order):
    python("-m", "auditwheel", "repair", "-w", tmp_path, wheel, cwd=tmp_path)
    code = f"""if True:
        import os, signal, numpy as np, {order}
        table, ids = torch.rand(100, 64), torch.randint(100, (20_000, 10))
        theirs = torch.nn.functional.embedding_bag(ids, table, mode="sum").numpy()
        def same():
            return np.allclose(ek.embedding_bag(table, ids, None, threads=2), theirs)
        before = same()
        if os.fork() == 0:
            signal.alarm(60)
            os._exit(0 if same() else 1)
        print(before, os.wait()[1], same())
    """
    assert install(tmp_path, next(tmp_path.glob("*.whl")))("-c", code) == "True 0 True\n"
    assert list(tmp_path.glob("site/embedkit_recsys.libs/libgomp*"))

import sys

import pytest
from embedkit_cuda import runtime
from emulator import Emulator, build_shim


@pytest.fixture(scope="session")
def shim(tmp_path_factory):
    return build_shim(runtime.SOURCE, tmp_path_factory.mktemp("shim"))


@pytest.fixture
def emulator(shim, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", Emulator(shim))
    return sys.modules["cupy"]


@pytest.fixture
def gpu():
    try:
        return runtime.working_cupy()
    except (ImportError, RuntimeError) as error:
        pytest.skip(str(error))


@pytest.fixture(params=["emulator", "gpu"])
def cupy(request):
    return request.getfixturevalue(request.param)

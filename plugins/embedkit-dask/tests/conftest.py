"""A cluster for each test file, and a saved model."""

import pytest
from clusters import LIMIT, TABLE, local_client, wait_until_released

import embedkit as ek


@pytest.fixture(scope="module")
def client():
    with local_client(n_workers=2, memory_limit=LIMIT) as client:
        yield client


@pytest.fixture
def idle(client):
    """The client, once the engines of earlier tests have left its workers."""
    wait_until_released(client)
    return client


@pytest.fixture
def path(tmp_path):
    ek.save(ek.Engine([ek.Feature("f", TABLE, pooling="mean")]), tmp_path / "model")
    return tmp_path / "model"

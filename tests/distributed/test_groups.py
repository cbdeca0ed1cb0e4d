import pytest
import torch.distributed

from embedkit._native.runtime import quota
from embedkit.distributed import DistributedBackend, planning


@pytest.fixture
def start(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = torch.distributed.HashStore()
    yield lambda backend: torch.distributed.init_process_group(backend, store=store, rank=0, world_size=1)
    torch.distributed.destroy_process_group()


def test_a_group_that_cannot_send_cpu_memory_is_refused(start):
    start("cuda:gloo")
    with pytest.raises(ValueError, match=r'cannot send CPU memory.*new_group\(backend="gloo"\)'):
        DistributedBackend()
    assert "rank 0 of 1" in repr(DistributedBackend(torch.distributed.new_group(backend="gloo")))


@pytest.mark.parametrize("backend", ["gloo", "cpu:gloo,cuda:gloo"])
def test_a_group_with_a_cpu_backend_is_taken(start, backend):
    start(backend)
    assert "rank 0 of 1" in repr(DistributedBackend())


def test_ranks_share_their_cgroups_memory(monkeypatch):
    monkeypatch.setattr(quota, "memory_limit", lambda: 8000)
    assert planning.memory_for_a_rank(2) == 3000

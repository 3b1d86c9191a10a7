import pytest
import torch
import torch.distributed as distributed

from tests.adapters.transformers.conftest import enable  # noqa: F401


@pytest.fixture
def process_group(monkeypatch):
    """Starts a job of one rank, in this process, on the given store."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    yield lambda store: distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    if distributed.is_initialized():
        distributed.destroy_process_group()


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)

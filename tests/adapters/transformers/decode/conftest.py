import pytest

from tests.adapters.transformers.models import build


@pytest.fixture(autouse=True)
def _replaying(_clean_slate, graphs, short_stages, device, monkeypatch):
    if device.type == "cpu":
        # Triton's interpreter is slow, and cannot run on two threads.
        monkeypatch.setenv("ROCM_ACCEL_ROPE", "torch")


@pytest.fixture
def llama(device):
    return build("llama", device).eval()

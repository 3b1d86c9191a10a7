import pytest

from tests.adapters.transformers.models import build


@pytest.fixture(autouse=True)
def _replaying(graphs, short_stages):
    pass


@pytest.fixture
def llama(device):
    return build("llama", device).eval()

import pytest

from rocm_accel.adapters.transformers.loss import deferred_head
from rocm_accel.routing.op import Baseline
from tests.adapters.transformers.loss.support import watch_products


@pytest.fixture(autouse=True)
def _any_size(monkeypatch):
    """On a GPU, these tiny models would stay with the host."""
    monkeypatch.setattr(deferred_head, "baseline_of", lambda call: Baseline.UNFUSED)


@pytest.fixture
def products(monkeypatch):
    return watch_products(monkeypatch)

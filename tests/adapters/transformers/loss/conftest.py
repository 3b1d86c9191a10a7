import pytest

from tests.adapters.transformers.loss.support import watch_products


@pytest.fixture
def products(monkeypatch):
    return watch_products(monkeypatch)

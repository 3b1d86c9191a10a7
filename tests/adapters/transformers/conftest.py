import pytest

import rocm_accel
from tests.support import ATTENTION


def pytest_collection_modifyitems(items):
    """Each ``enable()`` patches every model that has been imported, so the file with the most runs last."""
    items.sort(key=lambda item: item.nodeid.startswith("tests/adapters/transformers/test_models.py"))


@pytest.fixture
def enable(device):
    """Routes everything that can be served. On a GPU, calls this small are otherwise left to the host."""
    # Naming a back end would also give the host torch each call of SDPA in a compiled graph.
    named = {} if device.type == "cpu" else {"attention": ATTENTION, "hosts": ["transformers", "peft"]}
    return lambda **options: rocm_accel.enable(**{"anywhere": True, **named, **options})


@pytest.fixture
def as_host_code(request, monkeypatch):
    """The test file's functions pass for transformers' own, so that only a probe can turn them down."""
    monkeypatch.setitem(vars(request.module), "__name__", "transformers.models.made_up")

import pytest

import rocm_accel
from tests.support import ATTENTION


@pytest.fixture
def enable(device):
    """Routes everything that can be served. On a GPU, calls this small are otherwise left to the host."""
    named = {} if device.type == "cpu" else {"attention": ATTENTION}
    return lambda **options: rocm_accel.enable(**{"anywhere": True, **named, **options})

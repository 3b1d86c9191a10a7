import pytest

import rocm_accel
from tests.support import ATTENTION
from tests.transformers_host.models import IS_V5


@pytest.fixture
def enable(device):
    """Routes everything that can be served. On a GPU, calls this small are otherwise left to the host."""
    named = {} if device.type == "cpu" else {"attention": ATTENTION}
    if device.type == "cpu" and not IS_V5:
        # Triton's interpreter is slow. It runs whole models on 5.x, and each RoPE function on both.
        named["rope"] = "torch"
    return lambda **options: rocm_accel.enable(**{"anywhere": True, **named, **options})

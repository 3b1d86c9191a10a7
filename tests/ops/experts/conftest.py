import pytest
import torch

import rocm_accel


@pytest.fixture(params=["triton", "torch"])
def backend(request, routes):
    """Each back end in turn, which must then have served every call of the test."""
    rocm_accel.enable(experts=request.param, strict=True)
    yield request.param
    assert routes.backends("experts") == {request.param}


@pytest.fixture
def nan_filled_memory():
    """Deterministic mode fills new tensors with NaN, or with the largest integer."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)

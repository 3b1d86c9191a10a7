import pytest
import torch

from tests.adapters.transformers.hybrids import has_functions


@pytest.fixture(autouse=True)
def _exact_convolutions(request, monkeypatch):
    """Stock's convolutions would otherwise run in TF32 on a GPU."""
    if not has_functions() and "older" not in request.node.name:
        pytest.skip("this transformers has no causal_conv1d_fn of its own")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)

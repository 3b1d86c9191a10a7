"""The size limit of kernels that compute addresses in 32 bits."""

from __future__ import annotations

from torch import Tensor

MAX_OFFSET = 2**31 - 1


def extent(tensor: Tensor) -> int:
    """Count the elements from a tensor's first to its last. A view can span far more than it holds."""
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))

"""The dtypes that kernels take, and the one that plain PyTorch computes in."""

from __future__ import annotations

import torch


def working_dtype(*dtypes: torch.dtype) -> torch.dtype:
    return torch.float64 if torch.float64 in dtypes else torch.float32

"""The dtypes that kernels take, and the one that plain PyTorch computes in."""

from __future__ import annotations

import torch

HALVES = (torch.float16, torch.bfloat16)
UP_TO_SINGLE = (*HALVES, torch.float32)
UP_TO_DOUBLE = (*UP_TO_SINGLE, torch.float64)


def working_dtype(*dtypes: torch.dtype) -> torch.dtype:
    return torch.float64 if torch.float64 in dtypes else torch.float32

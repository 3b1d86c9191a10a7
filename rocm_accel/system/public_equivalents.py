"""Slower, public ways to what some of torch's private names give. ``torch_internals`` falls back on them."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import torch
from torch.utils.checkpoint import create_selective_checkpoint_contexts

_ANY_TENSOR = torch.empty(0, device="cpu")
is_jit_tracing = torch.jit.is_tracing  # type: ignore[attr-defined]
#: A selective checkpoint's contexts are dispatch modes.
TorchDispatchMode = type(create_selective_checkpoint_contexts([])[0]).__mro__[-2]


class _WithoutSetupContext(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any) -> None:
        """Every ``torch.func`` transform refuses a function of this older style."""


def are_functorch_transforms_active() -> bool:
    try:
        _WithoutSetupContext.apply()
    except RuntimeError:
        return True
    return False


def forward_ad_level(forward_ad: ModuleType) -> int:
    """Outside any level, a tensor is unpacked as itself and not as a view."""
    return -1 if forward_ad.unpack_dual(_ANY_TENSOR).primal is _ANY_TENSOR else 0

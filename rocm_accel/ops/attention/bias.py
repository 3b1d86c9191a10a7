"""The biases that no fused kernel gets right."""

from __future__ import annotations

import torch
from torch import Tensor

from rocm_accel.ops.attention.call import FULL, Window
from rocm_accel.system import devices

#: Beyond this, fp32 cannot hold a row's log-sum-exp finely enough for the backward to rebuild its weights.
_LARGEST_ROW_MAXIMUM = 3e4


def distinct(tensor: Tensor) -> Tensor:
    """Undoes ``expand``."""
    return tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]


def why_degenerate(bias: Tensor, window: Window, top_left: bool) -> str | None:
    """The bias's last two axes are the queries and the keys. This waits for the device."""
    if devices.is_capturing(bias.device):
        return "a bias cannot be checked during graph capture"
    queries, keys = bias.shape[-2:]
    values = distinct(bias.detach())
    if window != FULL:
        positions = torch.arange(queries, device=bias.device) + (0 if top_left else keys - queries)
        values = values.where(window.visible(positions, keys), -torch.inf)
    highest = values.amax(-1)
    if ((highest.abs() > _LARGEST_ROW_MAXIMUM) & highest.isfinite()).any():
        return "the bias hides all keys of a query with a large finite number; use -inf"
    return None

"""The head and its cross-entropy in plain PyTorch, with all the logits in memory."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from rocm_accel.ops.loss.call import LossCall
from rocm_accel.ops.shared.precision import working_dtype


def head_product(hidden: Tensor, weight: Tensor, bias: Tensor | None, adapter: Tensor | None) -> Tensor:
    # Frameworks replace F.linear.
    linear = torch.ops.aten.linear
    if adapter is None:
        return linear(hidden, weight, bias)
    wide, low = hidden.split((weight.shape[1], adapter.shape[1]), -1)
    return linear(wide, weight, bias) + linear(low, adapter)


def reference_logits(call: LossCall) -> Tensor:
    """The product is in the call's dtype, as in a model, and the rest in fp32 or better."""
    logits = head_product(call.hidden, call.weight, call.bias, call.adapter).to(
        working_dtype(call.hidden.dtype)
    )
    if call.scale != 1:
        logits = logits * call.scale
    return logits if call.softcap is None else call.softcap * torch.tanh(logits / call.softcap)


def reference_loss(call: LossCall) -> Tensor:
    return F.cross_entropy(
        reference_logits(call), call.labels, ignore_index=call.ignore_index, reduction=call.reduction
    )

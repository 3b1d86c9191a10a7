"""The experts in plain, differentiable PyTorch."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from rocm_accel.ops.experts.call import ExpertsCall


def reference_experts(call: ExpertsCall, static_shapes: bool = False) -> Tensor:
    """Computes in the tensors' own dtype, and sums over a token's experts in at least fp32.

    With ``static_shapes``, which tracers and ``vmap`` need, every expert processes every token.
    """
    out = torch.zeros_like(call.x, dtype=torch.promote_types(call.x.dtype, torch.float32))
    every_token = torch.arange(len(out), device=out.device)
    for expert, (up, down) in enumerate(zip(call.up_weight, call.down_weight, strict=True)):
        up_bias, down_bias = (
            None if bias is None else bias[expert] for bias in (call.up_bias, call.down_bias)
        )
        is_chosen = call.expert_index == expert
        scales = call.routing_weights.to(out.dtype).where(is_chosen, 0).sum(1, keepdim=True)
        tokens = every_token if static_shapes else every_token[is_chosen.any(1)]
        hidden = call.activate(functional.linear(call.x[tokens], up, up_bias))
        result = functional.linear(hidden.to(down.dtype), down, down_bias)
        out = out.index_add(0, tokens, result * scales[tokens])
    return out.to(call.x.dtype)

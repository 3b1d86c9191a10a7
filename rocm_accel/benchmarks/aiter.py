"""What our layer adds to AITER's Triton kernels: a direct call beside the same kernel through us."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from rocm_accel import attention, rope
from rocm_accel.benchmarks.peers import OURS, has_aiter
from rocm_accel.benchmarks.rope import BATCH, SHAPES, TOKENS, Pass, rotary_angles
from rocm_accel.measuring import session
from rocm_accel.measuring.comparison import Comparison, Contender, Setup, Work
from rocm_accel.ops.attention.backends import aiter_triton as aiter_attention
from rocm_accel.ops.rope.backends import aiter_triton as aiter_rope
from rocm_accel.ops.rope.call import RopeCall, RopeForm

_DIRECT = "direct call"


def _rope_case(setup: Setup, heads: int, head_dim: int, backward: bool) -> Comparison:
    length = setup.length(TOKENS)
    x, angles = setup.random(length, BATCH, heads, head_dim), rotary_angles(length, head_dim, setup.device)
    timed = Pass(RopeCall.of((x,), angles, None, RopeForm("sbhd", head_dim), x.dtype), backward)

    def direct() -> Work:
        kernel = getattr(aiter_rope.installed().load(), "rope_bwd" if backward else "rope_fwd")
        return lambda: [kernel(timed.operand, angles[:, None, None], 0, False, False)]

    ours = timed.contender(
        OURS,
        lambda: lambda x: [rope(x, angles=angles, layout="sbhd")],
        within=functools.partial(session.enabled, rope="aiter-triton", strict=True),
    )
    return Comparison([Contender.of(_DIRECT, direct), ours], "kernel", timed.expected)


def _attention_case(setup: Setup) -> Comparison:
    inputs = [setup.random(2, setup.length(4096), heads, 128).requires_grad_() for heads in (32, 8, 8)]
    grad = torch.randn_like(inputs[0])

    def causal(function: Callable[..., Tensor]) -> Work:
        def work() -> list[Tensor]:
            out = function(*inputs, causal=True)
            return [out, *torch.autograd.grad(out, inputs, grad.to(out.dtype))]

        return work

    exact = causal(lambda *tensors, causal: attention(*(x.float() for x in tensors), causal=causal))()

    contenders = [
        Contender.of(_DIRECT, lambda: causal(aiter_attention.installed().load().flash_attn_func)),
        Contender.of(
            OURS,
            lambda: causal(attention),
            functools.partial(session.enabled, attention="aiter-triton", strict=True),
        ),
    ]
    return Comparison(contenders, "step", [result.detach().cpu() for result in exact])


def cases() -> dict[str, Callable[[Setup], Comparison]]:
    if not has_aiter(session.best_device()):
        return {}
    return {
        **{
            f"aiter-rope-{heads}x{head_dim}-{direction}": functools.partial(
                _rope_case, heads=heads, head_dim=head_dim, backward=direction == "backward"
            )
            for heads, head_dim in SHAPES
            for direction in ("forward", "backward")
        },
        "aiter-attention": _attention_case,
    }

"""A model's own call of ``scaled_dot_product_attention``, without and with the host torch."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from rocm_accel.benchmarks.comparison import OURS, Cases, Comparison, Setup, both_passes
from rocm_accel.measuring import session
from rocm_accel.measuring.timing import Contender

_LENGTH, _HEADS, _KEY_HEADS, _HEAD_SIZE = 4096, 32, 8, 128


def cases(setup: Setup) -> Cases:
    yield "sdpa-math", partial(_on_the_math_kernel, setup, is_padded=False)
    yield "sdpa-math-padded", partial(_on_the_math_kernel, setup, is_padded=True)
    yield "sdpa-fused", partial(_fused, setup)


def _on_the_math_kernel(setup: Setup, is_padded: bool) -> Comparison:
    """No fused kernel takes five axes, so with one more than usual any GPU does what such a Radeon does."""
    length = setup.length(_LENGTH)
    inputs = [setup.random(1, 2, n, length, _HEAD_SIZE) for n in (_HEADS, _KEY_HEADS, _KEY_HEADS)]
    grad = torch.randn_like(inputs[0])
    lengths = torch.tensor([length, length // 2], device=setup.device)[:, None, None, None]
    mask = torch.arange(length, device=setup.device) < lengths if is_padded else None
    attend = partial(scaled_dot_product_attention, attn_mask=mask, is_causal=not is_padded, enable_gqa=True)

    def leaves(dtype: torch.dtype) -> list[Tensor]:
        return [x.detach().to(dtype).requires_grad_() for x in inputs]

    exact = [x.detach().cpu() for x in both_passes(attend, leaves(torch.float32), grad.float())()]
    work = partial(both_passes, attend, leaves(setup.dtype), grad)
    return Comparison([Contender("stock", work), Contender(OURS, work, session.enabled)], "step", exact)


def _fused(setup: Setup) -> Comparison:
    """The call is tiny, so that its time is that of getting to the kernel."""
    x = setup.random(1, 1, 8, 64)

    def work() -> list[Tensor]:
        return [scaled_dot_product_attention(x, x, x)]

    contenders = [Contender("stock", lambda: work), Contender(OURS, lambda: work, session.enabled)]
    return Comparison(contenders, "call", work(), rounds=20)

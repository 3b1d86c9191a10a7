"""What a call costs that stays with the host. Its tensors are tiny and on the CPU, so little else shows."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import SimpleNamespace

import torch

from rocm_accel.benchmarks.peers import OURS
from rocm_accel.measuring import session
from rocm_accel.measuring.comparison import Comparison, Contender, Setup, Work


def _rope(x: torch.Tensor) -> Work:
    from transformers.models.llama import modeling_llama

    return functools.partial(modeling_llama.apply_rotary_pos_emb, x, x, x[0], x[0])


def _attention(x: torch.Tensor) -> Work:
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    attend, module = ALL_ATTENTION_FUNCTIONS["sdpa"], SimpleNamespace(is_causal=True)
    return lambda: attend(module, x, x, x, None, dropout=0.0, scaling=1.0)[:1]


def _case(setup: Setup, make: Callable[[torch.Tensor], Work]) -> Comparison:
    make_work = functools.partial(make, torch.randn(1, 1, 1, 2))
    unrouted = functools.partial(session.enabled, anywhere=False)
    contenders = [Contender.of("stock", make_work), Contender.of(OURS, make_work, unrouted)]
    return Comparison(contenders, "call", make_work()(), rounds=20)


CASES: dict[str, Callable[[Setup], Comparison]] = {
    "fallback-rope": functools.partial(_case, make=_rope),
    "fallback-attention": functools.partial(_case, make=_attention),
}

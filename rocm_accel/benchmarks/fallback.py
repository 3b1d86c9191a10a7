"""What a call costs that stays with the host. Its tensors are tiny and on the CPU, so little else shows."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace

import torch

from rocm_accel.benchmarks.comparison import OURS, Cases, Comparison, Setup
from rocm_accel.measuring import session
from rocm_accel.measuring.timing import Contender, Work


def cases(setup: Setup) -> Cases:
    yield "fallback-rope", partial(_comparison, _rope)
    yield "fallback-attention", partial(_comparison, _attention)


def _rope(x: torch.Tensor) -> Work:
    from transformers.models.llama import modeling_llama

    return partial(modeling_llama.apply_rotary_pos_emb, x, x, x[0], x[0])


def _attention(x: torch.Tensor) -> Work:
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    attend, module = ALL_ATTENTION_FUNCTIONS["sdpa"], SimpleNamespace(is_causal=True)
    return lambda: attend(module, x, x, x, None, dropout=0.0, scaling=1.0)[:1]


def _comparison(make: Callable[[torch.Tensor], Work]) -> Comparison:
    make_work, unrouted = partial(make, torch.randn(1, 1, 1, 2)), partial(session.enabled, anywhere=False)
    contenders = [Contender("stock", make_work), Contender(OURS, make_work, unrouted)]
    return Comparison(contenders, "call", make_work()(), rounds=20)

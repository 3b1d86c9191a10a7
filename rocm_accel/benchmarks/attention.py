"""Attention alone, forward and backward."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from unittest import mock

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from rocm_accel import attention
from rocm_accel.adapters.transformer_engine.locations import home_of
from rocm_accel.benchmarks.comparison import OURS, OURS_IN_TE, Cases, Comparison, Setup, both_passes
from rocm_accel.measuring import session
from rocm_accel.measuring.timing import Contender, Work
from rocm_accel.ops.attention.backends import aiter_triton
from rocm_accel.ops.attention.call import Window

_HEADS, _KEY_HEADS, _HEAD_DIM = 32, 8, 128
_DOCUMENT = 1000
_TE = "transformer_engine.pytorch"
Attend = Callable[..., Tensor]


def cases(setup: Setup) -> Cases:
    yield "attention-window", partial(_window, setup, 4096)
    yield "attention-window-queued", partial(_window, setup, 4096, queued=10)
    yield "attention-window-long", partial(_window, setup, 8192)
    yield "attention-packed", partial(_packed, setup, 16_000)
    yield "attention-packed-long", partial(_packed, setup, 160_000)
    if setup.has_aiter():
        yield "aiter-attention", partial(_beside_aiter, setup)


def _inputs_and_gradient(setup: Setup, *tokens: int) -> tuple[list[Tensor], Tensor]:
    inputs = [setup.random(*tokens, n, _HEAD_DIM).requires_grad_() for n in (_HEADS, _KEY_HEADS, _KEY_HEADS)]
    return inputs, torch.randn_like(inputs[0])


def _in_fp32(attend: Attend, inputs: list[Tensor], grad: Tensor) -> list[Tensor]:
    work = both_passes(attend, [x.detach().float().requires_grad_() for x in inputs], grad.float())
    return [result.detach().cpu() for result in work()]


def _window(setup: Setup, tokens: int, queued: int = 1) -> Comparison:
    length, window = setup.length(tokens), Window(setup.length(128), 0)
    inputs, grad = _inputs_and_gradient(setup, 2, length)

    def step(attend: Attend) -> Work:
        return both_passes(lambda *tensors: attend(*tensors).view_as(grad), inputs, grad)

    def masked(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        k, v = (x.repeat_interleave(_HEADS // _KEY_HEADS, dim=2) for x in (k, v))
        mask = window.visible(torch.arange(length, device=setup.device), length)
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return scaled_dot_product_attention(q, k, v, mask).transpose(1, 2)

    def transformer_engine() -> Work:
        layer = import_module(_TE).DotProductAttention
        return step(layer(_HEADS, _HEAD_DIM, _KEY_HEADS, qkv_format="bshd", window_size=tuple(window)))

    contenders = [
        Contender("masked SDPA", lambda: step(masked)),
        Contender(OURS, lambda: step(partial(attention, window=window))),
    ]
    if setup.has("transformer_engine"):
        # TE is imported before SDPA runs, since it may bring a cuDNN that cannot be loaded after torch's.
        # An import that fails here fails again in TE's rows, which show why.
        with contextlib.suppress(Exception):
            import_module(_TE)
        for name, fused in (("TE unfused", False), ("TE default", True)):
            contenders.append(Contender(name, transformer_engine, partial(_te_backends, fused)))
        contenders.append(Contender(OURS_IN_TE, transformer_engine, _te_rescued))
    return Comparison(contenders, "step", _in_fp32(masked, inputs, grad), queued=setup.length(queued))


def _packed(setup: Setup, tokens: int) -> Comparison:
    """The documents have one length, so that SDPA on them as rows is the floor."""
    rows, length = tokens // _DOCUMENT // (8 if setup.small else 1), setup.length(_DOCUMENT)
    inputs, grad = _inputs_and_gradient(setup, rows * length)
    ours = partial(attention, causal=True, cu_seqlens_q=torch.arange(rows + 1) * length)

    def step(attend: Attend) -> Work:
        # Only the last document is checked, which lies at the greatest offsets.
        return lambda: [x[-length:] for x in both_passes(attend, inputs, grad)()]

    def as_rows(*tensors: Tensor) -> Tensor:
        q, k, v = (x.unflatten(0, (-1, length)).transpose(1, 2) for x in tensors)
        out = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return out.transpose(1, 2).flatten(0, 1)

    contenders = [Contender("SDPA on rows", lambda: step(as_rows)), Contender(OURS, lambda: step(ours))]
    return Comparison(contenders, "step", _in_fp32(as_rows, [x[-length:] for x in inputs], grad[-length:]))


def _beside_aiter(setup: Setup) -> Comparison:
    """Shows what our layer adds to a direct call of AITER's Triton kernel."""
    inputs, grad = _inputs_and_gradient(setup, 2, setup.length(4096))

    def step(attend: Attend) -> Work:
        return both_passes(partial(attend, causal=True), inputs, grad)

    named = partial(session.enabled, attention="aiter-triton", strict=True)
    direct = Contender("direct call", lambda: step(aiter_triton.installed().load().flash_attn_func))
    exact = _in_fp32(partial(attention, causal=True), inputs, grad)
    return Comparison([direct, Contender(OURS, lambda: step(attention), named)], "step", exact)


@contextlib.contextmanager
def _te_backends(fused: bool) -> Iterator[None]:
    import_module(_TE)
    home_of("_attention_backends")._attention_backends["backend_selection_requires_update"] = True
    with mock.patch.dict(os.environ, {} if fused else {"NVTE_FLASH_ATTN": "0", "NVTE_FUSED_ATTN": "0"}):
        yield


@contextlib.contextmanager
def _te_rescued() -> Iterator[None]:
    """Without CK, ROCm's fork cannot fuse this call. NVIDIA's TE can, so there our back end is named."""
    with (
        mock.patch.dict(os.environ, NVTE_FLASH_ATTN="0", NVTE_FUSED_ATTN_CK="0"),
        session.enabled(attention=None if torch.version.hip else "triton"),
    ):
        yield

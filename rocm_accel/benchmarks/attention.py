"""Attention alone, forward and backward."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from unittest import mock

import torch
from torch import Tensor

from rocm_accel import attention
from rocm_accel.benchmarks.peers import OURS, OURS_IN_TE, first_module, is_installed
from rocm_accel.measuring import session
from rocm_accel.measuring.comparison import Comparison, Contender, Setup, Work
from rocm_accel.ops.attention.call import Window

_HEADS, _KEY_HEADS, _HEAD_DIM = 32, 8, 128
_DOCUMENT = 1000
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def _window_case(setup: Setup, tokens: int, queued: int = 1) -> Comparison:
    length, window = setup.length(tokens), Window(setup.length(128), 0)
    inputs = [
        setup.random(2, length, heads, _HEAD_DIM).requires_grad_()
        for heads in (_HEADS, _KEY_HEADS, _KEY_HEADS)
    ]
    grad = torch.randn_like(inputs[0])

    def step(attend: Attend) -> Work:
        def work() -> list[Tensor]:
            out = attend(*inputs).view_as(grad)
            return [out, *torch.autograd.grad(out, inputs, grad)]

        return work

    def masked(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        k, v = (x.repeat_interleave(_HEADS // _KEY_HEADS, dim=2) for x in (k, v))
        mask = window.visible(torch.arange(length, device=setup.device), length)
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2)

    def transformer_engine() -> Work:
        layer = first_module("transformer_engine.pytorch").DotProductAttention
        return step(layer(_HEADS, _HEAD_DIM, _KEY_HEADS, qkv_format="bshd", window_size=tuple(window)))

    contenders = [
        Contender.of("masked SDPA", lambda: step(masked)),
        Contender.of(OURS, lambda: step(lambda q, k, v: attention(q, k, v, window=window))),
    ]
    if is_installed("transformer_engine", setup):
        # Before SDPA runs: TE may bring another cuDNN, which cannot be loaded after torch's.
        # An import that fails here fails again in TE's rows, which show why.
        with contextlib.suppress(Exception):
            first_module("transformer_engine.pytorch")
        for name, fused in (("TE unfused", False), ("TE default", True)):
            contenders.append(Contender.of(name, transformer_engine, functools.partial(_te_backends, fused)))
        contenders.append(Contender.of(OURS_IN_TE, transformer_engine, _te_rescued))
    exact = step(lambda *inputs: masked(*(x.float() for x in inputs)))()
    return Comparison(
        contenders, "step", [result.detach().cpu() for result in exact], queued=setup.length(queued)
    )


def _packed_case(setup: Setup, tokens: int) -> Comparison:
    """Documents of one length, so that SDPA on them as rows is the floor."""
    rows, length = tokens // _DOCUMENT // (8 if setup.small else 1), setup.length(_DOCUMENT)
    shapes = [(rows * length, heads, _HEAD_DIM) for heads in (_HEADS, _KEY_HEADS, _KEY_HEADS)]
    inputs = [setup.random(*shape).requires_grad_() for shape in shapes]
    grad, bounds = torch.randn_like(inputs[0]), torch.arange(rows + 1) * length

    def step(attend: Attend) -> Work:
        def work() -> list[Tensor]:
            out = attend(*inputs)
            # The last document, which lies at the greatest offsets.
            return [x[-length:] for x in (out, *torch.autograd.grad(out, inputs, grad))]

        return work

    def as_rows(*tensors: Tensor) -> Tensor:
        q, k, v = (x.unflatten(0, (-1, length)).transpose(1, 2) for x in tensors)
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return out.transpose(1, 2).flatten(0, 1)

    last = [x[-length:].detach().float().requires_grad_() for x in inputs]
    exact = [out := as_rows(*last), *torch.autograd.grad(out, last, grad[-length:].float())]
    contenders = [
        Contender.of("SDPA on rows", lambda: step(as_rows)),
        Contender.of(OURS, lambda: step(functools.partial(attention, causal=True, cu_seqlens_q=bounds))),
    ]
    return Comparison(contenders, "step", [result.detach().cpu() for result in exact])


@contextlib.contextmanager
def _te_backends(fused: bool) -> Iterator[None]:
    paths = ("attention.dot_product_attention.dot_product_attention", "attention")
    cached_choice = first_module(
        *(f"transformer_engine.pytorch.{path}" for path in paths)
    )._attention_backends
    cached_choice["backend_selection_requires_update"] = True
    with mock.patch.dict(os.environ, {} if fused else {"NVTE_FLASH_ATTN": "0", "NVTE_FUSED_ATTN": "0"}):
        yield


@contextlib.contextmanager
def _te_rescued() -> Iterator[None]:
    """Without CK, ROCm's fork cannot fuse this call. NVIDIA's TE can, so there our back end is named."""
    with (
        mock.patch.dict(os.environ, NVTE_FLASH_ATTN="0", NVTE_FUSED_ATTN_CK="0"),
        session.enabled(attention=None if torch.version.hip else "torch"),
    ):
        yield


CASES: dict[str, Callable[[Setup], Comparison]] = {
    "attention-window": functools.partial(_window_case, tokens=4096),
    "attention-window-queued": functools.partial(_window_case, tokens=4096, queued=10),
    "attention-window-long": functools.partial(_window_case, tokens=8192),
    "attention-packed": functools.partial(_packed_case, tokens=16_000),
    "attention-packed-long": functools.partial(_packed_case, tokens=160_000),
}

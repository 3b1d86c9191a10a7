"""Our attention kernel beside torch's and FlexAttention, by the size of the heads."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

from rocm_accel import attention
from rocm_accel.benchmarks.comparison import OURS, Cases, Comparison, Setup, both_passes
from rocm_accel.measuring import session
from rocm_accel.measuring.timing import Contender, Work

#: Each head size has these numbers of query and key heads.
_HEADS = {64: (32, 8), 128: (32, 8), 256: (8, 4), 512: (8, 2)}
_WIDEST_FLASH, _LENGTH, _WINDOW = 256, 4096, 512
Attend = Callable[..., Tensor]


def cases(setup: Setup) -> Cases:
    for size in _HEADS:
        yield f"attention-heads-{size}-causal", partial(_training, setup, size, None)
        if size <= _WIDEST_FLASH:
            yield f"attention-heads-{size}-window", partial(_training, setup, size, _WINDOW)
    yield "attention-decode", partial(_decoding, setup)


def _sdpa(kernel: SDPBackend, is_causal: bool, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    if kernel == SDPBackend.EFFICIENT_ATTENTION:
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    with sdpa_kernel(kernel):
        return scaled_dot_product_attention(q, k, v, is_causal=is_causal, enable_gqa=True)


def _exact(attend: Attend, inputs: list[Tensor], grad: Tensor) -> list[Tensor]:
    with session.enabled(attention="host"):
        work = both_passes(attend, [x.detach().float().requires_grad_() for x in inputs], grad.float())
        return [result.detach().cpu() for result in work()]


def _training(setup: Setup, size: int, window: int | None) -> Comparison:
    (heads, key_heads), length = _HEADS[size], setup.length(_LENGTH)
    reach = length if window is None else setup.length(window)
    inputs = [setup.random(2, n, length, size).requires_grad_() for n in (heads, key_heads, key_heads)]
    grad = torch.randn_like(inputs[0])
    ours = partial(attention, causal=True, window=(reach - 1, 0), layout="bhsd")

    def contender(name: str, attend: Attend) -> Contender:
        return Contender(name, lambda: both_passes(attend, inputs, grad))

    def flex() -> Work:
        sizes = None, None, length, length
        blocks = create_block_mask(lambda b, h, i, j: (j <= i) & (i - j < reach), *sizes, setup.device)
        compiled = torch.compile(flex_attention, dynamic=False)
        return both_passes(partial(compiled, block_mask=blocks, enable_gqa=True), inputs, grad)

    # SDPA cannot ask its flash kernel for a window, and the back end over the same kernel can.
    over_torch = partial(session.enabled, attention="aotriton" if torch.version.hip else "torch", strict=True)
    peers = [contender("torch's flash", ours)._replace(within=over_torch)]
    if setup.device.type == "cuda" and size > _WIDEST_FLASH:
        peers = [contender("torch's efficient", partial(_sdpa, SDPBackend.EFFICIENT_ATTENTION, True))]
    elif setup.device.type == "cuda":
        peers.append(Contender("FlexAttention", flex))
        if window is None and not torch.version.hip:
            peers.append(contender("cuDNN", partial(_sdpa, SDPBackend.CUDNN_ATTENTION, True)))
    return Comparison([*peers, contender(OURS, ours)], "kernel", _exact(ours, inputs, grad))


def _decoding(setup: Setup) -> Comparison:
    """Copying the keys moves as many bytes as reading the keys and the values."""
    (heads, key_heads), rows = _HEADS[128], 2 if setup.small else 16
    q = setup.random(rows, heads, 1, 128)
    k, v, spare = (setup.random(rows, key_heads, setup.length(_LENGTH), 128) for _ in range(3))
    contenders = [
        Contender("copy", lambda: lambda: [spare.copy_(k)], checked=False),
        Contender("SDPA", lambda: lambda: [scaled_dot_product_attention(q, k, v, enable_gqa=True)]),
        Contender(OURS, lambda: lambda: [attention(q, k, v, layout="bhsd")]),
    ]
    return Comparison(contenders, "kernel", [_sdpa(SDPBackend.MATH, False, q.float(), k.float(), v.float())])

"""A small attention call of a given kind, in both directions."""

from __future__ import annotations

import torch
from torch import Tensor

from rocm_accel.ops.attention.call import CAUSAL, FULL, AttentionCall, AttentionKind, Segments, Window
from rocm_accel.ops.attention.reference import reference_attention
from rocm_accel.routing.backend import AttentionBackend
from rocm_accel.routing.tolerance import WrongResult, expect_close, for_attention

_WINDOWS = {"full": FULL, "causal": CAUSAL, "window": Window(4, 0), "band": Window(4, 2)}
#: Query and key lengths of two sequences. A dense call takes the last for both of its rows.
_LENGTHS = {"square": ((3, 37), (3, 37)), "single": ((1, 1), (3, 9)), "unequal": ((3, 5), (4, 9))}
#: On either side of the lengths at which AITER changes kernels: 16 and 128 queries, and 256 keys.
_OTHER_LENGTHS = {
    "square": (((2, 9), (2, 9)), ((3, 512), (3, 512))),
    "single": (((1, 1), (3, 260)),),
    "unequal": (((3, 37), (4, 130)), ((3, 130), (4, 260))),
}
_DROPOUT = 0.25


def run(backend: AttentionBackend, kind: AttentionKind, generator: torch.Generator) -> None:
    lengths = kind.pattern.lengths
    for queries, keys in (_LENGTHS[lengths], *_OTHER_LENGTHS[lengths] * backend.picks_kernels_by_length):
        _run_at(backend, kind, generator, queries, keys)


def _run_at(
    backend: AttentionBackend,
    kind: AttentionKind,
    generator: torch.Generator,
    query_lengths: tuple[int, int],
    key_lengths: tuple[int, int],
) -> None:
    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(kind.dtype)

    packed, mask, _ = kind.pattern
    queries, keys = ((sum(n),) if packed else (2, n[-1]) for n in (query_lengths, key_lengths))
    heads, key_heads = 4, 2 if kind.grouped else 4
    bias = random(2, heads, queries[-1], keys[-1]) if kind.bias else None
    if bias is not None:
        bias[0, 1, -1] = -torch.inf
    call = AttentionCall(
        random(*queries, heads, kind.head_dim),
        # Laid out unlike the values, as after a cache's concatenation.
        random(*keys[:-1], key_heads, keys[-1], kind.head_dim).transpose(-2, -3),
        random(*keys, key_heads, kind.value_dim),
        0.8 * kind.head_dim**-0.5,
        _WINDOWS[mask],
        Segments.of(query_lengths, key_lengths, kind.device) if packed else None,
        bias,
    )
    grad_out = random(*queries, heads, kind.value_dim)
    tolerance = for_attention(kind.dtype)
    _check_values(backend, call, grad_out, kind.device, tolerance)
    if kind.dropout:
        # The kernels draw from the global generator, whose stream is the user's.
        with torch.random.fork_rng([kind.device] if kind.device.type == "cuda" else []):
            _check_dropout(backend, _moved(call, kind.device)._replace(dropout=_DROPOUT), tolerance)


def _check_values(
    backend: AttentionBackend, call: AttentionCall, grad_out: Tensor, device: torch.device, tolerance: float
) -> None:
    leaves = {
        name: x.detach().double().requires_grad_()
        for name, x in call._asdict().items()
        if isinstance(x, Tensor)
    }
    out, lse = reference_attention(AttentionCall(**{**call._asdict(), **leaves}))
    expected = torch.autograd.grad(out, list(leaves.values()), grad_out.double())

    call = _moved(call, device)
    result = backend.forward(call)
    expect_close("the output", result.out, out.detach(), tolerance)
    if result.lse.shape != lse.shape:
        raise WrongResult(f"the log-sum-exp has shape {tuple(result.lse.shape)}, not {tuple(lse.shape)}")
    # Kernels disagree on the log-sum-exp of a query that sees no key, and it does not matter.
    sees_a_key = lse > -1e30
    expect_close("the log-sum-exp", result.lse.cpu()[sees_a_key], lse.detach()[sees_a_key], tolerance)
    gradients = backend.backward(call, result, grad_out.to(device), call.bias is not None)
    for name, wanted in zip(leaves, expected, strict=True):
        expect_close(f"the {name} gradient", getattr(gradients, name), wanted, tolerance)


def _check_dropout(backend: AttentionBackend, call: AttentionCall, tolerance: float) -> None:
    """The backward must drop what the forward dropped.

    The output is linear in the values, so ``<out, g>`` equals ``<value, grad_value>`` for each channel,
    but only under the same mask.
    """
    result = backend.forward(call)
    change = result.out - backend.forward(call._replace(dropout=0.0)).out
    if not change.any():
        raise WrongResult("dropout drops nothing")
    grad_value = backend.backward(call, result, change, False).value
    by_output = (result.out.double() * change).flatten(0, -2).sum(0)
    by_value = (call.value.double() * grad_value).flatten(0, -2).sum(0)
    expect_close("the value gradient under dropout", by_value, by_output.cpu(), tolerance)


def _moved(call: AttentionCall, device: torch.device) -> AttentionCall:
    return AttentionCall._make(x.to(device) if isinstance(x, Tensor) else x for x in call)

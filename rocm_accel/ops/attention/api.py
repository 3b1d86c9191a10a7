"""``rocm_accel.attention``."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from rocm_accel.ops.attention import compiled, cu_seqlens, runner
from rocm_accel.ops.attention.bias import why_degenerate
from rocm_accel.ops.attention.call import AttentionCall, Window
from rocm_accel.ops.attention.masking import Masking
from rocm_accel.ops.shared.arguments import as_flag, as_integer, as_number, check_choice, check_floats
from rocm_accel.ops.shared.precision import autocast
from rocm_accel.registry import DIRECT
from rocm_accel.routing import router
from rocm_accel.running.interception import why_intercepted
from rocm_accel.running.runner import NOTHING_TO_COMPUTE

_ALIGNMENTS = ("bottom_right", "top_left")
#: The two axes whose exchange leads from each layout to "bshd", and back.
_SWAPS = {"bshd": None, "bhsd": (1, 2), "sbhd": (0, 1)}


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    align: str = "bottom_right",
    scale: float | None = None,
    softcap: float | None = None,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    layout: str = "bshd",
) -> Tensor:
    """Fused attention: ``softmax(q @ k.T * scale + bias) @ v``. A query that sees no key gets zeros.

    Args:
        q: ``[batch, length, heads, channels]``, dense or a jagged nested tensor; or
            ``[tokens, heads, channels]`` with ``cu_seqlens_q``.
        k: Like ``q``. Its heads must divide ``q``'s.
        v: Like ``k``, with any number of channels.
        causal: Hide the keys after each query.
        window: How many keys a query sees ``(before, after)`` its own. None is unbounded.
        align: Where lengths differ, whether the last query lines up with the last key
            (``"bottom_right"``, as with a cache) or the first with the first (``"top_left"``).
        scale: Default: ``channels ** -0.5``.
        softcap: Replace each scaled score ``s`` by ``softcap * tanh(s / softcap)``, before the bias is added.
        bias: Broadcasts to ``[batch, heads, queries, keys]``, in ``q``'s dtype. Dense input only.
        sinks: ``[heads]``: for each head, one more logit in the softmax, which has no value.
        dropout: The probability of dropping a weight. Pass 0 in evaluation.
        cu_seqlens_q: The bounds of packed sequences, from 0 to ``tokens``, on any device.
        cu_seqlens_k: The same for the keys. Default: ``cu_seqlens_q``.
        layout: The order of batch, sequence, heads and channels in ``q``, ``k``, ``v`` and the result:
            ``"bshd"``, ``"bhsd"`` as in SDPA, or ``"sbhd"``. SDPA's ``is_causal`` is ``align="top_left"``.

    Returns:
        A tensor like ``q``, with ``v``'s number of channels.
    """
    check_choice("layout", layout, tuple(_SWAPS))
    if (swap := _SWAPS[layout]) is not None:
        q, k, v = (_swapped(name, x, layout, swap) for name, x in (("q", q), ("k", k), ("v", v)))
        return attention(
            q, k, v, causal=causal, window=window, align=align, scale=scale, bias=bias, sinks=sinks,
            dropout=dropout, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k, softcap=softcap,
        ).transpose(*swap)  # fmt: skip
    if torch.compiler.is_compiling() and (dropout or any(getattr(x, "is_nested", False) for x in (q, k, v))):
        # No op of ours takes these, so the call runs eagerly between two graphs.
        return torch.compiler.disable(attention)(
            q, k, v, causal=causal, window=window, align=align, scale=scale, bias=bias, sinks=sinks,
            dropout=dropout, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k, softcap=softcap,
        )  # fmt: skip
    check_floats("q", q, may_be_nested=True)
    check_floats("k", k, q.device, may_be_nested=True)
    check_floats("v", v, q.device, may_be_nested=True)
    check_choice("align", align, _ALIGNMENTS)
    if not 0 <= as_number("dropout", dropout) < 1:
        raise ValueError(f"dropout must be at least 0 and below 1, not {dropout}")
    if softcap is not None and not 0 < as_number("softcap", softcap) < math.inf:
        raise ValueError(f"softcap must be finite and above 0, or None for no cap, not {softcap}")
    nested = q if q.is_nested or k.is_nested or v.is_nested else None
    if nested is not None:
        if cu_seqlens_q is not None or cu_seqlens_k is not None:
            raise ValueError("cu_seqlens_q and cu_seqlens_k cannot be given with nested tensors")
        (q, cu_seqlens_q), (k, cu_seqlens_k), (v, value_bounds) = map(_unnest, "qkv", (q, k, v))
        if value_bounds is not cu_seqlens_k and value_bounds.tolist() != cu_seqlens_k.tolist():
            raise ValueError("v's sequences must have the same lengths as k's")
    elif cu_seqlens_q is None and cu_seqlens_k is not None:
        raise ValueError("cu_seqlens_k needs cu_seqlens_q")

    q, k, v = autocast(q, k, v)
    _check_shapes(q, k, v, packed=cu_seqlens_q is not None)
    if sinks is not None:
        check_floats("sinks", sinks, q.device)
        if sinks.shape != (q.shape[-2],):
            raise ValueError(
                f"sinks must have one logit for each of {q.shape[-2]} heads, not {tuple(sinks.shape)}"
            )
    whole = AttentionCall(
        q,
        k,
        v,
        q.shape[-1] ** -0.5 if scale is None else as_number("scale", scale),
        _window(window, as_flag("causal", causal)),
        bias=None if bias is None else expanded_bias(bias, q, k, has_sinks=sinks is not None),
        dropout=float(dropout),
        softcap=float(softcap or 0),
    )
    top_left = align == "top_left"
    if torch.compiler.is_compiling() and q.numel() and v.numel():
        tensors = q, k, v, whole.bias, sinks, cu_seqlens_q, cu_seqlens_k
        return compiled.BOUNDED.run(
            compiled.BoundedCall(*tensors, whole.scale, whole.softcap, *whole.window, top_left, DIRECT)
        )
    if torch.compiler.is_compiling() and cu_seqlens_q is None:
        return cu_seqlens.unfused(whole, sinks, None, top_left)
    out = _run(whole, sinks, cu_seqlens.masking_of(whole, cu_seqlens_q, cu_seqlens_k, top_left), top_left)
    return out if nested is None else torch.nested.nested_tensor_from_jagged(out, cu_seqlens_q)


def _run(whole: AttentionCall, sinks: Tensor | None, masking: Masking, top_left: bool) -> Tensor:
    q, k, v = whole.query, whole.key, whole.value
    if reason := why_intercepted((q, k, v, whole.bias, sinks)):
        router.leave_or_raise(DIRECT, "attention", reason)
    elif q.is_meta or not q.numel() or not v.numel():
        router.leave(DIRECT, "attention", NOTHING_TO_COMPUTE)
    elif whole.bias is not None and (reason := why_degenerate(whole.bias, whole.window, top_left)):
        router.leave_or_raise(DIRECT, "attention", reason)
    else:
        out = runner.run(DIRECT, whole, masking, sinks)
        if isinstance(out, Tensor):
            return out
    return cu_seqlens.unfused(whole, sinks, masking, top_left)


def _swapped(name: str, tensor: Tensor, layout: str, swap: tuple[int, int]) -> Tensor:
    check_floats(name, tensor, may_be_nested=True)
    if tensor.ndim != 4:
        raise ValueError(
            f"with layout={layout!r}, {name} must have 4 axes, not the shape {tuple(tensor.shape)}"
        )
    if tensor.is_nested and 0 in swap:
        raise ValueError(f"with layout={layout!r}, {name} cannot be nested")
    return tensor.transpose(*swap)


def _unnest(name: str, tensor: Tensor) -> tuple[Tensor, Tensor]:
    if tensor.layout != torch.jagged or tensor.ndim != 4 or isinstance(tensor.shape[1], int):
        raise ValueError(
            f"{name}: q, k and v must all be dense, or all jagged as [batch, length*, heads, channels]"
        )
    if tensor.lengths() is not None:
        tensor = tensor.contiguous()
    return tensor.values(), tensor.offsets()


def _check_shapes(q: Tensor, k: Tensor, v: Tensor, packed: bool) -> None:
    axes = "[tokens, heads, channels] with cu_seqlens_q" if packed else "[batch, length, heads, channels]"
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        if tensor.ndim != (3 if packed else 4):
            raise ValueError(f"{name} must be {axes}, not of shape {tuple(tensor.shape)}")
        if tensor.dtype != q.dtype:
            raise TypeError(f"{name} is {tensor.dtype}, but q is {q.dtype}")
    if k.shape[:-3] != q.shape[:-3] or k.shape[-1] != q.shape[-1] or not q.shape[-1]:
        raise ValueError(
            f"k {tuple(k.shape)} must have the batch and channels (1 or more) of q {tuple(q.shape)}"
        )
    if not k.shape[-2] or q.shape[-2] % k.shape[-2]:
        raise ValueError(f"k has {k.shape[-2]} heads, which does not divide q's {q.shape[-2]}")
    if v.shape[:-1] != k.shape[:-1]:
        raise ValueError(f"v {tuple(v.shape)} may differ from k {tuple(k.shape)} only in its channels")


def _window(window: tuple[int | None, int | None] | None, causal: bool) -> Window:
    if window is None:
        window = (None, None)
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise TypeError(f"window must be a pair (before, after), not {window!r}")
    left, right = (None if n is None else as_integer("window (None is unbounded)", n, 0) for n in window)
    return Window(left, 0 if causal else right)


def expanded_bias(bias: Tensor, q: Tensor, k: Tensor, has_sinks: bool) -> Tensor:
    check_floats("bias", bias, q.device)
    if q.ndim != 4:
        raise ValueError("bias cannot be given with packed or nested sequences")
    shape = (q.shape[0], q.shape[2], q.shape[1], k.shape[1])
    if bias.ndim > 4 or any(
        have not in (1, need) for have, need in zip(bias.shape[::-1], shape[::-1], strict=False)
    ):
        raise ValueError(
            f"bias {tuple(bias.shape)} does not broadcast to [batch, heads, queries, keys] = {shape}"
        )
    (bias,) = autocast(bias)
    if bias.dtype != q.dtype:
        raise TypeError(f"bias is {bias.dtype}, but the kernels read it as q's {q.dtype}: cast it if it fits")
    if bias.requires_grad and not has_sinks and (bias.ndim == 0 or bias.shape[-1] == 1):
        # Softmax ignores a shift of a whole row, so the gradient is zero. A kernel's would be the
        # rounding of its saved output, summed over every axis that the bias is broadcast along.
        bias = torch.where(bias.new_zeros((), dtype=torch.bool), bias, bias.detach())
    return bias.expand(shape)

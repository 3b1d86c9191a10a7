"""AOTriton attention through torch's own ops, turned on by ``NVTE_USE_TORCH_AOTRITON=1``.

It takes calls that no fused back end accepts, and that would otherwise build the whole score matrix.
"""

from __future__ import annotations

import os
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from patch_sources import _router
from rocm_accel import devices
from rocm_accel.adapters.guards import is_routable
from rocm_accel.adapters.transformer_engine.attention.layer_inputs import Geometry, why_bias_is_degenerate
from rocm_accel.adapters.transformer_engine.attention.options import Heads, Masking, format_of, why_unserved
from rocm_accel.adapters.transformer_engine.attention.selection import why_not_deterministic
from rocm_accel.adapters.transformer_engine.locations import HOST
from rocm_accel.ops.attention import runner
from rocm_accel.ops.attention.backends.aotriton import AotritonAttention
from rocm_accel.ops.attention.call import AttentionCall
from rocm_accel.ops.attention.cu_seqlens import aligned_span
from rocm_accel.ops.attention.pieces import Span
from rocm_accel.ops.attention.schedules import dense_plan, packed_plan
from rocm_accel.settings import read_switch

SWITCH = "NVTE_USE_TORCH_AOTRITON"
#: Honoured, or without effect unless another one is set. Any other option must be None, False or zero.
_KNOWN_OPTIONS = {
    *("qkv_layout", "cu_seqlens_q", "cu_seqlens_kv", "max_seqlen_q", "max_seqlen_kv"),
    *("attn_mask_type", "attention_mask", "window_size", "bottom_right_diagonal", "softmax_offset"),
    *("core_attention_bias_type", "core_attention_bias", "fp8_meta", "quantizers"),
}


def with_aotriton(unfused: Any) -> Any:
    """``unfused`` itself unless the switch is on, and then its subclass that prefers AOTriton."""
    if not read_switch(SWITCH):
        return unfused
    _router.use("attention", AotritonAttention())

    class UnfusedDotProductAttention(unfused):  # type: ignore[misc]
        """Attention on AOTriton where its guard allows, and in plain PyTorch otherwise."""

        __module__, __qualname__ = unfused.__module__, unfused.__qualname__

        def forward(self, *args: Any, **kwargs: Any) -> Any:
            """Attention fprop. ``args`` are the ALiBi cache, the query, the key and the value."""
            if len(args) == 4 and not torch.compiler.is_compiling():
                out = _attend(self, args[1], args[2], args[3], kwargs)
                if out is not None:
                    return out
            return super().forward(*args, **kwargs)

    return UnfusedDotProductAttention


def _attend(layer: Any, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor | None:
    layout = format_of(options.get("qkv_layout", "sbh3d"))
    masking = Masking.of(
        options.get("attn_mask_type", "causal"),
        options.get("window_size"),
        options.get("core_attention_bias_type", "no_bias"),
        getattr(layer, "softmax_type", "vanilla"),
    )
    bias = None if masking.bias_type == "no_bias" else options.get("core_attention_bias")
    sinks = None if masking.softmax_type == "vanilla" else options["softmax_offset"].flatten()
    if not is_routable(HOST, "attention", (q, k, v, bias, sinks)):
        return None
    heads = Heads(q.dtype, layout, q.shape[-1], v.shape[-1], q.shape[-2] != k.shape[-2])
    if layout == "sbhd":
        q, k, v = (x.transpose(0, 1) for x in (q, k, v))
    spans = _why_unfused(layer, heads, masking, bias, options) or _spans(q, k, masking, options)
    if bias is not None and not isinstance(spans, str):
        geometry = Geometry(q.device, q.shape[1], k.shape[1], masking.window, _is_top_left(masking, options))
        spans = why_bias_is_degenerate(bias, geometry) or spans
    if isinstance(spans, str):
        _router.decline(HOST, "attention", spans)
        return None

    if bias is not None:
        bias = bias * layer.softmax_scale if masking.bias_type == "pre_scale_bias" else bias
        bias = bias.expand(q.shape[0], q.shape[2], q.shape[1], k.shape[1])
    dropout = layer.attention_dropout.p if layer.training else 0.0
    call = AttentionCall(q, k, v, layer.softmax_scale, bias=bias, dropout=dropout)
    with layer.attention_dropout_ctx():
        out = _run(call, spans, masking, sinks)
    if out is None:
        return None
    return (out.transpose(0, 1) if layout == "sbhd" else out).flatten(-2).contiguous()


def _run(call: AttentionCall, spans: list[Span], masking: Masking, sinks: Tensor | None) -> Tensor | None:
    window = masking.window
    if not masking.padded:
        return runner.run(HOST, call, dense_plan(spans[0], window), sinks)
    if call.bias is None:
        return runner.run(HOST, call, packed_plan(spans, window, call.query.device), sinks)
    # No packed kernel takes a bias, so each sequence is a call of its own.
    rows = []
    for number, (queries, keys, position) in enumerate(spans):
        q, k, v, bias = (x[number, None] for x in (call.query, call.key, call.value, call.bias))
        plan = dense_plan(Span(range(len(queries)), range(len(keys)), position), window)
        row = runner.run(HOST, call._replace(query=q, key=k, value=v, bias=bias), plan, sinks)
        if row is None:
            return None
        rows.append(row)
    return torch.cat(rows)


def _why_unfused(
    layer: Any, heads: Heads, masking: Masking, bias: Tensor | None, options: dict[str, Any]
) -> str | None:
    for name, value in options.items():
        if name not in _KNOWN_OPTIONS and not (
            value is None or (isinstance(value, int | float) and not value)
        ):
            return f"{name} is set"
    if masking.bias_type != "no_bias" and (bias is None or bias.dtype != heads.dtype):
        return "the bias is missing, or has another dtype than the query"
    if options.get("attention_mask") is not None and not masking.padded:
        return "attention_mask is given without a padding mask type"
    if layer.training and layer.attention_dropout.p == 1:
        return "dropout is 1"
    deterministic = layer.training and not int(os.getenv("NVTE_ALLOW_NONDETERMINISTIC_ALGO", "1"))
    max_logit = getattr(layer, "return_max_logit", False)
    # Unlike TE's fused path, this one keeps its own dropout state, so dropout is no obstacle.
    return why_unserved(heads, masking, 0.0, max_logit) or why_not_deterministic(deterministic)


def _is_top_left(masking: Masking, options: dict[str, Any]) -> bool:
    return masking.is_top_left(options.get("bottom_right_diagonal") is not False)


def _spans(q: Tensor, k: Tensor, masking: Masking, options: dict[str, Any]) -> list[Span] | str:
    """One for each sequence of a padded batch, and otherwise one that all rows share."""
    if not q.numel() or not k.numel():
        return "there is nothing to compute"
    top_left = _is_top_left(masking, options)
    if not masking.padded:
        return [aligned_span(range(q.shape[1]), range(k.shape[1]), top_left)]
    if devices.is_capturing(q.device):
        return "the lengths of padded sequences cannot be read during graph capture"
    mask = options.get("attention_mask")
    query_mask, key_mask = mask if isinstance(mask, tuple | list) else (mask, mask)
    queries = _sequences(q, options.get("cu_seqlens_q"), query_mask)
    keys = _sequences(k, options.get("cu_seqlens_kv"), key_mask)
    if queries is None or keys is None or len(queries) != len(keys):
        return "the padding is not on the right, or the lengths do not fit the tensors"
    return [aligned_span(*pair, top_left) for pair in zip(queries, keys, strict=True)]


def _sequences(x: Tensor, cu_seqlens: Tensor | None, padding: Tensor | None) -> list[range] | None:
    """The real tokens of each sequence, numbered through the batch. A mask wins over the bounds."""
    if padding is not None:
        if x.ndim != 4 or padding.shape != (x.shape[0], 1, 1, x.shape[1]):
            return None
        padding = padding[:, 0, 0].bool().cpu()
        if (padding[:, :-1] > padding[:, 1:]).any():
            return None
        lengths = (~padding).sum(-1).tolist()
    elif cu_seqlens is None:
        return None
    else:
        bounds = tuple(cu_seqlens.tolist())
        lengths = [stop - start for start, stop in pairwise(bounds)]
        if not lengths or bounds[0] or min(lengths) < 0:
            return None
        if x.ndim == 3:
            return [range(*pair) for pair in pairwise(bounds)] if bounds[-1] <= x.shape[0] else None
    batch, longest = x.shape[:2]
    if len(lengths) != batch or max(lengths) > longest:
        return None
    return [range(row * longest, row * longest + length) for row, length in enumerate(lengths)]

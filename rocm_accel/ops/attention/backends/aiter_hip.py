"""AITER's CK and assembly attention, through its low-level forward and backward.

Sinks never reach it, because the assembly forward ignores them: the op adds them from the log-sum-exp.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rocm_accel.libraries.aiter.hip import HipKernels
from rocm_accel.libraries.binding import bind
from rocm_accel.libraries.hazard import Hazard
from rocm_accel.libraries.offsets import MAX_OFFSET, extent
from rocm_accel.ops.attention import OP
from rocm_accel.ops.attention.backends.alignment import conform, padded_head_dim, unpad, unpad_gradients
from rocm_accel.ops.attention.backends.base import AttentionBackend
from rocm_accel.ops.attention.call import AttentionCall, AttentionGradients, AttentionKind, AttentionResult
from rocm_accel.ops.precision import HALVES
from rocm_accel.reasons import Reason, unavailable, unsupported
from rocm_accel.routing.backend import Limits
from rocm_accel.routing.op import Baseline

_SHARED = ("q", "k", "v", "dropout_p", "softmax_scale", "causal", "window_size_left", "window_size_right")
_PACKED = ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")
_BACKWARD = ("dout", "out", "softmax_lse", "dq", "dk", "dv", "deterministic", "rng_state")
_FIXED: dict[str, Any] = {
    **dict.fromkeys(("bias", "dbias", "alibi_slopes", "q_descale", "k_descale", "v_descale")),
    **dict.fromkeys(("cu_seqlens_q_padded", "cu_seqlens_k_padded")),
    **{"sink_size": 0, "min_seqlen_q": 0, "return_softmax": False, "is_v3_atomic_fp32": True},
    # Round to nearest even, as the host does.
    "how_v3_bf16_cvt": 0,
    # Splitting picks another module by length, which would start a build in mid-run.
    "num_splits": 1,
}
#: Unequal head sizes that have kernels of their own.
_UNEQUAL_HEADS = (192, 128)


class AiterAttention(AttentionBackend):
    limits = Limits(HALVES, OP.select("heads over 256", "bias"))
    picks_kernels_by_length = True

    def __init__(self) -> None:
        self._kernels = HipKernels("attention")
        self._functions: dict[bool, tuple[Callable[..., Any], Callable[..., Any]]] = {}

    def refusals(self, kind: AttentionKind, baseline: Baseline) -> list[Reason]:
        if reasons := self._kernels.refusals(kind.device) or self.limits.broken_by(kind):
            return reasons
        if os.environ.get("ENABLE_CK") == "0":
            return [unavailable("ENABLE_CK=0 turns AITER's CK kernels off")]
        return self._kernels.why_not_built()

    def check_call(self, call: AttentionCall) -> Reason | None:
        if call.window.left == 0:
            return unsupported(
                "it takes a window of no earlier keys for no window, and picks a kernel that has none"
            )
        # The backward keeps a key gradient for every query head.
        *_, heads, key_dim = call.query.shape
        tokens = max(call.query.shape[:-2].numel(), call.key.shape[:-2].numel())
        if tokens * heads * padded_head_dim(key_dim, call.value.shape[-1]) > MAX_OFFSET:
            return unsupported("a tensor is too large for its 32-bit offsets")
        return None

    def hazard(self, kind: AttentionKind) -> Hazard:
        return self._kernels.hazard(kind[1:])

    def prepare(self, kind: AttentionKind) -> None:
        module, packed = self._kernels.load(), kind.pattern.packed
        prefix, shared = ("_flash_attn_varlen", (*_SHARED, *_PACKED)) if packed else ("_flash_attn", _SHARED)
        self._functions[packed] = (
            bind(module, f"{prefix}_forward", (*shared, "return_lse"), **_FIXED),
            bind(module, f"{prefix}_backward", (*shared, *_BACKWARD), **_FIXED),
        )

    def forward(self, call: AttentionCall) -> AttentionResult:
        forward, _ = self._functions[call.segments is not None]
        with torch.cuda.device(call.query.get_device()):
            out, lse, _, rng_state = forward(**_arguments(call), return_lse=True)
        return AttentionResult(unpad(out, call.value), lse, (rng_state,) if call.dropout else ())

    def backward(
        self, call: AttentionCall, result: AttentionResult, grad_out: Tensor, bias_grad: bool
    ) -> AttentionGradients:
        _, backward = self._functions[call.segments is not None]
        arguments = _arguments(call)
        q, k, v = arguments["q"], arguments["k"], arguments["v"]
        # The assembly kernel adds into the query gradient, and not every version clears it first.
        gradients = AttentionGradients(torch.zeros_like(q), torch.empty_like(k), torch.empty_like(v))
        with torch.cuda.device(q.get_device()):
            backward(
                **arguments,
                **{"dq": gradients.query, "dk": gradients.key, "dv": gradients.value},
                dout=conform(grad_out, v.shape[-1]).contiguous(),
                out=conform(result.out, v.shape[-1]).contiguous(),
                softmax_lse=result.lse.contiguous(),
                deterministic=torch.are_deterministic_algorithms_enabled(),
                rng_state=next(iter(result.state), None),
            )
        return unpad_gradients(gradients, call)


def _fitted(tensor: Tensor, channels: int) -> Tensor:
    """The backward divides by strides, so none may be zero."""
    tensor = conform(tensor, channels)
    if 0 in tensor.stride() or extent(tensor) > MAX_OFFSET:
        return tensor.new_empty(tensor.shape).copy_(tensor)
    return tensor


def _arguments(call: AttentionCall) -> dict[str, Any]:
    dims = call.query.shape[-1], call.value.shape[-1]
    key_dim, value_dim = dims if dims == _UNEQUAL_HEADS else (padded_head_dim(*dims),) * 2
    tensors = _fitted(call.query, key_dim), _fitted(call.key, key_dim), _fitted(call.value, value_dim)
    left, right = call.window
    # A causal call without a left bound must say (-1, -1) to qualify for the assembly kernels.
    window = (-1 if left is None else left, -1 if right is None or (right == 0 and left is None) else right)
    arguments = dict(zip(_SHARED, (*tensors, call.dropout, call.scale, right == 0, *window), strict=True))
    if (segments := call.segments) is not None:
        bounds = (segments.cu_queries, segments.cu_keys, segments.max_queries, segments.max_keys)
        arguments.update(zip(_PACKED, bounds, strict=True))
    return arguments

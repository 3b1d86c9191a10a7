"""AITER's CK and assembly attention, through its low-level forward and backward.

Sinks never reach it, because the assembly forward ignores them: the op adds them from the log-sum-exp.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from rocm_accel.libraries.aiter import builds
from rocm_accel.libraries.aiter.hip import HipKernels
from rocm_accel.libraries.aiter.installation import Trait
from rocm_accel.libraries.binding import bind
from rocm_accel.libraries.hazard import Hazard
from rocm_accel.libraries.offsets import MAX_OFFSET, extent
from rocm_accel.ops.attention import OP
from rocm_accel.ops.attention.backends.alignment import conform, padded_head_dim, unpad, unpad_gradients
from rocm_accel.ops.attention.backends.base import AttentionBackend
from rocm_accel.ops.attention.call import AttentionCall, AttentionGradients, AttentionKind, AttentionResult
from rocm_accel.ops.shared.precision import HALVES
from rocm_accel.reporting.reasons import Reason, unavailable, unsupported
from rocm_accel.routing.backend import Limits
from rocm_accel.routing.op import Baseline
from rocm_accel.system import devices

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
#: These unequal head sizes have kernels of their own.
_UNEQUAL_HEADS = (192, 128)
_ASSEMBLY_ARCHITECTURES = ("gfx942", "gfx950")
#: The assembly backward counts 32-bit offsets in bytes, and its query gradient is fp32.
_OFFSETS_IN_BYTES = Trait(until=(0, 1, 12))
#: On gfx950, the packed causal backward faults or is wrong with grouped heads.
_BROKEN_PACKED_BACKWARD = Trait((0, 1, 12), (0, 1, 14))
#: The assembly forward is picked, and then raises, on GPUs that it was not written for.
_ASSEMBLY_ON_ANY_GPU = Trait(until=(0, 1, 16))


class _CkKernels(HipKernels):
    def why_not_for(self, architecture: str) -> Reason | None:
        if reason := super().why_not_for(architecture):
            return reason
        if not architecture.startswith("gfx9"):
            return unavailable(f"AITER's CK attention has no backward for {architecture}")
        if os.environ.get("ENABLE_CK") == "0":
            return unavailable("ENABLE_CK=0 turns AITER's CK kernels off")
        return None


class AiterAttention(AttentionBackend):
    limits = Limits(HALVES, OP.select("heads over 256", "bias", "soft cap"))
    picks_kernels_by_length = True
    truncation_remedy = builds.TRUNCATION_REMEDY

    def __init__(self) -> None:
        self.kernels = _CkKernels("aiter.ops.mha", built_as=("*mha*fwd*", "*mha*bwd*"))
        self._functions: dict[bool, tuple[Callable[..., Any], Callable[..., Any]]] = {}

    def refusals(self, kind: AttentionKind, baseline: Baseline) -> list[Reason]:
        reasons = self.kernels.refusals(kind.device) or self.limits.broken_by(kind)
        return reasons or [*self._defects(kind)] or self.kernels.why_not_built()

    def _defects(self, kind: AttentionKind) -> Iterator[Reason]:
        install, architecture = self.kernels.install, devices.architecture(kind.device)
        packed, mask, lengths = kind.pattern
        dims = _kernel_dims(kind.head_dim, kind.value_dim)
        if lengths == "single" and kind.grouped and dims == _UNEQUAL_HEADS and not packed:
            yield unsupported("it raises on one query with grouped heads, keys of 192 and values of 128")
        is_at_risk = architecture == "gfx950" and packed and mask == "causal" and kind.grouped
        if is_at_risk and install.has(_BROKEN_PACKED_BACKWARD):
            text = f"{install} has a faulty packed, causal backward for grouped heads on gfx950"
            yield unsupported(text, "upgrade it to 0.1.14 or later")
        fits_assembly = kind.dtype == torch.bfloat16 and dims[1] == 128 and mask in ("full", "causal")
        lacks_assembly = architecture not in _ASSEMBLY_ARCHITECTURES and install.has(_ASSEMBLY_ON_ANY_GPU)
        if fits_assembly and lacks_assembly and not kind.dropout:
            text = f"{install} picks an assembly kernel that {architecture} does not have"
            yield unsupported(text, "upgrade it to 0.1.16 or later")

    def check_call(self, call: AttentionCall) -> Reason | None:
        if call.window.left == 0:
            return unsupported(
                "it takes a window of no earlier keys for no window, and picks a kernel that has none"
            )
        # The backward keeps a key gradient for every query head.
        *_, heads, key_dim = call.query.shape
        tokens = max(call.query.shape[:-2].numel(), call.key.shape[:-2].numel())
        most = MAX_OFFSET // 2 if self.kernels.install.has(_OFFSETS_IN_BYTES) else MAX_OFFSET
        if tokens * heads * padded_head_dim(key_dim, call.value.shape[-1]) > most:
            return unsupported("a tensor is too large for its 32-bit offsets")
        return None

    def hazard(self, kind: AttentionKind) -> Hazard:
        return self.kernels.hazard(kind[1:])

    def prepare(self, kind: AttentionKind) -> None:
        module, packed = self.kernels.load(), kind.pattern.packed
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
                # Its C++ takes this tensor's address even without dropout, and raises on None.
                rng_state=result.state[0] if call.dropout else q.new_empty(2, dtype=torch.int64),
            )
        return unpad_gradients(gradients, call)


def _fitted(tensor: Tensor, channels: int) -> Tensor:
    """The backward divides by strides, so none may be zero."""
    tensor = conform(tensor, channels)
    if 0 in tensor.stride() or extent(tensor) > MAX_OFFSET:
        return tensor.new_empty(tensor.shape).copy_(tensor)
    return tensor


def _kernel_dims(*dims: int) -> tuple[int, ...]:
    return dims if dims == _UNEQUAL_HEADS else (padded_head_dim(*dims),) * 2


def _arguments(call: AttentionCall) -> dict[str, Any]:
    key_dim, value_dim = _kernel_dims(call.query.shape[-1], call.value.shape[-1])
    tensors = _fitted(call.query, key_dim), _fitted(call.key, key_dim), _fitted(call.value, value_dim)
    left, right = call.window
    # A causal call without a left bound must say (-1, -1) to qualify for the assembly kernels.
    window = (-1 if left is None else left, -1 if right is None or (right == 0 and left is None) else right)
    arguments = dict(zip(_SHARED, (*tensors, call.dropout, call.scale, right == 0, *window), strict=True))
    if (segments := call.segments) is not None:
        bounds = (segments.cu_queries, segments.cu_keys, segments.max_queries, segments.max_keys)
        arguments.update(zip(_PACKED, bounds, strict=True))
    return arguments

"""AITER's Triton attention, installed or from the Hub, through its low-level forward and backward."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from rocm_accel.libraries import triton_runtime
from rocm_accel.libraries.aiter.installation import Trait
from rocm_accel.libraries.aiter.sources import Hub, Installed, Source
from rocm_accel.libraries.binding import bind
from rocm_accel.libraries.hazard import Hazard
from rocm_accel.libraries.row_layout import power_of_two
from rocm_accel.ops.attention import OP
from rocm_accel.ops.attention.backends.alignment import padded_head_dim, unpad, unpad_gradients
from rocm_accel.ops.attention.backends.base import ALREADY_FUSED, AttentionBackend
from rocm_accel.ops.attention.call import AttentionCall, AttentionGradients, AttentionKind, AttentionResult
from rocm_accel.ops.shared.precision import HALVES, UP_TO_SINGLE
from rocm_accel.reporting.findings import Finding
from rocm_accel.reporting.reasons import Reason, unsupported
from rocm_accel.routing.backend import Limits
from rocm_accel.routing.op import Baseline
from rocm_accel.system import devices

_SHARED = ("q", "k", "v", "causal", "cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")
_FORWARD = (*_SHARED, "softmax_scale", "window_size_left", "return_lse")
_BACKWARD = (*_SHARED, "sm_scale", "do", "o", "softmax_lse", "dq", "dk", "dv")
_FIXED: dict[str, Any] = {
    **dict.fromkeys(("bias", "dbias", "alibi_slopes")),
    **{"dropout_p": 0.0, "window_size_right": -1, "return_softmax": False, "USE_INT64_STRIDES": True},
}
#: Its config in the flat layout, and in the nested one of later releases. The GPU's name comes first.
_CONFIGS = ("*-MHA-DEFAULT.json", "*/triton/attention/mha/DEFAULT.json")
#: Releases up to 0.1.7.post2 give the architectures these names in their config files.
_PRODUCT_NAMES = {"MI300X": "gfx942", "MI350X": "gfx950"}
_SMALLEST_BLOCK = 16
#: The backward raises on other head sizes.
_NEEDS_POWER_OF_TWO = Trait(until=(0, 1, 12))
_NEEDS_EQUAL_HEADS = Trait(until=(0, 1, 7))
_BACKWARD_LACKS_WINDOWS = Trait(until=(0, 1, 12))
#: With an older Triton, the backward for unequal heads does not compile for AMD GPUs.
_TRITON_FOR_UNEQUAL_HEADS = (3, 6)
#: Wider fp32 heads need 128 KiB of shared memory. These GPUs have that much, and the others 64.
_WIDEST_FP32_HEAD, _LARGE_SHARED_MEMORY = 128, ("gfx950", "gfx1250")


def installed() -> Source:
    return Installed("aiter.ops.triton.attention.mha", "aiter.ops.triton.mha", having="_flash_attn_forward")


class AiterTritonAttention(AttentionBackend):
    # Its dropout allocates two fp32 matrices of all queries by all keys.
    limits = Limits(UP_TO_SINGLE, OP.select("heads over 256", "band", "bias", "dropout", "soft cap"))
    source: Callable[[], Source] = staticmethod(installed)

    def __init__(self) -> None:
        self._source = self.source()
        self._module: ModuleType | None = None
        self._forward: Callable[..., Any]
        self._backward: Callable[..., Any]

    def limits_on(self, device: torch.device) -> Limits:
        # On NVIDIA, Triton rounds the operands of fp32 products to TF32.
        return self.limits._replace(dtypes=HALVES) if devices.platform(device) == "cuda" else self.limits

    def refusals(self, kind: AttentionKind, baseline: Baseline) -> list[Reason]:
        limits = self.limits_on(kind.device)
        if reasons := self._source.refusals(kind.device, (kind.dtype,)) or limits.broken_by(kind):
            return reasons
        is_wide = kind.dtype == torch.float32 and kind.widest_head > _WIDEST_FP32_HEAD
        is_amd = devices.platform(kind.device) == "rocm"
        if is_wide and is_amd and devices.architecture(kind.device) not in _LARGE_SHARED_MEMORY:
            return [unsupported(f"fp32 heads of {kind.widest_head} exceed this GPU's shared memory")]
        if is_amd and (missing := self._why_no_config(kind.device)):
            return [unsupported(missing)]
        is_installed = isinstance(self._source, Installed)
        if kind.pattern.mask == "window" and is_installed and self._source.has(_BACKWARD_LACKS_WINDOWS):
            return [unsupported("its backward has no windows", "upgrade AITER to 0.1.12 or later")]
        if reason := self._source.needs_naming(kind.device):
            return [reason]
        if baseline is Baseline.FUSED or (baseline is Baseline.MASKED and kind.dtype == torch.float32):
            return [ALREADY_FUSED]
        return []

    def has_usual_switches(self) -> bool:
        return getattr(self._module, "_MHA_IMPL", "default") == "default"

    def check_call(self, call: AttentionCall) -> Reason | None:
        if call.window.left == 0:
            return unsupported("it takes a window of no earlier keys for no window")
        if not self.has_usual_switches():
            return unsupported("mha_set_impl has chosen other kernels")
        return None

    def findings(self, device: torch.device) -> Iterator[Finding]:
        if reason := self._why_no_config(device):
            remedy = "other back ends serve attention; a newer AITER may have one"
            yield Finding("advice", "no-attention-config", f"AITER's Triton attention: {reason}", remedy)

    def _why_no_config(self, device: torch.device) -> str | None:
        """There is no default. Where we find no GPU's config, the layout is unknown, and vetting tells."""
        names = {path.parts[0].partition("-")[0] for path in self._source.configs(*_CONFIGS)}
        known, architecture = sorted(_PRODUCT_NAMES.get(n, n) for n in names), devices.architecture(device)
        if known and architecture not in known:
            return f"it has no config for {architecture}, only for {', '.join(known)}"
        return None

    def hazard(self, kind: AttentionKind) -> Hazard | None:
        return self._source.hazard()

    def prepare(self, kind: AttentionKind) -> None:
        module = self._source.load()
        self._forward = bind(module, "_flash_attn_forward", _FORWARD, **_FIXED)
        self._backward = bind(module, "flash_attn_onekernel_backward", _BACKWARD, **_FIXED)
        self._module = module
        if kind.pattern.mask == "window":
            bind(module, "flash_attn_onekernel_backward", (*_BACKWARD, "sliding_window"), **_FIXED)

    def forward(self, call: AttentionCall) -> AttentionResult:
        left = -1 if call.window.left is None else call.window.left
        with torch.cuda.device(call.query.get_device()):
            out, lse, *_ = self._forward(
                **self._arguments(call), softmax_scale=call.scale, window_size_left=left, return_lse=True
            )
        return AttentionResult(unpad(out, call.value), lse if call.segments is None else lse.T)

    def backward(
        self, call: AttentionCall, result: AttentionResult, grad_out: Tensor, bias_grad: bool
    ) -> AttentionGradients:
        arguments = self._arguments(call)
        q, k, v = arguments["q"], arguments["k"], arguments["v"]
        if call.window.left is not None:
            arguments["sliding_window"] = call.window.left
        gradients = AttentionGradients(torch.zeros_like(q), torch.empty_like(k), torch.empty_like(v))
        with torch.cuda.device(q.get_device()):
            self._backward(
                **arguments,
                **{"dq": gradients.query, "dk": gradients.key, "dv": gradients.value},
                sm_scale=call.scale,
                # Up to 0.1.13, the gradient is read with the output's strides.
                do=_padded(grad_out, v.shape[-1]).contiguous(),
                o=_padded(result.out, v.shape[-1]).contiguous(),
                softmax_lse=(result.lse if call.segments is None else result.lse.T).contiguous(),
            )
        return unpad_gradients(gradients, call)

    def _arguments(self, call: AttentionCall) -> dict[str, Any]:
        key_dim, value_dim = self._head_dims(call.query.shape[-1], call.value.shape[-1])
        tensors = _padded(call.query, key_dim), _padded(call.key, key_dim), _padded(call.value, value_dim)
        bounds: tuple[Tensor | int | None, ...] = (None, None, call.query.shape[1], call.key.shape[1])
        if (segments := call.segments) is not None:
            bounds = (segments.cu_queries, segments.cu_keys, segments.max_queries, segments.max_keys)
        return dict(zip(_SHARED, (*tensors, call.window.right == 0, *bounds), strict=True))

    def _head_dims(self, key_dim: int, value_dim: int) -> tuple[int, int]:
        splits = all(n >= _SMALLEST_BLOCK and n.bit_count() == 1 for n in (value_dim, key_dim - value_dim))
        compiles = triton_runtime.release() >= _TRITON_FOR_UNEQUAL_HEADS
        if splits and compiles and not self._source.has(_NEEDS_EQUAL_HEADS):
            return key_dim, value_dim
        padded = padded_head_dim(key_dim, value_dim)
        if self._source.has(_NEEDS_POWER_OF_TWO):
            padded = max(power_of_two(padded), _SMALLEST_BLOCK)
        return padded, padded


class HubAttention(AiterTritonAttention):
    source = staticmethod(lambda: Hub("aiter-flash-attn", (1,), "mha", having="_flash_attn_forward"))


def _padded(tensor: Tensor, channels: int) -> Tensor:
    missing = channels - tensor.shape[-1]
    return torch.nn.functional.pad(tensor, (0, missing)) if missing else tensor

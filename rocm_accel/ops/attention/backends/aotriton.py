"""torch's fused attention ops on ROCm, where they are AOTriton.

The ops drop AOTriton's error codes, and some of its faults depend on scheduling, so a small probe
can miss them. Everything known is therefore a rule here.
The worst fault, a fully masked row that corrupts others, cannot arise: no ``AttentionCall`` has one.
"""

from __future__ import annotations

import math
import os
from collections.abc import Iterator

import torch
from torch import Tensor

from rocm_accel.libraries import aotriton_install
from rocm_accel.ops.attention import OP
from rocm_accel.ops.attention.backends import aten_efficient, aten_flash
from rocm_accel.ops.attention.backends.alignment import (
    conform_with_matching_strides,
    padded_head_dim,
    unpad,
    unpad_gradients,
)
from rocm_accel.ops.attention.backends.aten import AtenBackend, torch_accepts
from rocm_accel.ops.attention.backends.aten_tiles import TiledKernel
from rocm_accel.ops.attention.call import AttentionCall, AttentionGradients, AttentionKind, AttentionResult
from rocm_accel.ops.attention.launches import Attend
from rocm_accel.ops.shared.precision import HALVES, UP_TO_SINGLE
from rocm_accel.reporting.findings import Finding
from rocm_accel.reporting.reasons import NEEDS_AMD_GPU, Reason, unavailable, unsupported
from rocm_accel.routing.backend import Limits
from rocm_accel.routing.op import Baseline
from rocm_accel.system import devices

# AOTriton releases.
_OLDEST = (0, 8)
_RIGHT_WITH_MASKS = (0, 8, 2)
_WIDE_HEADS = _WORK_COUNTER = (0, 9)
#: From here on the log-sum-exp is natural, causal masks are bottom-right, and a backward uses atomics.
_V3 = (0, 11)
#: Before this, windows are ignored, or crash without the causal flag, or have a wrong backward.
_RIGHT_WITH_WINDOWS = (0, 11, 2)
_PACKED_LSE = _DETERMINISM_SWITCH = (0, 12)
#: The anchor of windows moves to the bottom right at some point from here on.
_WINDOW_ANCHOR_UNKNOWN = (0, 14)

# From this release, torch passes on what V3 can do.
_TORCH_V3 = (2, 9)
# Before it, the glue gives the work counter of a packed, masked call the queries' dtype, and raises.
_TORCH_PACKED_MASKS = (2, 11)

#: A tuning table picks the fused, split or assembly kernel by the length, rounded up to a power of two.
#: These stand for 512, 2048 and 4096, and fill whole tiles as those do.
LONG_TRIAL_LENGTHS = (512, 1280, 2560)

_NARROW_HEAD_DIM = 256
_ASSEMBLY_ARCHITECTURES = ("gfx942", "gfx950")
_ASSEMBLY_MAX_HEAD_DIM = 192
ALWAYS_SUPPORTED = ("gfx90a", "gfx942")
EXPERIMENTAL_SWITCH = "TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL"


class AotritonAttention(AtenBackend):
    limits = Limits(UP_TO_SINGLE, OP.select("heads over 512", "soft cap"))
    long_trial_lengths = LONG_TRIAL_LENGTHS

    def __init__(self) -> None:
        self._install = aotriton_install.find() if torch.version.hip else None
        self._version = self._install.version if self._install else (0, 0, 0)
        self._kernels: dict[AttentionKind, aten_flash.FlashKernel | TiledKernel] = {}

    def refusals(self, kind: AttentionKind, baseline: Baseline) -> list[Reason]:
        if devices.platform(kind.device) != "rocm":
            return [NEEDS_AMD_GPU]
        if self._install is None:
            return [unavailable("this torch has no AOTriton, or its version cannot be read")]
        if self._version < _OLDEST:
            return [unavailable(f"{self._install} is too old", "upgrade to torch 2.6 or later")]
        architecture = devices.architecture(kind.device)
        if reasons := self._broken_rules(kind, architecture):
            return reasons
        if not torch_accepts(kind, flash=self._fits_flash(kind)):
            remedy = "" if architecture in ALWAYS_SUPPORTED else f"{EXPERIMENTAL_SWITCH}=1 may allow it"
            return [
                unavailable(f"torch does not offer {self._install} for this call on {architecture}", remedy)
            ]
        if not self._install.has_images(architecture):
            return [
                unavailable(
                    f"aotriton.images beside the library has no kernels for {architecture}", "reinstall torch"
                )
            ]
        return self.why_no_gain(kind, baseline)

    def has_usual_switches(self) -> bool:
        return not torch_prefers_ck()

    def check_call(self, call: AttentionCall) -> Reason | None:
        if torch_prefers_ck():
            return unsupported(
                "torch is set to prefer CK (preferred_rocm_fa_library, TORCH_ROCM_FA_PREFER_CK)"
            )
        return super().check_call(call)

    def findings(self, device: torch.device) -> Iterator[Finding]:
        architecture = devices.architecture(device)
        if torch_prefers_ck():
            message = "torch prefers CK, so the aotriton back end is not used"
            remedy = "unset TORCH_ROCM_FA_PREFER_CK, and do not call preferred_rocm_fa_library('ck')"
            yield Finding("advice", "prefers-ck", message, remedy)
        if (install := aotriton_install.find()) is None:
            return
        if not install.has_images(architecture):
            folder = install.folder / "aotriton.images"
            lack = f"has no kernels for {architecture}" if folder.is_dir() else "is missing"
            message = f"{folder} {lack}; torch's own attention can then return zeros with no error"
            yield Finding(
                "problem", "aotriton-images", message, f"reinstall a torch built for {architecture}"
            )
        x = torch.empty(1, 8, 1, 64, dtype=torch.float16, device=device)
        if architecture in ALWAYS_SUPPORTED or torch_accepts(AttentionCall(x, x, x, 1.0).kind(), flash=True):
            return
        message = f"torch does not offer AOTriton on {architecture}, which may count as experimental"
        remedy = f"if you accept that, set {EXPERIMENTAL_SWITCH}=1, then run rocm-accel verify"
        if os.environ.get(EXPERIMENTAL_SWITCH, "").strip() == "1":
            message, remedy = f"this torch has no AOTriton for {architecture}", "upgrade torch"
        yield Finding("advice", "experimental-architecture", message, remedy)

    def launcher(self, call: AttentionCall) -> Attend:
        launch = super().launcher(call)

        def forward(call: AttentionCall) -> AttentionResult:
            out, lse, state = launch(self._with_matching_strides(call))
            return AttentionResult(unpad(out, call.value), lse, state)

        return forward

    def backward(
        self, call: AttentionCall, result: AttentionResult, grad_out: Tensor, bias_grad: bool
    ) -> AttentionGradients:
        gradients = super().backward(self._with_matching_strides(call), result, grad_out, bias_grad)
        return unpad_gradients(gradients, call)

    def _with_matching_strides(self, call: AttentionCall) -> AttentionCall:
        """The faulty builds are not known, so this holds wherever the assembly kernels can be picked."""
        if call.segments is not None or devices.architecture(call.key.device) not in _ASSEMBLY_ARCHITECTURES:
            return call
        query, key, value = conform_with_matching_strides(call)
        return call._replace(query=query, key=key, value=value)

    def kernel(self, kind: AttentionKind) -> aten_flash.FlashKernel | TiledKernel:
        if kind not in self._kernels:
            base_two = self._version < _V3
            self._kernels[kind] = (
                aten_flash.FlashKernel(
                    windows_top_left=True, lse_base_two=base_two, lse_padded=self._version < _PACKED_LSE
                )
                if self._fits_flash(kind)
                else aten_efficient.EfficientKernel(lse_multiple=1, lse_unit=math.log(2) if base_two else 1.0)
            )
        return self._kernels[kind]

    def _fits_flash(self, kind: AttentionKind) -> bool:
        """Whether the flash op means what we mean. If not, the efficient op gets the mask as a bias."""
        if kind.dtype not in HALVES or kind.bias:
            return False
        packed, mask, lengths = kind.pattern
        has_faulty_counter = self._version >= _WORK_COUNTER and devices.torch_release() < _TORCH_PACKED_MASKS
        if packed and mask != "full" and has_faulty_counter:
            return False
        has_v3 = self._version >= _V3 and devices.torch_release() >= _TORCH_V3
        if mask == "full" or (mask == "causal" and lengths == "square"):
            return True
        if mask == "causal":
            return has_v3
        if not has_v3 or self._version < _RIGHT_WITH_WINDOWS:
            return False
        # Top-left numbers can be shifted to the bottom right, but only by one amount for all sequences.
        return lengths == "square" or (not packed and self._version < _WINDOW_ANCHOR_UNKNOWN)

    def _broken_rules(self, kind: AttentionKind, architecture: str) -> list[Reason]:
        reasons = self.limits.broken_by(kind)
        head_dim = padded_head_dim(kind.head_dim, kind.value_dim)
        narrow = self._version < _WIDE_HEADS or (self._version >= _V3 and architecture.startswith("gfx11"))
        if narrow and head_dim > _NARROW_HEAD_DIM:
            reasons.append(
                unsupported(
                    f"{self._install} takes heads up to {_NARROW_HEAD_DIM} on {architecture}, not {head_dim}"
                )
            )
        packed, mask, lengths = kind.pattern
        plain = mask == "full" or (mask == "causal" and lengths == "square")
        if self._version < _RIGHT_WITH_MASKS and (kind.bias or packed or not plain):
            reasons.append(
                unsupported(f"{self._install} is wrong with padding and custom masks", "upgrade torch")
            )
        if self._may_use_atomics(kind, architecture, head_dim):
            reasons.append(
                unsupported(f"{self._install} cannot promise a deterministic backward on {architecture}")
            )
        return reasons

    def _may_use_atomics(self, kind: AttentionKind, architecture: str, head_dim: int) -> bool:
        """Whether the assembly backward could be picked although determinism was asked for."""
        if kind.determinism == "off" or (kind.determinism == "on" and self._version >= _DETERMINISM_SWITCH):
            return False
        if self._version < _V3 or architecture not in _ASSEMBLY_ARCHITECTURES:
            return False
        if kind.dtype not in HALVES or kind.bias or kind.dropout:
            return False
        # Tiles of the efficient op are dense and ungrouped, whatever the call was.
        rules_it_out = kind.grouped or kind.pattern.packed or kind.pattern.mask in ("window", "band")
        return head_dim <= _ASSEMBLY_MAX_HEAD_DIM and not (rules_it_out and self._fits_flash(kind))


def torch_prefers_ck() -> bool:
    """The preference is process-wide and can change between calls."""
    preferred = getattr(torch.backends.cuda, "preferred_rocm_fa_library", None)
    return preferred is not None and preferred().name.lower() == "ck"

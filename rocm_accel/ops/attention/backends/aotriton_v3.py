"""AOTriton's V3 API through ``pyaotriton``, which exists only in source builds. Dense calls only."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import os
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from rocm_accel.libraries.hazard import Hazard
from rocm_accel.ops.attention import OP
from rocm_accel.ops.attention.backends.alignment import (
    conform,
    conform_with_matching_strides,
    unpad,
    unpad_gradients,
)
from rocm_accel.ops.attention.backends.aotriton import LONG_TRIAL_LENGTHS
from rocm_accel.ops.attention.backends.base import AttentionBackend
from rocm_accel.ops.attention.call import (
    FULL,
    AttentionCall,
    AttentionGradients,
    AttentionKind,
    AttentionResult,
)
from rocm_accel.ops.shared.precision import UP_TO_SINGLE
from rocm_accel.reporting.reasons import NEEDS_AMD_GPU, Reason, Unusable, unavailable, unsupported
from rocm_accel.routing.backend import Limits
from rocm_accel.routing.op import Baseline
from rocm_accel.system import devices

#: ``kVersion`` of the forward and backward parameters: 0.11, and 0.12 to 0.13.
_PARAMETER_VERSIONS = ((1, 3), (3, 6))
_NO_MASK, _WINDOWED = 0, 3
_CAUSAL_BOTTOM_RIGHT = -2147483646
_TUNED, _SPLIT_TRITON_BACKWARD = -1, 0
_DTYPES = {
    **{torch.float16: "kFloat16", torch.bfloat16: "kBFloat16", torch.float32: "kFloat32"},
    **{torch.int32: "kInt32", torch.int64: "kInt64"},
}
_ERRORS = {
    "hipErrorInvalidSymbol": "the library and its bindings are of different versions",
    "hipErrorNoBinaryForGpu": "it was not built for this GPU",
    "hipErrorNotSupported": "it does not support this dtype, head size or mask",
    "hipErrorProfilerNotInitialized": "this combination of options was not built",
    "hipErrorSharedObjectSymbolNotFound": "this combination of options was not built",
    "hipErrorPeerAccessUnsupported": "the deterministic kernel declined the call",
}


class AotritonV3Attention(AttentionBackend):
    limits = Limits(UP_TO_SINGLE, OP.select("heads over 256", "packed", "bias", "dropout", "soft cap"))
    long_trial_lengths = LONG_TRIAL_LENGTHS

    def __init__(self) -> None:
        self._api: Any = None

    def refusals(self, kind: AttentionKind, baseline: Baseline) -> list[Reason]:
        if devices.platform(kind.device) != "rocm":
            return [NEEDS_AMD_GPU]
        if importlib.util.find_spec("pyaotriton") is None:
            return [unavailable("pyaotriton is not installed: it comes only from a source build of AOTriton")]
        return self.limits.broken_by(kind)

    def has_usual_switches(self) -> bool:
        return not (torch.cuda.is_available() and torch.cuda.is_current_stream_capturing())

    def check_call(self, call: AttentionCall) -> Reason | None:
        return (
            unsupported("it launches on the null stream, which cannot be captured")
            if devices.is_capturing(call.query.device)
            else None
        )

    def hazard(self, kind: AttentionKind) -> Hazard:
        # It has no version, so its file stands for one.
        origin = getattr(importlib.util.find_spec("pyaotriton"), "origin", None) or ""
        return Hazard(
            "pyaotriton",
            (origin, str(os.path.exists(origin) and os.path.getmtime(origin)), str(kind[1:])),
            True,
        )

    def prepare(self, kind: AttentionKind) -> None:
        api = importlib.import_module("pyaotriton")
        if not hasattr(api, "lazy_tensor"):
            raise Unusable("it has no lazy_tensor: build AOTriton 0.11 or later with AOTRITON_USE_TORCH=ON")
        if not api.get_name_suffix():
            raise Unusable("it clashes with torch's own AOTriton: build it with AOTRITON_NAME_SUFFIX")
        versions = api.v3.flash.attn_fwd_params.kVersion, api.v3.flash.attn_bwd_params.kVersion
        if versions not in _PARAMETER_VERSIONS:
            raise Unusable(
                f"its parameter versions are {versions}, and we know those of AOTriton 0.11 to 0.13"
            )
        self._api = api

    def forward(self, call: AttentionCall) -> AttentionResult:
        q, k, v = conform_with_matching_strides(call)
        out = q.new_empty(q.shape)
        lse = q.new_empty((q.shape[0], q.shape[2], q.shape[1]), dtype=torch.float32)
        counter = q.new_zeros(1, dtype=torch.int32)
        fields = {
            **self._shared_fields(call, q, k, v, out, lse),
            **dict.fromkeys(("philox_seed_output", "philox_offset_output"), self._null(0, torch.int64)),
            "encoded_softmax": self._null(4, q.dtype),
            "persistent_atomic_counter": self._api.T0(counter.data_ptr(), self._dtype(counter.dtype)),
        }
        self._launch("attn_fwd", fields, q.device)
        return AttentionResult(unpad(out, call.value), lse)

    def backward(
        self, call: AttentionCall, result: AttentionResult, grad_out: Tensor, bias_grad: bool
    ) -> AttentionGradients:
        q, k, v = conform_with_matching_strides(call)
        out, grad_out = (conform(x, v.shape[-1]).contiguous() for x in (result.out, grad_out))
        lse = result.lse.contiguous()
        grad_q, grad_k, grad_v = map(torch.empty_like, (q, k, v))
        fields = self._shared_fields(call, q, k, v, out, lse)
        for name, tensor in (("DO", grad_out), ("DQ", grad_q), ("DK", grad_k), ("DV", grad_v)):
            fields[name] = self._view(tensor.transpose(1, 2))
        fields["DB"] = self._null(4, q.dtype)
        # A lazy tensor is good for one launch only.
        lazy = self._api.lazy_tensor
        if hasattr(lazy, "eager_delta"):
            delta, accumulator = torch.empty_like(lse), lse.new_zeros(q.transpose(1, 2).shape)
            fields["D"] = lazy.eager_delta(self._view(delta.flatten(0, 1)))
            fields["DQ_ACC"] = lazy.eager_null_dq_acc(self._view(accumulator))
        else:
            fields["D"] = lazy.delta(fields["L"], q.get_device())
            fields["DQ_ACC"] = lazy.dq_acc(fields["DQ"], q.get_device())
        self._launch("attn_bwd", fields, q.device)
        return unpad_gradients(AttentionGradients(grad_q, grad_k, grad_v), call)

    def _shared_fields(
        self, call: AttentionCall, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor
    ) -> dict[str, Any]:
        queries, keys = q.shape[1], k.shape[1]
        left, right = call.window
        if left is None and right in (None, 0):
            window = (0, 0) if right is None else (_CAUSAL_BOTTOM_RIGHT,) * 2
        else:
            # Numbers count from the top left.
            shift = keys - queries
            window = (keys if left is None else left - shift, keys if right is None else right + shift)
        bounds = ("cu_seqlens_q", "cu_seqlens_k", "seq_strides_q", "seq_strides_k")
        return {
            **{
                name: self._view(x.transpose(1, 2))
                for name, x in (("Q", q), ("K", k), ("V", v), ("Out", out))
            },
            **{"L": self._view(lse.flatten(0, 1)), "B": self._null(4, q.dtype), "Sm_scale": call.scale},
            **{"causal_type": _NO_MASK if call.window == FULL else _WINDOWED, "varlen_type": 0},
            **{
                "window_left": window[0],
                "window_right": window[1],
                "Max_seqlen_q": queries,
                "Max_seqlen_k": keys,
            },
            **dict.fromkeys(bounds, self._null(1, torch.int32)),
            **dict.fromkeys(("philox_seed_ptr", "philox_offset1"), self._null(0, torch.int64)),
            **{"dropout_p": 0.0, "philox_offset2": 0},
        }

    def _launch(self, name: str, fields: dict[str, Any], device: torch.device) -> None:
        flash = self._api.v3.flash
        parameters, options = getattr(flash, f"{name}_params")(), flash.attn_options()
        # Most scalars start uninitialised, so a field that we cannot set is an error.
        for field in dir(parameters):
            if not field.startswith("_") and field != "kVersion":
                if field not in fields:
                    raise Unusable(f"{name}_params has a field {field} that we do not know")
                setattr(parameters, field, fields[field])
        deterministic = torch.are_deterministic_algorithms_enabled()
        options.force_backend_index = _TUNED
        if hasattr(options, "deterministic"):
            options.deterministic = deterministic
        elif deterministic and name == "attn_bwd":
            options.force_backend_index = _SPLIT_TRITON_BACKWARD
        with _on_null_stream(device):
            code = getattr(flash, name)(parameters, parameters.kVersion, self._api.Stream(), options).name
        if code != "hipSuccess":
            raise RuntimeError(f"AOTriton's {name} returned {code}: {_ERRORS.get(code, 'the launch failed')}")

    def _dtype(self, dtype: torch.dtype) -> Any:
        return getattr(self._api.DType, _DTYPES[dtype])

    def _view(self, x: Tensor) -> Any:
        return getattr(self._api, f"T{x.ndim}")(
            x.data_ptr(), tuple(x.shape), x.stride(), self._dtype(x.dtype)
        )

    def _null(self, rank: int, dtype: torch.dtype) -> Any:
        geometry = [(0,) * rank] * 2 if rank else []
        return getattr(self._api, f"T{rank}")(0, *geometry, self._dtype(dtype))


@contextlib.contextmanager
def _on_null_stream(device: torch.device) -> Iterator[None]:
    """``Stream()`` is always the null stream. It is made current too, since lazy tensors are zeroed there."""
    current, null = torch.cuda.current_stream(device), torch.cuda.default_stream(device)
    null.wait_stream(current)
    with torch.cuda.device(device if device.type == "cuda" else -1), torch.cuda.stream(null):
        yield
    current.wait_stream(null)

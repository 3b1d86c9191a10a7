"""AITER's RoPE kernels for ``FusedRoPEFunc`` on ROCm, turned on by ``NVTE_USE_AITER_ROPE=1``."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from patch_sources import _router
from patch_sources._aiter_check import why_rope_is_unusable
from rocm_accel.adapters.guards import is_routable
from rocm_accel.adapters.signature import Signature
from rocm_accel.adapters.transformer_engine.locations import HOST
from rocm_accel.adapters.transformer_engine.rope.wrappers import translate
from rocm_accel.ops.rope.backends.aiter_hip import AiterRope
from rocm_accel.ops.rope.call import RopeCall
from rocm_accel.settings import TE_SWITCH, read_switch

_PARAMETERS = (
    *("t", "freqs", "start_positions", "tensor_format"),
    *("interleaved", "cu_seqlens", "cp_size", "cp_rank"),
)


def with_aiter_rope(native: Any) -> Any:
    """``native`` itself unless the switch is on, and then its subclass that prefers AITER."""
    if not read_switch(TE_SWITCH):
        return native
    if reason := why_rope_is_unusable():
        raise RuntimeError(f"{TE_SWITCH} is on, but AITER cannot be used: {reason}")
    _router.use("rope", AiterRope())
    signature = Signature(native.forward, "FusedRoPEFunc.forward", _PARAMETERS)

    class FusedRoPEFunc(native):  # type: ignore[misc]
        """Fused RoPE on AITER where its guard allows, and on TE's own kernel otherwise."""

        __module__, __qualname__ = native.__module__, native.__qualname__

        @staticmethod
        def has_aiter_rope() -> bool:
            """Whether AITER's kernels are in use."""
            return True

        @staticmethod
        @functools.wraps(native.forward)
        def forward(ctx: Any, *args: Any) -> Tensor:
            call = None if torch.compiler.is_compiling() else _describe(signature, args)
            ctx.aiter = None if call is None else _router.choose(HOST, "rope", (call,))
            if call is None or ctx.aiter is None:
                return native.forward(ctx, *args)
            ctx.save_for_backward(call.cos, call.cu_seqlens)
            ctx.form, ctx.order = call.form, call.out_order
            return ctx.aiter.rotate(call)[0]

        @staticmethod
        def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
            """Fused RoPE backward, on the kernel that ran the forward."""
            if ctx.aiter is None:
                return native.backward(ctx, grad_output)
            angles, cu_seqlens = ctx.saved_tensors
            form = ctx.form.transpose()
            call = RopeCall((grad_output,), angles, None, form, grad_output.dtype, ctx.order, cu_seqlens)
            return ctx.aiter.rotate(call)[0], *[None] * (len(ctx.needs_input_grad) - 1)

    return FusedRoPEFunc


def _describe(signature: Signature, args: tuple[Any, ...]) -> RopeCall | None:
    arguments = signature.bind(args, {})
    if isinstance(arguments, str):
        _router.decline(HOST, "rope", arguments)
        return None
    tensors = [arguments[name] for name in ("t", "freqs", "cu_seqlens", "start_positions")]
    return translate(tensors[0], tensors[1], arguments) if is_routable(HOST, "rope", tensors) else None

"""Which of SDPA's calls are ours. Each function has torch's signature, and gives None for torch's code."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from rocm_accel.adapters.stand_in import HAS_STAND_INS, Recipe, StandIn
from rocm_accel.adapters.torch import HOST, dense, nested
from rocm_accel.adapters.torch.arguments import Sdpa, leave
from rocm_accel.routing import router
from rocm_accel.running import as_stock
from rocm_accel.running.contexts import why_sdpa_stays
from rocm_accel.running.edit_watch import CAN_WATCH, is_edited, watch
from rocm_accel.running.interception import why_intercepted
from rocm_accel.system import devices
from rocm_accel.system.torch_internals import math_sdpa, sdpa_choice


def math_call(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    dropout_mask: Tensor | None = None,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> tuple[Tensor, Tensor | None] | None:
    call = Sdpa(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    if not _may_route(call, call[:4]):
        return None
    if dropout_mask is not None or not _is_from_sdpa(call):
        return leave("the math kernel was called by name, or only because of the mask's strides")
    if (out := _run(call, SDPBackend.MATH)) is None:
        return None
    # SDPA drops the weights, but a direct caller may read those of dense tensors.
    if query.is_nested or not HAS_STAND_INS:
        return out, None
    return out, StandIn.from_recipe(_weights(call), (*out.shape[:-1], key.shape[-2]), out.dtype, out.device)


def _weights(call: Sdpa) -> Recipe:
    is_recorded = torch.is_grad_enabled()
    read = (call.query, call.key, call.attn_mask)
    watches = [watch(x) for x in read if CAN_WATCH and x is not None and not x.is_inference()]

    def compute() -> Tensor:
        if any(is_edited(*edits) for edits in watches):
            raise RuntimeError(
                "rocm_accel computes attention's weights when they are read, and an input was edited"
            )
        with torch.set_grad_enabled(is_recorded):
            return math_sdpa.decompose(*call[:6], scale=call.scale, enable_gqa=call.enable_gqa)[1]

    return Recipe(compute, call.query.device)


def _is_from_sdpa(call: Sdpa) -> bool:
    """SDPA has applied autocast and turned booleans into numbers, and comes here for want of a kernel."""
    device, mask = call.query.device, call.attn_mask
    if call.query.is_nested:
        # For jagged tensors it leaves autocast on.
        return not devices.is_autocasting(device) or call.query.dtype == torch.get_autocast_dtype(device.type)
    is_prepared = not devices.is_autocasting(device) and (mask is None or mask.dtype != torch.bool)
    return is_prepared and _choice(call) == SDPBackend.MATH


def any_call(*args: Any, **kwargs: Any) -> Tensor | None:
    call = Sdpa(*args, **kwargs)
    return _run(call, None) if _may_route(call, call[:4]) else None


def jagged_call(*args: Any, **kwargs: Any) -> Tensor | None:
    call = Sdpa(*args, **kwargs)
    if not nested.is_jagged(call):
        # torch refuses these, or passes their values on to the dense SDPA.
        return None
    if not _may_route(call, [x.values() for x in call[:3]]):
        return None
    return nested.run_jagged(call)


def _may_route(call: Sdpa, tensors: Any) -> bool:
    """Counts the call as torch's if not. ``strict`` never raises here, since any library's calls come by."""
    if as_stock.thread.is_running:
        return False
    reason = why_intercepted(tensors) or router.why_unrouted(call.query.device)
    if reason := reason or why_sdpa_stays() or _why_odd(call):
        router.leave(HOST, "attention", reason)
    return not reason


def _why_odd(call: Sdpa) -> str | None:
    if not 0 <= call.dropout_p < 1 or not (call.scale is None or math.isfinite(call.scale)):
        return "dropout is not below 1, or the scale is not finite"
    if any(x is not None and x.device != call.query.device for x in call[1:4]):
        return "the tensors lie on different devices"
    if any(x is not None and x.layout not in (torch.strided, torch.jagged) for x in call[:4]):
        return "a tensor is sparse"
    return None


def _choice(call: Sdpa) -> SDPBackend:
    return SDPBackend(sdpa_choice(*call[:6], scale=call.scale, enable_gqa=call.enable_gqa))


def _run(call: Sdpa, stock: SDPBackend | None) -> Tensor | None:
    if call.query.is_nested:
        return nested.run_strided(call)
    if reason := dense.why_unfit(call):
        return leave(reason)
    return dense.run(call, _choice(call) if stock is None else stock)

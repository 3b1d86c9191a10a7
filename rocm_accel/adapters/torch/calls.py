"""Which of SDPA's calls are ours. Each function has torch's signature, and gives None for torch's code."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from rocm_accel.adapters.stand_in import HAS_STAND_INS, Recipe, StandIn
from rocm_accel.adapters.torch import HOST, dense, nested
from rocm_accel.adapters.torch.arguments import Sdpa, leave
from rocm_accel.routing import router
from rocm_accel.running.interception import foreign_mode, why_intercepted
from rocm_accel.system import devices
from rocm_accel.system.torch_internals import math_sdpa, sdpa_choice, sdpa_priorities

_MATH = SDPBackend.MATH.value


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
    # SDPA itself passes no dropout mask, has switched autocast off, and comes here for want of a kernel.
    is_direct = dropout_mask is not None or devices.is_autocasting(query.device)
    if is_direct or not (query.is_nested or _choice(call) == SDPBackend.MATH):
        return leave("the math kernel was called by name")
    if (out := _run(call, SDPBackend.MATH)) is None:
        return None
    # SDPA drops the weights, but a direct caller may read those of dense tensors.
    if query.is_nested or not HAS_STAND_INS:
        return out, None
    kernel = functools.partial(math_sdpa.decompose, *call[:6], scale=scale, enable_gqa=enable_gqa)
    in_this_mode = torch.enable_grad() if torch.is_grad_enabled() else torch.no_grad()
    weights = Recipe(in_this_mode(lambda: kernel()[1]), query.device)
    return out, StandIn.from_recipe(weights, (*out.shape[:-1], key.shape[-2]), out.dtype, out.device)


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
    reason = why_intercepted(tensors) or router.why_unrouted(call.query.device) or foreign_mode()
    if reason := reason or _why_chosen() or _why_odd(call):
        router.leave(HOST, "attention", reason)
    return not reason


def _why_chosen() -> str | None:
    # cuDNN's switch says nothing, since Transformer Engine turns it off when it is imported.
    cuda = torch.backends.cuda
    are_all_on = cuda.flash_sdp_enabled() and cuda.mem_efficient_sdp_enabled() and cuda.math_sdp_enabled()
    if are_all_on and sdpa_priorities()[0] != _MATH:
        return None
    return "SDPA's kernel has been chosen, as with sdpa_kernel"


def _why_odd(call: Sdpa) -> str | None:
    if not 0 <= call.dropout_p < 1 or not (call.scale is None or math.isfinite(call.scale)):
        return "dropout is not below 1, or the scale is not finite"
    if any(x is not None and x.device != call.query.device for x in call[1:4]):
        return "the tensors lie on different devices"
    return None


def _choice(call: Sdpa) -> SDPBackend:
    return SDPBackend(sdpa_choice(*call[:6], scale=call.scale, enable_gqa=call.enable_gqa))


def _run(call: Sdpa, stock: SDPBackend | None) -> Tensor | None:
    if call.query.is_nested:
        return nested.run_strided(call)
    if reason := dense.why_unfit(call):
        return leave(reason)
    return dense.run(call, _choice(call) if stock is None else stock)

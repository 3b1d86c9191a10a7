"""``rocm_accel::attention``: the public op, dense or with bounds."""

from __future__ import annotations

import functools

from torch import Tensor

from rocm_accel.ops.attention import cu_seqlens
from rocm_accel.ops.attention.bias import why_degenerate
from rocm_accel.ops.attention.call import AttentionCall, Window
from rocm_accel.ops.attention.custom_ops import registration
from rocm_accel.ops.attention.schedules import Schedule
from rocm_accel.registry import DIRECT
from rocm_accel.routing.op import Baseline


def _scheduler(
    whole: AttentionCall,
    left: int | None,
    right: int | None,
    top_left: bool,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
) -> tuple[str, Baseline, Schedule | str, registration.Fallback]:
    whole = whole._replace(window=Window(left, right))
    bounds = cu_seqlens.read_both(whole, cu_seqlens_q, cu_seqlens_k)
    fallback = functools.partial(_unfused, window=whole.window, bounds=bounds, top_left=top_left)
    reason = None if whole.bias is None else why_degenerate(whole.bias, whole.window, top_left)
    return DIRECT, Baseline.UNFUSED, reason or cu_seqlens.schedule_for(whole, bounds, top_left), fallback


def _unfused(
    whole: AttentionCall,
    sinks: Tensor | None,
    window: Window,
    bounds: cu_seqlens.Bounds | None,
    top_left: bool,
) -> Tensor:
    return cu_seqlens.unfused(whole._replace(window=window), sinks, bounds, top_left)


registration.define(
    "attention",
    "SymInt? left, SymInt? right, bool top_left, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k",
    _scheduler,
)

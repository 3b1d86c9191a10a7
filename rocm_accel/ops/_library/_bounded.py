"""``rocm_accel::attention``: the public op, dense or with bounds."""

from __future__ import annotations

import functools

from torch import Tensor

from ..._attention_call import AttentionCall, Window
from ..._settings import DIRECT
from ...backends._base import Rival
from .. import _bounds
from .._plan import Plan
from . import _pair


def _planner(
    whole: AttentionCall,
    left: int | None,
    right: int | None,
    top_left: bool,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
) -> tuple[str, Rival, Plan | str, _pair.Fallback]:
    whole = whole._replace(window=Window(left, right))
    bounds = _bounds.read_both(whole, cu_seqlens_q, cu_seqlens_k)
    fallback = functools.partial(_unfused, window=whole.window, bounds=bounds, top_left=top_left)
    return DIRECT, Rival.UNFUSED, _bounds.plan_for(whole, bounds, top_left), fallback


def _unfused(
    whole: AttentionCall, sinks: Tensor | None, window: Window, bounds: _bounds.Bounds | None, top_left: bool
) -> Tensor:
    return _bounds.unfused(whole._replace(window=window), sinks, bounds, top_left)


_pair.define(
    "attention",
    "SymInt? left, SymInt? right, bool top_left, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k",
    _planner,
)

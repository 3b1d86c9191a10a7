"""Deciding on a call that is being traced, from outside the trace.

There, looking at a length adds no guard, and so no recompilation. Dynamo's ``comptime`` hands the traced
frame to ``check_mask`` or ``check_call``. They cannot return a value, so ``take_reason`` fetches it.
"""

from __future__ import annotations

import threading
from typing import Any

import torch
from torch import Tensor

from rocm_accel.adapters.transformers import HOST
from rocm_accel.adapters.transformers.attention.break_even import is_small, why_no_gain
from rocm_accel.adapters.transformers.attention.lazy_mask import LazyMask
from rocm_accel.adapters.transformers.attention.translation import why_not_flash
from rocm_accel.ops.attention.call import AttentionKind, Pattern, Window, determinism
from rocm_accel.routing import router
from rocm_accel.routing.op import Baseline
from rocm_accel.system import torch_internals
from rocm_accel.system.threads import on_fresh_thread

_UNKNOWN_SIZES = "its sizes are not known while tracing"
_last_check = threading.local()


@torch.compiler.assume_constant_result
def take_reason(settings_token: str) -> str:
    """Why the host keeps the call, or the empty string."""
    return vars(_last_check).pop("reason", "the compiler did not show its tensors") or ""


def check_mask(frame: Any) -> None:
    """Reads the frame's ``mask`` and ``flags``."""
    mask, (padded, eager) = frame.get_local("mask").as_fake(), frame.get_local("flags").as_python_constant()
    sizes = _traced_sizes(mask)
    _last_check.reason = (
        _UNKNOWN_SIZES if sizes is None else _why_host_by_design(mask.device, sizes, padded, eager)
    )


def check_call(frame: Any) -> None:
    """Reads the frame's ``query``, ``key``, ``value``, ``sinks``, ``mask`` and ``flags``."""
    local = frame.get_local
    sinks = [] if local("sinks").is_python_constant() else [local("sinks").as_fake()]
    query, key, value, mask = (local(name).as_fake() for name in ("query", "key", "value", "mask"))
    node, shapes = local("mask").as_proxy().node, [_traced_sizes(x) or [] for x in (query, key, value)]
    kinds = {type(x) for x in (query, key, value, *sinks)}
    if torch_internals.are_functorch_transforms_active() or kinds != {torch_internals.FakeTensor}:
        reason: str | None = "a torch.func transform is active, or an argument is no plain tensor"
    elif not query.dtype == key.dtype == value.dtype or mask.device != query.device:
        reason = "the tensors differ in dtype or device"
    elif _may_be_edited(mask, node):
        reason = "the model may have edited the mask in place"
    elif not isinstance(mask, LazyMask) and node.op == "placeholder":
        reason = "its mask was made before a graph break"
    elif not all(shapes):
        reason = _UNKNOWN_SIZES
    else:
        device, dtype, flags = query.device, query.dtype, local("flags").as_python_constant()
        # The back ends make real tensors to ask torch about, which the tracing thread cannot.
        reason = on_fresh_thread(lambda: _why_no_backend(device, dtype, shapes, *flags))
    _last_check.reason = reason


def _may_be_edited(mask: Tensor, node: torch.fx.Node) -> bool:
    """Older compilers leave the version alone on an assignment, so any use of its values counts too."""
    uses = {user.target for user in node.users} - {"size", "dim", getattr}
    is_edited = not mask.is_inference() and torch_internals.version_of(mask) > 0
    return bool(uses) or mask.is_inference() or is_edited or getattr(mask, "built", None) is not None


def _traced_sizes(tensor: Any) -> list[int] | None:
    """Those of the call that is being traced. Later calls follow the choice that is made for it."""
    sizes = [size if isinstance(size, int) else size.node.hint for size in tensor.shape]
    return None if None in sizes else [int(size) for size in sizes]


def _why_host_by_design(device: torch.device, mask_shape: list[int], padded: bool, eager: bool) -> str | None:
    batch, *_, queries, keys = mask_shape
    return (
        str(router.why_unrouted(device) or "")
        or why_no_gain(batch, queries, keys, device, padded, eager)
        or why_not_flash(eager)
    )


def _why_no_backend(
    device: torch.device, dtype: torch.dtype, shapes: list[list[int]], *flags: bool
) -> str | None:
    has_left, is_open, is_causal, padded, packed, eager = flags
    (batch, heads, queries, head_dim), (_, key_heads, keys, _), (*_, value_dim) = shapes
    if reason := _why_host_by_design(device, [batch, queries, keys], padded, eager):
        return reason
    window = Window(1 if has_left else None, None if is_open else 0 if is_causal else 1)
    pattern = Pattern.of(window, queries == 1, queries == keys, padded or packed)
    kind = AttentionKind(
        device, dtype, head_dim, value_dim, heads != key_heads, pattern, False, False, determinism()
    )
    masked = Baseline.SMALL if is_small(batch, queries, keys, device, padded) else Baseline.MASKED
    baseline, size = Baseline.UNFUSED if eager else masked, batch * queries * keys
    return router.why_no_candidate(router.Request(HOST, "attention", (kind,), baseline, size))

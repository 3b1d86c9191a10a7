"""Routing masked attention while ``torch.compile`` traces a model.

The host builds its dense mask as always, and we pin a description to it. Where attention then becomes our
op, nothing reads the dense mask, and the compiler drops it. Anywhere else the graph is the host's own.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.comptime import comptime
from torch._subclasses import FakeTensor

from ... import _device
from ..._attention_call import AttentionKind, Pattern, Window, determinism
from ..._threads import on_fresh_thread
from ...backends._base import Rival
from ...ops import _attention as attention_op
from ...routing import _router
from .._seam import count_trace
from . import _attention, _masks
from ._break_even import is_small, why_no_gain
from ._lazy_mask import LazyMask
from ._mask_rules import MaskReader
from ._rope import HOST

#: Earlier compilers cannot follow an attribute that is set on a function or a tensor.
_OLDEST_TORCH = (2, 8)
_IS_SUPPORTED = _device.torch_release() >= _OLDEST_TORCH
_verdicts = threading.local()


def is_tracing() -> bool:
    return _IS_SUPPORTED and torch.compiler.is_dynamo_compiling() and _are_ops_ready()


@torch.compiler.assume_constant_result
def _are_ops_ready() -> bool:
    """Runs outside the trace, where older compilers would always claim to be exporting."""
    # An exported program has to run without us.
    if torch.compiler.is_exporting():
        return False
    # Registering ops takes longer than all the rest of enable().
    from ...ops import _library  # noqa: F401

    return True


def pin_description(dense: Tensor | None, reader: MaskReader, arguments: dict[str, Any]) -> None:
    if dense is not None and (mask := _masks.describe(reader, arguments)) is not None:
        on_host = torch.ops.rocm_accel.read_mask(mask.positions, mask.keep, mask.documents)
        dense.described = (*mask.window, mask.positions, mask.keep, mask.documents, on_host)  # type: ignore[attr-defined]


def run(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, options: dict[str, Any], eager: bool
) -> Tensor | None:
    """As ``_attention.run``. The op counts its own calls, each time that it runs."""
    sinks, is_lazy = options.get(_attention.SINKS), isinstance(mask, LazyMask)
    described = getattr(mask, "described", None)
    if is_lazy:
        described = mask.window.left, mask.window.right, mask.positions, mask.keep, mask.documents
    if described is None or not query.ndim == key.ndim == value.ndim == 4:
        return _leave("it has no mask" if mask is None else "its mask is dense")
    if reason := _attention.why_unfit(module, query, key, value, options, eager):
        return _leave(reason)
    if mask.shape != (query.shape[0], 1, query.shape[2], key.shape[2]):
        return _leave("the mask was made for tensors of another shape")
    scale, dropout = _attention.scale_and_dropout(module, query, options, eager)
    if dropout or not scale > 0:
        return _leave("it has dropout, or a scale that is not positive")
    query, key, value = attention_op.autocast(query, key, value)
    left, right, positions, keep, documents = described[:5]
    facts = (left is not None, right is None, right == 0, keep is not None, documents is not None, eager)
    if reason := _why_not_taken(query, key, value, sinks, mask, facts):
        return _leave(reason)
    on_host = torch.ops.rocm_accel.read_mask(positions, keep, documents) if is_lazy else described[5]
    return torch.ops.rocm_accel.masked_attention(
        *(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), None, sinks, scale),
        *(
            left,
            right,
            positions,
            keep,
            documents,
            on_host,
            HOST,
            int(Rival.UNFUSED if eager else Rival.MASKED),
        ),
    )[0]


def _leave(reason: str) -> Any:
    count_trace(HOST, "attention", reason)


def _why_not_taken(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, mask: Tensor, facts: tuple[bool, ...]
) -> str:
    """Judged outside the trace, where looking at a length adds no guard, and so no recompilation."""
    comptime(_judge)
    # The settings are an argument only so that other settings trace anew.
    return _last_verdict(_router.settings_token)


@torch.compiler.assume_constant_result
def _last_verdict(settings_token: str) -> str:
    return vars(_verdicts).pop("reason", "the compiler did not show its tensors")


def _judge(frame: Any) -> None:
    local: Callable[[str], Any] = frame.get_local
    sinks = [] if local("sinks").is_python_constant() else [local("sinks").as_fake()]
    query, key, value, mask = (local(name).as_fake() for name in ("query", "key", "value", "mask"))
    if torch._C._are_functorch_transforms_active() or {*map(type, (query, key, value, *sinks))} != {
        FakeTensor
    }:
        reason: str | None = "a torch.func transform is active, or an argument is no plain tensor"
    elif not query.dtype == key.dtype == value.dtype or mask.device != query.device:
        reason = "the tensors differ in dtype or device"
    elif _may_be_edited(mask, node := local("mask").as_proxy().node):
        reason = "the model may have edited the mask in place"
    elif not isinstance(mask, LazyMask) and node.op == "placeholder":
        reason = "its mask was made before a graph break"
    else:
        shapes = [[_likely(size) for size in x.shape] for x in (query, key, value)]
        device, dtype, facts = query.device, query.dtype, local("facts").as_python_constant()
        # The back ends make real tensors to ask torch about, which the tracing thread cannot.
        reason = on_fresh_thread(lambda: _why_no_backend(device, dtype, shapes, *facts))
    _verdicts.reason = reason or ""


def _may_be_edited(mask: Tensor, node: torch.fx.Node) -> bool:
    """Older compilers leave the version alone on an assignment, so any use of its values counts too."""
    is_used = any(user.target not in ("size", "dim", getattr) for user in node.users)
    return is_used or mask.is_inference() or mask._version > 0 or getattr(mask, "edited", None) is not None


def _likely(size: Any) -> int:
    """The size in the call that is being traced. Later calls follow the choice that is made for it."""
    return size if isinstance(size, int) else int(size.node.hint or 2**16)


def _why_no_backend(
    device: torch.device, dtype: torch.dtype, shapes: list[list[int]], *facts: bool
) -> str | None:
    has_left, is_open, is_causal, padded, packed, eager = facts
    (batch, heads, queries, head_dim), (_, key_heads, keys, _), (*_, value_dim) = shapes
    if reason := _router.why_unrouted(device) or why_no_gain(batch, queries, keys, device, padded, eager):
        return reason
    if reason := _attention.why_not_flash(eager):
        return reason
    window = Window(1 if has_left else None, None if is_open else 0 if is_causal else 1)
    pattern = Pattern.of(window, queries == 1, queries == keys, padded or packed)
    kind = AttentionKind(
        device, dtype, head_dim, value_dim, heads != key_heads, pattern, False, False, determinism()
    )
    rival = Rival.SMALL if is_small(batch, queries, keys, device, padded) else Rival.MASKED
    request = _router.Request(
        HOST, "attention", (kind,), Rival.UNFUSED if eager else rival, batch * queries * keys
    )
    return _router.why_no_candidate(request)

"""Routing masked attention while ``torch.compile`` traces a model.

The host builds its dense mask as always, and we attach a description to it. Where attention then becomes our
op, nothing reads the dense mask, and the compiler drops it. Anywhere else the graph is the host's own.
"""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor

from rocm_accel.adapters.guards import count_trace
from rocm_accel.adapters.transformers import HOST
from rocm_accel.adapters.transformers.attention import mask_builder, translation
from rocm_accel.adapters.transformers.attention.break_even import is_small, why_no_gain
from rocm_accel.adapters.transformers.attention.lazy_mask import LazyMask
from rocm_accel.adapters.transformers.attention.mask_rules import MaskReader
from rocm_accel.ops.attention import runner as attention_op
from rocm_accel.ops.attention.call import AttentionKind, Pattern, Window, determinism
from rocm_accel.ops.attention.mask import Mask
from rocm_accel.ops.shared.precision import autocast
from rocm_accel.routing import counts, router
from rocm_accel.routing.op import Baseline
from rocm_accel.system import devices, torch_internals
from rocm_accel.system.threads import on_fresh_thread
from rocm_accel.version import __version__

#: Earlier compilers cannot follow an attribute that is set on a function or a tensor.
_OLDEST_TORCH = (2, 8)
_INTERNALS = ("FunctionalTensor", "has_data_mutation", "DispatchKey", "ExcludeDispatchKeyGuard", "version_of")
_IS_SUPPORTED = devices.torch_release() >= _OLDEST_TORCH and all(map(torch_internals.find, _INTERNALS))
_PLAIN = (Tensor, torch.nn.Parameter)
_UNCUT, _CUT = "uncut", "cut"
_ops = torch.ops.rocm_accel


def is_tracing() -> bool:
    return _IS_SUPPORTED and torch.compiler.is_dynamo_compiling() and _are_ops_ready()


@torch.compiler.assume_constant_result
def _are_ops_ready() -> bool:
    """Runs outside the trace, where older compilers would always claim to be exporting."""
    # An exported program has to run without us.
    if torch.compiler.is_exporting():
        return False
    # Registering ops takes longer than all the rest of enable().
    from rocm_accel.adapters.transformers.attention import traced_ops  # noqa: F401

    return True


def attach_description(dense: Any, reader: MaskReader, arguments: dict[str, Any], eager: bool) -> None:
    """Attaches a reason instead where the host keeps attention, since a description costs guards."""
    if dense is None:
        return
    batch, *_, queries, keys = _ops.traced_shape(dense).shape
    if reason := _why_host(router.settings_token, dense.device, batch, queries, keys, eager):
        dense.described = reason
    elif (mask := mask_builder.describe(reader, arguments)) is not None:
        _ops.mark_as_new(dense)
        # The compiler drops the one of these that no layer reads.
        parts, (left, right) = (mask.positions, mask.keep, mask.documents), mask.window
        ranges = _ops.mask_ranges(*parts, None, dense.shape[-1], left, right)
        dense.described = (left, right, *parts, _ops.read_mask(*parts), ranges)


def run(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, options: dict[str, Any], eager: bool
) -> Tensor | None:
    """Does the work of ``translation.run``, with None for the host. The op counts each of its runs."""
    sinks, is_lazy = options.get(translation.SINKS), isinstance(mask, LazyMask)
    described = getattr(mask, "described", None)
    if is_lazy:
        described = mask.window.left, mask.window.right, mask.positions, mask.keep, mask.documents
    if isinstance(described, str):
        return _leave(described)
    if described is None or not query.ndim == key.ndim == value.ndim == 4:
        return _leave("it has no mask" if mask is None else "its mask is dense")
    if reason := translation.why_unfit(module, query, key, value, options, eager):
        return _leave(reason)
    if mask.shape != (query.shape[0], 1, query.shape[2], key.shape[2]):
        return _leave("the mask was made for tensors of another shape")
    scale, dropout, softcap = translation.numbers(module, query, options, eager)
    if dropout or not scale > attention_op.SMALLEST_SCALE:
        return _leave("it has dropout, or a scale that is negative or all but zero")
    query, key, value = autocast(query, key, value)
    if reason := _why_not_these_tensors(query, key, value, sinks, mask):
        return _leave(reason)
    left, right, *parts = described[:5]
    # These are branches because a number from outside the graph may be symbolic.
    is_capped = True if softcap > 0 else False  # noqa: SIM210
    is_causal = True if right == 0 else False  # noqa: SIM210
    has_blocks = is_lazy and mask.blocks is not None
    is_packed = parts[1] is not None or parts[2] is not None
    flags = (
        left is not None,
        right is None,
        is_causal,
        is_packed,
        has_blocks,
        is_capped,
        eager,
    )
    sizes = *_ops.traced_shape(query).shape, *_ops.traced_shape(value).shape[1:]
    way = _way(router.settings_token, query.device, query.dtype, *sizes, *flags)
    if way not in (_UNCUT, _CUT):
        return _leave(way)
    if way == _CUT and eager and sinks is None and parts[1] is not None:
        return _leave(translation.BLIND)
    tensors = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    baseline, is_uncut = int(Baseline.UNFUSED if eager else Baseline.MASKED), way == _UNCUT
    if not is_lazy:
        given = *described[:5], described[6 if is_uncut else 5], is_uncut, baseline, __version__
        return _ops.masked_attention_unless_edited(*tensors, sinks, scale, softcap, mask, *given)
    from rocm_accel.adapters.transformers.attention.traced_ops import attend

    if is_uncut:
        summary = _ops.mask_ranges(*parts, mask.blocks, key.shape[2], left, right)
    else:
        summary = _ops.read_mask(*parts)
    return attend(
        *tensors, sinks, scale, softcap, Mask(Window(left, right), *parts), summary, is_uncut, baseline
    )


def _leave(reason: str) -> Any:
    count_trace(HOST, "attention", reason)


def _why_not_these_tensors(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, mask: Tensor
) -> str | None:
    if any(x is not None and type(x) not in _PLAIN for x in (query, key, value, sinks)):
        return "an argument is no plain tensor"
    if not query.dtype == key.dtype == value.dtype or mask.device != query.device:
        return "the tensors differ in dtype or device"
    if isinstance(mask, LazyMask):
        return None if mask.built is None else "the model may have edited the mask in place"
    if not _ops.if_new_and_unedited(mask).numel():
        return "its mask was made before a graph break, or the model may have edited it in place"
    return None


# These two run outside the trace. They take the settings' token only so that other settings trace anew.


@torch.compiler.assume_constant_result
def _why_host(
    settings_token: str, device: torch.device, batch: int, queries: int, keys: int, eager: bool
) -> str:
    if 0 in (batch, queries, keys):
        return "its sizes are not known while tracing"
    if torch_internals.are_functorch_transforms_active():
        return "a torch.func transform is active"
    reason = router.why_unrouted(device) or (not eager and why_no_gain(batch, queries, keys, device))
    return str(reason or translation.why_not_flash(eager) or "")


@torch.compiler.assume_constant_result
def _way(settings_token: str, device: torch.device, dtype: torch.dtype, *facts: Any) -> str:
    """Says whether the call goes uncut or cut, or else why it stays with the host."""
    batch, heads, queries, head_dim, key_heads, keys, value_dim = facts[:7]
    has_left, is_open, is_causal, is_packed, has_blocks, is_capped, eager = facts[7:]
    if reason := _why_host(settings_token, device, batch, queries, keys, eager):
        return reason
    window = Window(1 if has_left else None, None if is_open else 0 if is_causal else 1)

    def route(is_uncut: bool) -> router.Route:
        pattern = Pattern.of(window, queries == 1, queries == keys, is_uncut or is_packed)
        options = pattern, False, False, determinism(), is_capped, is_uncut
        kind = AttentionKind(device, dtype, head_dim, value_dim, heads != key_heads, *options)
        masked = Baseline.SMALL if is_small(batch, queries, keys, device, not is_uncut) else Baseline.MASKED
        request = router.Request(
            HOST, "attention", (kind,), Baseline.UNFUSED if eager else masked, batch * queries * keys
        )
        # The back ends make real tensors to ask torch about, which the tracing thread cannot.
        return on_fresh_thread(lambda: router.first_candidate(request))

    with contextlib.suppress(router.NoBackend):
        if (backend := route(is_uncut=True).backend) and backend.takes_uncut:
            return _UNCUT
    if (cut := route(is_uncut=False)).backend is None:
        return "; ".join(counts.as_texts(cut.reasons))
    return "only the triton back end takes its images or soft cap" if has_blocks or is_capped else _CUT

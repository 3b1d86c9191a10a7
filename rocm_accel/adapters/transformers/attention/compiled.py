"""Routing masked attention while ``torch.compile`` traces a model.

The host builds its dense mask as always, and we attach a description to it. Where attention then becomes our
op, nothing reads the dense mask, and the compiler drops it. Anywhere else the graph is the host's own.
"""

from __future__ import annotations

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
from rocm_accel.ops.shared.precision import autocast
from rocm_accel.routing import router
from rocm_accel.routing.op import Baseline
from rocm_accel.system import devices, torch_internals
from rocm_accel.system.threads import on_fresh_thread
from rocm_accel.version import __version__

#: Earlier compilers cannot follow an attribute that is set on a function or a tensor.
_OLDEST_TORCH = (2, 8)
_INTERNALS = ("FunctionalTensor", "has_data_mutation", "DispatchKey", "ExcludeDispatchKeyGuard", "version_of")
_IS_SUPPORTED = devices.torch_release() >= _OLDEST_TORCH and all(map(torch_internals.find, _INTERNALS))
_PLAIN = (Tensor, torch.nn.Parameter)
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
    padded = arguments.get("attention_mask") is not None
    if reason := _why_host(router.settings_token, dense.device, batch, queries, keys, padded, eager):
        dense.described = reason
    elif (mask := mask_builder.describe(reader, arguments)) is not None:
        _ops.mark_as_new(dense)
        on_cpu = _ops.read_mask(mask.positions, mask.keep, mask.documents)
        dense.described = (*mask.window, mask.positions, mask.keep, mask.documents, on_cpu)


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
    scale, dropout = translation.scale_and_dropout(module, query, options, eager)
    if dropout or not scale > attention_op.SMALLEST_SCALE:
        return _leave("it has dropout, or a scale that is negative or all but zero")
    query, key, value = autocast(query, key, value)
    if reason := _why_not_these_tensors(query, key, value, sinks, mask):
        return _leave(reason)
    left, right, *parts = described[:5]
    # This is a branch because a window from outside the graph may be symbolic.
    is_causal = True if right == 0 else False  # noqa: SIM210
    flags = left is not None, right is None, is_causal, parts[1] is not None, parts[2] is not None, eager
    sizes = *_ops.traced_shape(query).shape, *_ops.traced_shape(value).shape[1:]
    if reason := _why_no_backend(router.settings_token, query.device, query.dtype, *sizes, *flags):
        return _leave(reason)
    tensors = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    baseline = int(Baseline.UNFUSED if eager else Baseline.MASKED)
    if not is_lazy:
        return _ops.masked_attention_unless_edited(
            *tensors, sinks, scale, mask, *described, baseline, __version__
        )
    from rocm_accel.ops.attention.compiled import MASKED, MaskedCall

    fields: Any = *tensors, None, sinks, *parts, _ops.read_mask(*parts), scale, left, right, HOST, baseline
    return MASKED.run(MaskedCall(*fields))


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
    settings_token: str, device: torch.device, batch: int, queries: int, keys: int, padded: bool, eager: bool
) -> str:
    if 0 in (batch, queries, keys):
        return "its sizes are not known while tracing"
    if torch_internals.are_functorch_transforms_active():
        return "a torch.func transform is active"
    reason = router.why_unrouted(device) or why_no_gain(batch, queries, keys, device, padded, eager)
    return str(reason or translation.why_not_flash(eager) or "")


@torch.compiler.assume_constant_result
def _why_no_backend(settings_token: str, device: torch.device, dtype: torch.dtype, *facts: Any) -> str:
    batch, heads, queries, head_dim, key_heads, keys, value_dim = facts[:7]
    has_left, is_open, is_causal, padded, packed, eager = facts[7:]
    if reason := _why_host(settings_token, device, batch, queries, keys, padded, eager):
        return reason
    window = Window(1 if has_left else None, None if is_open else 0 if is_causal else 1)
    pattern = Pattern.of(window, queries == 1, queries == keys, padded or packed)
    kind = AttentionKind(
        device, dtype, head_dim, value_dim, heads != key_heads, pattern, False, False, determinism()
    )
    masked = Baseline.SMALL if is_small(batch, queries, keys, device, padded) else Baseline.MASKED
    baseline, size = Baseline.UNFUSED if eager else masked, batch * queries * keys
    request = router.Request(HOST, "attention", (kind,), baseline, size)
    # The back ends make real tensors to ask torch about, which the tracing thread cannot.
    return on_fresh_thread(lambda: router.why_no_candidate(request)) or ""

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
from rocm_accel.adapters.transformers.attention.lazy_mask import LazyMask
from rocm_accel.adapters.transformers.attention.mask_rules import MaskReader
from rocm_accel.adapters.transformers.attention.traced_choice import check_call, check_mask, take_reason
from rocm_accel.ops.attention import runner as attention_op
from rocm_accel.ops.shared.precision import autocast
from rocm_accel.routing import router
from rocm_accel.routing.op import Baseline
from rocm_accel.system import devices, torch_internals

#: Earlier compilers cannot follow an attribute that is set on a function or a tensor.
_OLDEST_TORCH = (2, 8)
_INTERNALS = ("comptime", "FakeTensor", "version_of", "DispatchKey", "ExcludeDispatchKeyGuard")
_IS_SUPPORTED = devices.torch_release() >= _OLDEST_TORCH and all(map(torch_internals.find, _INTERNALS))
_comptime = torch_internals.find("comptime")


def is_tracing() -> bool:
    return _IS_SUPPORTED and torch.compiler.is_dynamo_compiling() and _are_ops_ready()


@torch.compiler.assume_constant_result
def _are_ops_ready() -> bool:
    """Runs outside the trace, where older compilers would always claim to be exporting."""
    # An exported program has to run without us.
    if torch.compiler.is_exporting():
        return False
    # Registering ops takes longer than all the rest of enable().
    from rocm_accel.ops.attention import compiled  # noqa: F401

    return True


def attach_description(dense: Any, reader: MaskReader, arguments: dict[str, Any], eager: bool) -> None:
    """Or the reason why the host keeps attention: an unused description would cost guards and a transfer."""
    if dense is None:
        return
    if reason := _why_not_described(dense, (arguments.get("attention_mask") is not None, eager)):
        dense.described = reason
    elif (mask := mask_builder.describe(reader, arguments)) is not None:
        on_cpu = torch.ops.rocm_accel.read_mask(mask.positions, mask.keep, mask.documents)
        dense.described = (*mask.window, mask.positions, mask.keep, mask.documents, on_cpu)


def run(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, options: dict[str, Any], eager: bool
) -> Tensor | None:
    """As ``translation.run``. The op counts its own calls, each time that it runs."""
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
    left, right, positions, keep, documents = described[:5]
    # A branch, because a window from outside the graph may be symbolic.
    is_causal = True if right == 0 else False  # noqa: SIM210
    flags = (left is not None, right is None, is_causal, keep is not None, documents is not None, eager)
    if reason := _why_not_taken(query, key, value, sinks, mask, flags):
        return _leave(reason)
    on_cpu = torch.ops.rocm_accel.read_mask(positions, keep, documents) if is_lazy else described[5]
    query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    baseline = int(Baseline.UNFUSED if eager else Baseline.MASKED)
    from rocm_accel.ops.attention.compiled import MASKED, MaskedCall

    tensors = query, key, value, None, sinks, positions, keep, documents, on_cpu
    return MASKED.run(MaskedCall(*tensors, scale, left, right, HOST, baseline))


def _leave(reason: str) -> Any:
    count_trace(HOST, "attention", reason)


def _why_not_described(mask: Tensor, flags: tuple[bool, ...]) -> str:
    _comptime(check_mask)
    # The settings are an argument only so that other settings trace anew.
    return take_reason(router.settings_token)


def _why_not_taken(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, mask: Tensor, flags: tuple[bool, ...]
) -> str:
    _comptime(check_call)
    return take_reason(router.settings_token)

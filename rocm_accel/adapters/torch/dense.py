"""SDPA on dense tensors, with any number of batch axes and any mask."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from rocm_accel.adapters.torch import HOST
from rocm_accel.adapters.torch.arguments import MISFIT, Sdpa, leave
from rocm_accel.ops.attention import dense_masks, runner
from rocm_accel.ops.attention.api import expanded_bias
from rocm_accel.ops.attention.bias import distinct, why_degenerate
from rocm_accel.ops.attention.call import FULL, AttentionCall, Uncut
from rocm_accel.ops.attention.masking import GivenMasking, dense_masking, uncut_schedule
from rocm_accel.routing import router
from rocm_accel.routing.op import Baseline
from rocm_accel.routing.router import Route
from rocm_accel.system import devices

#: Below these sizes the math kernel is done before our Python is. Reading a mask waits for the GPU too.
_LEAST_ELEMENTS, _LEAST_WITH_A_MASK = 2**24, 2**26


def why_unfit(call: Sdpa) -> str | None:
    query, key, value, mask = call[:4]
    if any(x is not None and (x.is_nested or not x.numel()) for x in call[:4]):
        return MISFIT
    fits = (
        call.dtypes_fit()
        and query.ndim == key.ndim >= 2 + call.enable_gqa
        and key.shape[:-1] == value.shape[:-1]
        and key.shape[-1] == query.shape[-1]
        and (query.ndim == 2 or call.heads_fit(query.shape[-3], key.shape[-3]))
        and all(1 in pair or pair[0] == pair[1] for pair in zip(query.shape[:-3], key.shape, strict=False))
    )
    if not fits:
        return MISFIT
    if mask is None:
        return None
    scores = (*_batch_of(call), *query.shape[-3:-1], key.shape[-2])
    mask_fits = (
        not call.is_causal
        and mask.dtype in (torch.bool, torch.float32, query.dtype)
        and 2 <= mask.ndim <= len(scores)
        and all(have in (1, need) for have, need in zip(mask.shape[::-1], scores[::-1], strict=False))
    )
    return None if mask_fits else "the mask comes with is_causal, or has an unusual shape or dtype"


def run(call: Sdpa, stock: SDPBackend) -> Tensor | None:
    """``stock`` is the kernel that torch would run."""
    if _is_small(call):
        return leave("the call is too small to gain")
    is_recorded = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in call[:4])
    # The math kernel saves none of its inputs, so callers may edit them, or make them in inference mode.
    must_copy = is_recorded and stock == SDPBackend.MATH
    batch, mask = _batch_of(call), call.attn_mask
    tensors = [x.clone(memory_format=torch.contiguous_format) if must_copy else x for x in call[:3]]
    whole = call.on(*[_with_one_batch_axis(x, batch).transpose(1, 2) for x in tensors])
    baseline = Baseline.FUSED if mask is None else Baseline.MASKED
    baseline = Baseline.UNFUSED if stock == SDPBackend.MATH else baseline
    if mask is None:
        masking = dense_masking(whole.query.shape[1], whole.key.shape[1], 0, whole.window)
        out = runner.run(HOST, whole, masking, None, baseline)
    else:
        out = _run_masked(whole, _with_one_batch_axis(mask, batch), baseline, must_copy)
    if isinstance(out, Route):
        return None
    shape = (*batch, *call.query.shape[-3:-1], out.shape[-1])
    return _laid_out(out.transpose(1, 2).view(shape), call.query, stock)


def _batch_of(call: Sdpa) -> Sequence[int]:
    return tuple(map(max, call.query.shape[:-3], call.key.shape[:-3]))


def _with_one_batch_axis(tensor: Tensor, batch: Sequence[int]) -> Tensor:
    if tensor.ndim == 4 and (tensor.shape[0],) == batch:
        return tensor
    inner = (1, *tensor.shape)[-3:]
    return tensor.expand(*batch, *inner).reshape(-1, *inner)


def _is_small(call: Sdpa) -> bool:
    if call.query.is_cpu or "attention" in router.settings().named:
        return False
    # The math kernel makes the scores, and a copy of the keys for each query head.
    heads = math.prod(_batch_of(call)) * call.query.shape[-3:-2].numel()
    elements = heads * call.key.shape[-2] * (call.query.shape[-2] + call.key.shape[-1])
    return elements < (_LEAST_ELEMENTS if call.attn_mask is None else _LEAST_WITH_A_MASK)


def _run_masked(whole: AttentionCall, mask: Tensor, baseline: Baseline, must_copy: bool) -> Tensor | Route:
    query, queries, keys = whole.query, whole.query.shape[1], whole.key.shape[1]
    if devices.is_capturing(mask.device):
        return router.leave_or_raise(HOST, "attention", "a mask cannot be read during graph capture")
    uncut = uncut_schedule(queries, keys, FULL, Uncut())
    is_learned = mask.requires_grad and torch.is_grad_enabled()
    takes_ranges = not is_learned and runner.find_uncut(HOST, whole, uncut, baseline)
    if takes_ranges and (ranges := dense_masks.as_ranges(mask, queries, keys)) is not None:
        masking = GivenMasking(uncut, "only the triton back end takes ranges", ranges)
        return runner.run(HOST, whole, masking, None, baseline)
    if (bias := dense_masks.as_bias(mask, query.dtype)) is None:
        return router.leave_or_raise(HOST, "attention", f"{query.dtype} cannot hold the mask's values")
    if must_copy:
        bias = (bias if is_learned else distinct(bias)).clone()
    bias = expanded_bias(bias, query, whole.key, has_sinks=False)
    if reason := why_degenerate(bias, FULL, True):
        return router.leave_or_raise(HOST, "attention", reason)
    return runner.run(HOST, whole._replace(bias=bias), dense_masking(queries, keys, 0, FULL), None, baseline)


def _laid_out(out: Tensor, query: Tensor, stock: SDPBackend) -> Tensor:
    """Callers ``view`` and edit the result, so it has the strides of torch's, and is no view itself."""
    if stock == SDPBackend.MATH:
        return out.clone(memory_format=torch.contiguous_format)
    order = [0, 2, 1, 3]
    if stock != SDPBackend.EFFICIENT_ATTENTION or out.ndim != len(order):
        strides = torch.empty_like(query, device="meta").stride()
        order = sorted(range(out.ndim), key=lambda axis: -strides[axis])
    return torch.empty_permuted(out.shape, order, dtype=out.dtype, device=out.device).copy_(out)

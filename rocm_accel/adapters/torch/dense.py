"""SDPA on dense tensors, with any number of batch axes and any mask."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from rocm_accel.adapters.torch import HOST
from rocm_accel.adapters.torch.arguments import MISFIT, Sdpa, leave
from rocm_accel.ops.attention import dense_masks, runner
from rocm_accel.ops.attention.api import expanded_bias
from rocm_accel.ops.attention.bias import why_degenerate
from rocm_accel.ops.attention.call import FULL, AttentionCall, Uncut
from rocm_accel.ops.attention.masking import GivenMasking, dense_masking, uncut_schedule
from rocm_accel.routing import router
from rocm_accel.routing.op import Baseline
from rocm_accel.routing.router import Route
from rocm_accel.system import devices

#: A mask is read with a wait for the GPU, which takes longer than the math kernel needs for fewer scores.
_LEAST_MASKED_SCORES = 2**24


def why_unfit(call: Sdpa) -> str | None:
    query, key, value, mask = call[:4]
    if any(x is not None and (x.is_nested or x.layout != torch.strided or not x.numel()) for x in call[:4]):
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
    batch, mask = _batch_of(call), call.attn_mask
    whole = call.on(*[_with_one_batch_axis(x, batch).transpose(1, 2) for x in call[:3]])
    baseline = Baseline.FUSED if mask is None else Baseline.MASKED
    baseline = Baseline.UNFUSED if stock == SDPBackend.MATH else baseline
    if mask is None:
        masking = dense_masking(whole.query.shape[1], whole.key.shape[1], 0, whole.window)
        out = runner.run(HOST, whole, masking, None, baseline)
    elif _is_small(whole):
        return leave("the call is too small to gain from reading its mask")
    else:
        out = _run_masked(whole, _with_one_batch_axis(mask, batch), baseline)
    if isinstance(out, Route):
        return None
    shape = (*batch, *call.query.shape[-3:-1], out.shape[-1])
    return _laid_out(out.transpose(1, 2), call.query, stock).view(shape)


def _batch_of(call: Sdpa) -> Sequence[int]:
    return tuple(map(max, call.query.shape[:-3], call.key.shape[:-3]))


def _with_one_batch_axis(tensor: Tensor, batch: Sequence[int]) -> Tensor:
    if tensor.ndim == 4 and (tensor.shape[0],) == batch:
        return tensor
    inner = (1, *tensor.shape)[-3:]
    return tensor.expand(*batch, *inner).reshape(-1, *inner)


def _is_small(whole: AttentionCall) -> bool:
    if whole.query.is_cpu or "attention" in router.settings().named:
        return False
    return whole.size() * whole.query.shape[2] < _LEAST_MASKED_SCORES


def _run_masked(whole: AttentionCall, mask: Tensor, baseline: Baseline) -> Tensor | Route:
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
    bias = expanded_bias(bias, query, whole.key, has_sinks=False)
    if reason := why_degenerate(bias, FULL, True):
        return router.leave_or_raise(HOST, "attention", reason)
    return runner.run(HOST, whole._replace(bias=bias), dense_masking(queries, keys, 0, FULL), None, baseline)


def _laid_out(out: Tensor, query: Tensor, stock: SDPBackend) -> Tensor:
    """Callers ``view`` the result, so it needs the strides that torch's kernel gives."""
    if stock == SDPBackend.MATH:
        # The math kernel's backward does not read its result, so an edit through .data must not reach ours.
        return out.clone(memory_format=torch.contiguous_format)
    if stock == SDPBackend.EFFICIENT_ATTENTION:
        return out.transpose(1, 2).contiguous().transpose(1, 2)
    strides = torch.empty_like(query, device="meta").stride()
    order = sorted(range(4), key=lambda axis: -strides[axis])
    return out.permute(order).contiguous().permute([order.index(axis) for axis in range(4)])

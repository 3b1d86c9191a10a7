"""TE's two RoPE functions in neutral terms."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor

from rocm_accel.adapters import aiter_switch
from rocm_accel.adapters.patching import Patches
from rocm_accel.adapters.rope_function import Translation, route_apply
from rocm_accel.adapters.signature import Arguments, Signature
from rocm_accel.adapters.transformer_engine.locations import HOST, home_of
from rocm_accel.ops.rope.call import LAYOUT_AXES, RopeCall, RopeForm
from rocm_accel.routing import router
from rocm_accel.routing.op import Baseline
from rocm_accel.routing.router import Route

_INDEX_DTYPES = (torch.int32, torch.int64)
#: From this many elements, our quicker kernel makes up for its slower launch.
_BREAK_EVEN = {"cuda": 2**24}


def patch(entry: ModuleType, patches: Patches) -> None:
    module = home_of("FusedRoPEFunc")
    function = module.FusedRoPEFunc
    has_aiter = getattr(function, "has_aiter_rope", None)
    if has_aiter is not None:
        patches.note("this fork has its own AITER RoPE, and keeps the calls that it sends there")
    signature = Signature(
        function.forward,
        "FusedRoPEFunc.forward",
        ("t", "freqs", "tensor_format", "cu_seqlens", "cp_size", "cp_rank"),
        ("start_positions", "interleaved"),
    )
    route_apply(HOST, module, "FusedRoPEFunc", signature, functools.partial(_single, has_aiter), patches)
    if hasattr(module, "FusedQKVRoPEFunc"):
        signature = Signature(
            module.FusedQKVRoPEFunc.forward,
            "FusedQKVRoPEFunc.forward",
            ("qkv", "q_freqs", "k_freqs", "qkv_split_arg_list", "tensor_format", "cp_size", "cp_rank"),
            ("start_positions", "interleaved"),
        )
        route_apply(HOST, module, "FusedQKVRoPEFunc", signature, _query_key_value, patches)


def _single(fork_has_aiter: Callable[[], bool] | None, arguments: Arguments) -> Translation | Route:
    t, freqs = arguments["t"], arguments["freqs"]
    if "start_positions" not in arguments and arguments["tensor_format"] != "thd":
        # TE 2.2 applies context parallelism to packed sequences only.
        arguments.update(cp_size=1, cp_rank=0)
    order = aiter_switch.order_for(HOST, t, freqs, arguments["cu_seqlens"], arguments.get("start_positions"))
    if isinstance(order, Route):
        return order
    if isinstance(call := translate(t, freqs, arguments), Route):
        return call
    if (
        fork_has_aiter is not None
        and call.form == RopeForm("sbhd", call.form.width)
        and call.offsets is None
        and "rope" not in router.settings().named
        and fork_has_aiter()
    ):
        return router.leave(HOST, "rope", "the fork sends this call to AITER itself")
    # TE's kernel is slow on packed sequences at any size, and older ones ignore offsets in the backward.
    is_plain = call.cu_seqlens is None and call.offsets is None
    is_small = is_plain and t.numel() < _BREAK_EVEN.get(t.device.type, 0)
    return _checked(Translation([call], order, baseline=Baseline.SMALL if is_small else Baseline.FUSED))


def _query_key_value(arguments: Arguments) -> Translation | Route:
    qkv, q_freqs, k_freqs = arguments["qkv"], arguments["q_freqs"], arguments["k_freqs"]
    order = aiter_switch.order_for(HOST, qkv, q_freqs, k_freqs, arguments.get("start_positions"))
    if isinstance(order, Route):
        return order
    sizes = list(arguments["qkv_split_arg_list"])
    if (
        qkv.ndim != 4
        or len(sizes) != 3
        or sum(sizes) != qkv.shape[3]
        or min(sizes) < 1
        or sizes[1] != sizes[2]
        or sizes[0] % sizes[1]
    ):
        return router.leave_or_raise(
            HOST, "rope", "qkv_split_arg_list does not cut qkv into heads of one size"
        )
    q, k, v = qkv.split(sizes, dim=3)
    q = q.unflatten(3, (-1, sizes[1]))
    if isinstance(key_call := translate(k, k_freqs, arguments), Route):
        return key_call
    if arguments["tensor_format"] == "sbhd":
        # The query heads have no common stride. With each group as a row of the batch they need no copy.
        rows = q.flatten(1, 2)
        if key_call.offsets is not None:
            arguments["start_positions"] = key_call.offsets.repeat_interleave(qkv.shape[2])
    else:
        rows = q.flatten(2, 3)
    if isinstance(query_call := translate(rows, q_freqs, arguments), Route):
        return query_call

    def finish(results: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        query = results[0].view(*qkv.shape[:2], -1, sizes[1])
        return query, results[1], v.clone(memory_format=torch.contiguous_format)

    return _checked(Translation([query_call, key_call], order, finish))


def _checked(translation: Translation) -> Translation:
    if translation.order:
        aiter_switch.require_aiter(HOST, translation.calls)
    return translation


def translate(t: Tensor, freqs: Tensor, arguments: Arguments) -> RopeCall | Route:
    """Gives the op's call, or the route to TE's own code."""
    layout, offsets = arguments["tensor_format"], arguments.get("start_positions")
    bounds = arguments.get("cu_seqlens") if layout == "thd" else None
    cp_size, cp_rank = arguments["cp_size"], arguments["cp_rank"]
    if reason := _why_malformed(t, freqs, layout, bounds, offsets, cp_size, cp_rank):
        return router.leave_or_raise(HOST, "rope", reason)
    if not t.numel():
        return router.leave(HOST, "rope", "there is nothing to compute")
    if offsets is not None:
        offsets = offsets[: _sequences(t, layout, bounds)].contiguous()
    # TE gives the angles no gradient.
    angles = (freqs.detach() if freqs.requires_grad else freqs).squeeze((1, 2)).float()
    interleaved = bool(arguments.get("interleaved"))
    form = RopeForm(layout, freqs.shape[3], interleaved, interleaved, cp_size=cp_size, cp_rank=cp_rank)
    bounds = None if bounds is None else bounds.contiguous()
    return RopeCall.of((t,), angles, None, form, t.dtype, tuple(range(t.ndim)), bounds, offsets)


def _why_malformed(
    t: Tensor,
    freqs: Tensor,
    layout: str,
    bounds: Tensor | None,
    offsets: Tensor | None,
    cp_size: int,
    cp_rank: int,
) -> str | None:
    if layout not in ("sbhd", "bshd", "thd") or t.ndim != len(layout):
        return f"the tensor has {t.ndim} axes, and tensor_format is {layout!r}"
    if freqs.ndim != 4 or freqs.shape[1:3] != (1, 1) or not freqs.numel():
        return "freqs is not [positions, 1, 1, channels]"
    if freqs.shape[3] % 2 or freqs.shape[3] > t.shape[-1]:
        return f"freqs rotates {freqs.shape[3]} channels, which is odd or more than {t.shape[-1]}"
    if not 0 <= cp_rank < cp_size:
        return f"cp_rank is {cp_rank}, and cp_size is {cp_size}"
    for name, indices in (("cu_seqlens", bounds), ("start_positions", offsets)):
        if indices is not None and (indices.ndim != 1 or indices.dtype not in _INDEX_DTYPES):
            return f"{name} is not a vector of integers"
    if any(x is not None and x.device != t.device for x in (freqs, bounds, offsets)):
        return "the tensors are on different devices"
    if layout == "thd":
        if bounds is None or len(bounds) < 2:
            return "cu_seqlens bounds no sequence"
    elif (length := t.shape[LAYOUT_AXES[layout][1]]) * cp_size > freqs.shape[0]:
        return "freqs has fewer positions than the sequence"
    elif cp_size > 1 and length % 2:
        return "context parallelism needs an even length"
    if offsets is not None and len(offsets) < _sequences(t, layout, bounds):
        return "start_positions has fewer entries than there are sequences"
    return None


def _sequences(t: Tensor, layout: str, bounds: Tensor | None) -> int:
    return t.shape[layout.index("b")] if bounds is None else len(bounds) - 1

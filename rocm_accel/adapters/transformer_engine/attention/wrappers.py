"""Wrapping TE's attention: its layer, its selector and its two kernel calls."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Hashable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from rocm_accel.adapters.base import Unsupported, require_parameters
from rocm_accel.adapters.guards import is_compiling, route_to_host
from rocm_accel.adapters.patching import Patches, Slot
from rocm_accel.adapters.signature import Arguments, Signature
from rocm_accel.adapters.transformer_engine.attention import random_stream, repeated
from rocm_accel.adapters.transformer_engine.attention.kernel_call import (
    KernelCall,
    describe,
    why_untranslatable,
)
from rocm_accel.adapters.transformer_engine.attention.layer_inputs import UNREADABLE, LayerInputs, note_layer
from rocm_accel.adapters.transformer_engine.attention.options import Heads, Masking, has_packed_statistics
from rocm_accel.adapters.transformer_engine.attention.selection import Selection, why_not_deterministic
from rocm_accel.adapters.transformer_engine.locations import HOST, holders_of, home_of
from rocm_accel.ops.attention.backends.unfused import UNFUSED
from rocm_accel.routing import router
from rocm_accel.routing.op import Baseline
from rocm_accel.routing.router import Route
from rocm_accel.running.contexts import foreign_mode
from rocm_accel.running.plain_gradients import plain_gradients
from rocm_accel.system import devices

_SHARED = (
    *("max_seqlen_q", "max_seqlen_kv", "cu_seqlens_q", "cu_seqlens_kv", "q", "k", "v"),
    *("fused_attention_backend", "cu_seqlens_q_padded", "cu_seqlens_kv_padded", "attn_scale", "dropout"),
    *("qkv_layout", "attn_bias_type", "attn_mask_type", "window_size"),
)
_SHARED_OPTIONS = (
    *("fake_dtype", "fast_zero_fill", "o_format", "softmax_type", "bottom_right_diagonal", "cuda_graph"),
    *("s_quantizer", "qkv_scale_inv_format"),
)
#: For each kernel call, the parameters that every version has, and those that some have.
_PARAMETERS = {
    "fused_attn_fwd": (
        ("attn_bias",),
        (
            "is_training",
            "page_table_k",
            "page_table_v",
            "o_quantizer",
            "rng_gen",
            "softmax_offset",
            "return_max_logit",
        ),
    ),
    "fused_attn_bwd": (
        ("o", "d_o", "aux_ctx_tensors", "deterministic"),
        ("dqkv_dtype", "dp_quantizer", "dqkv_quantizer", "do_format", "dqkv_layout", "do_scale_inv_format"),
    ),
}

#: TE hands its backward no context. So the kinds of call whose forward we ran are kept, with the settings
#: of that time, and whether they were rescued. Either side's backward is right for either's statistics, so
#: a kind that both sides run may go to ours. A new ``enable()`` must not lose them before their backward.
_served: dict[Hashable, tuple[object, bool]] = {}


def patch(entry: ModuleType, patches: Patches) -> None:
    selector = Slot(home_of("get_attention_backend"), "get_attention_backend")
    require_parameters(selector.get(), selector.name, "attention_params")
    layer = Slot(home_of("_attention_backends").DotProductAttention, "forward")
    layer_parameters = list(inspect.signature(layer.get()).parameters)
    if missing := [name for name in LayerInputs._fields if name not in layer_parameters]:
        raise Unsupported(f"DotProductAttention.forward takes no {missing[0]}")

    module = home_of("fused_attn_fwd")
    signatures = {
        name: Signature(getattr(module, name, None), name, (*_SHARED, *needed), (*_SHARED_OPTIONS, *optional))
        for name, (needed, optional) in _PARAMETERS.items()
    }
    selection = Selection([name for signature in signatures.values() for name in signature.unknown])
    for (name, signature), serve in zip(signatures.items(), (_forward, _backward), strict=True):
        wrap = functools.partial(_wrap_kernel, signature, functools.partial(serve, selection), patches)
        for holder in holders_of(name):
            patches.wrap(Slot(holder, name), wrap)
    patches.wrap(selector, functools.partial(_wrap_selector, selection, patches))
    positions = {name: layer_parameters.index(name) for name in LayerInputs._fields}
    patches.wrap(layer, functools.partial(_wrap_layer, selection, positions, patches))
    selection.forget()
    patches.on_restore(selection.forget)


def _wrap_kernel(
    signature: Signature,
    serve: Callable[[Arguments | str], Any],
    patches: Patches,
    original: Callable[..., Any],
) -> Callable[..., Any]:
    def routed_kernel(*args: Any, **kwargs: Any) -> Any:
        is_ours = patches.active and not is_compiling(HOST, "attention")
        result = serve(signature.bind(args, kwargs)) if is_ours else None
        return original(*args, **kwargs) if result is None or isinstance(result, Route) else result

    return routed_kernel


def _wrap_selector(
    selection: Selection, patches: Patches, original: Callable[..., Any]
) -> Callable[..., Any]:
    def steered_selector(attention_params: Any = None, *args: Any, **kwargs: Any) -> Any:
        answer = original(attention_params, *args, **kwargs)
        if not patches.active or args or kwargs or is_compiling(HOST, "attention"):
            return answer
        return selection.revise(attention_params, answer)

    return steered_selector


def _wrap_layer(
    selection: Selection,
    positions: dict[str, int],
    patches: Patches,
    original: Callable[..., Any],
) -> Callable[..., Any]:
    def watched_forward(*args: Any, **kwargs: Any) -> Any:
        if not patches.active or torch.compiler.is_compiling():
            return original(*args, **kwargs)
        inputs = LayerInputs(
            *(args[at] if len(args) > at else kwargs.get(name) for name, at in positions.items())
        )
        note_layer(args[0])
        selection.enter_layer(inputs)
        result, selection.has_rescued = None, False
        try:
            result = original(*args, **kwargs)
        finally:
            selection.leave_layer(has_run=result is not None)
        # The fused path's backward reads the output. The unfused one's does not, so callers may edit it.
        return result.clone() if selection.has_rescued and result.requires_grad else result

    return watched_forward


def _forward(selection: Selection, arguments: Arguments | str) -> Any:
    """Return TE's result, or a ``Route`` for TE's own kernel."""
    if isinstance(arguments, str):
        return router.leave_or_raise(HOST, "attention", arguments)
    if _is_fp8(arguments):
        return router.leave(HOST, "attention", "FP8 attention stays TE's")
    heads, masking = describe(arguments)
    verdict = selection.verdict(heads, masking)
    kind, settings = _kind(arguments, heads, masking), router.settings()
    result = _run_forward(arguments, heads, masking, verdict)
    served_under, was_rescued = _served.get(kind, (None, False))
    if not isinstance(result, Route):
        _served[kind] = settings, verdict is True or was_rescued
        selection.has_rescued = verdict is True
        return result
    if served_under is not settings:
        _served.pop(kind, None)
    return result


def _run_forward(arguments: Arguments, heads: Heads, masking: Masking, verdict: bool | str) -> Any:
    q, rescued = arguments["q"], verdict is True
    bias = None if masking.bias_type == "no_bias" else arguments["attn_bias"]
    offset = None if masking.softmax_type == "vanilla" else arguments["softmax_offset"]
    baseline = Baseline.UNFUSED if rescued else Baseline.FUSED
    known = repeated.find(key := repeated.key_of(arguments, masking, baseline))
    reason = None if known else why_untranslatable(arguments, heads, masking)
    if not rescued:
        if route := route_to_host(HOST, "attention", (q, arguments["k"], arguments["v"], bias, offset)):
            return route
        if "attention" not in router.settings().named:
            return router.leave(HOST, "attention", "TE runs this call on its own fused kernel")
        veto = verdict if isinstance(verdict, str) else None
        reason = reason or veto or _why_not_interchangeable(heads, q.device)
    if (bias is None and masking.bias_type != "no_bias") or (
        offset is None and masking.softmax_type != "vanilla"
    ):
        reason = reason or "the bias or the softmax offset is missing"
    if reason:
        return router.leave_or_raise(HOST, "attention", reason)

    if known:
        known.route.count()
        with torch.no_grad():
            out, statistics = known.forward(arguments)
    else:
        call = KernelCall(arguments, heads, masking, bias, offset)
        if (route := _choose(call, baseline, masking.padded and devices.is_capturing(q.device))) is None:
            return router.leave_or_raise(HOST, "attention", UNREADABLE)
        if route.backend is None and not rescued:
            return route
        repeated.learn(key, route, call)
        with torch.no_grad():
            out, statistics = call.forward(route.backend or UNFUSED)
    random_state = random_stream.unused(q.device) if rescued else random_stream.draw(arguments)
    return out, [statistics, random_state, *(x for x in (bias, offset) if x is not None)]


def _choose(call: KernelCall, baseline: Baseline, are_lengths_unreadable: bool) -> Route | None:
    if route := call.find_uncut(baseline):
        return route.count()
    if are_lengths_unreadable:
        return None
    if outlines := call.cut():
        return router.choose(HOST, "attention", outlines, baseline)
    return router.leave(HOST, "attention", "no query sees a key")


def _backward(selection: Selection, arguments: Arguments | str) -> Any:
    """Return TE's result, or None for TE's own kernel."""
    if isinstance(arguments, str) or not _served or _is_fp8(arguments):
        return None
    heads, masking = describe(arguments)
    served = _served.get(_kind(arguments, heads, masking))
    if served is None:
        return None
    rescued, is_seen = served[1], foreign_mode()
    baseline = Baseline.UNFUSED if rescued else Baseline.FUSED
    known = repeated.find(key := repeated.key_of(arguments, masking, baseline))
    if not known and why_untranslatable(arguments, heads, masking):
        return None
    is_differentiated = rescued and torch.is_grad_enabled()
    if is_differentiated and selection.has_rescued_in_steps(heads):
        raise RuntimeError("rocm_accel: TE's context parallelism has no second derivative")
    statistics, _, *extras = arguments["aux_ctx_tensors"]
    if not rescued and why_not_deterministic(arguments["deterministic"]):
        return None
    if statistics.ndim != len(heads.format):
        return None
    layout, count = arguments.get("dqkv_layout") or arguments["qkv_layout"], 4 + ("softmax_type" in arguments)
    if known and not (is_differentiated or is_seen):
        with torch.no_grad():
            return known.backward(arguments, statistics, layout)[:count]
    bias = None if masking.bias_type == "no_bias" else extras[0]
    offset = None if masking.softmax_type == "vanilla" else extras[-1]

    def call_on(q: Tensor, k: Tensor, v: Tensor, *extras: Tensor | None) -> KernelCall:
        return KernelCall({**arguments, "q": q, "k": k, "v": v}, heads, masking, *extras)

    inputs: list[Any] = [arguments["q"], arguments["k"], arguments["v"], bias, offset]
    call = call_on(*inputs)
    route = None if is_differentiated or is_seen else call.find_uncut(baseline)
    if route is None and masking.padded and devices.is_capturing(inputs[0].device):
        return None
    outlines = [] if route else call.cut()
    if is_differentiated and outlines:
        # These gradients lie apart: TE would join views of one buffer behind autograd's back.
        grads = call.for_each_launch(arguments["d_o"])
        wanted = tuple(x is not None for x in inputs)
        gradients = plain_gradients(lambda *own: call_on(*own).plain_outputs(), inputs, grads, wanted)
    else:
        if outlines and not is_seen:
            route = router.find(HOST, "attention", outlines, baseline)
        if route:
            repeated.learn(key, route, call)
        backend: Any = route and route.backend
        if backend is None and not rescued:
            return None
        with torch.no_grad():
            gradients = call.backward(
                backend or UNFUSED, arguments["o"], statistics, arguments["d_o"], layout
            )
    return gradients[:count]


def _is_fp8(arguments: Arguments) -> bool:
    quantizers = ("s_quantizer", "o_quantizer", "dp_quantizer", "dqkv_quantizer")
    return any(arguments.get(name) is not None for name in quantizers) or hasattr(
        arguments["q"], "_fp8_dtype"
    )


def _kind(arguments: Arguments, heads: Heads, masking: Masking) -> Hashable:
    """Gives what both directions see alike."""
    return heads, masking, arguments["dropout"], arguments["q"].shape[:-2] == arguments["k"].shape[:-2]


def _why_not_interchangeable(heads: Heads, device: torch.device) -> str | None:
    """Says why we could not stand in for TE's kernel without a trace."""
    if heads.format == "thd" and not has_packed_statistics():
        return "TE pads the statistics of thd calls on this GPU"
    if devices.is_capturing(device):
        return "TE's random stream cannot be followed during graph capture"
    return None

"""Translating the arguments of a transformers attention function into the op's call."""

from __future__ import annotations

import math
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rocm_accel.adapters.guards import route_to_host
from rocm_accel.adapters.probing.definitions import WatchedFunction
from rocm_accel.adapters.transformers import HOST
from rocm_accel.adapters.transformers.attention.break_even import is_small, why_no_gain
from rocm_accel.adapters.transformers.attention.lazy_mask import LazyMask
from rocm_accel.adapters.transformers.attention.loading import EAGER_MODELS
from rocm_accel.adapters.transformers.attention.packing import leak_check
from rocm_accel.adapters.transformers.unserved import TO_FLASH
from rocm_accel.ops.attention import runner
from rocm_accel.ops.attention.call import CAUSAL, FULL, AttentionCall, Uncut
from rocm_accel.ops.attention.mask import TensorMasking
from rocm_accel.ops.attention.masking import Masking, dense_masking, uncut_schedule
from rocm_accel.ops.attention.schedules import Schedule
from rocm_accel.ops.shared.precision import autocast
from rocm_accel.routing import router
from rocm_accel.routing.op import Baseline
from rocm_accel.routing.router import Route
from rocm_accel.running import contexts
from rocm_accel.running.binding import Run
from rocm_accel.system import devices
from rocm_accel.system.torch_internals import native_sdpa

#: We honour these options, or they cannot change the result: the mask already holds the
#: window and the documents, and the rest are meant for other layers.
_KNOWN_OPTIONS = {
    *("dropout", "scaling", "is_causal", "output_attentions"),
    *("sliding_window", "position_ids", "cache_position", "seq_idx", "deterministic"),
    *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"),
    *("use_cache", "return_dict", "output_hidden_states", "output_router_logits", "logits_to_keep"),
    *("labels", "shift_labels", "num_items_in_batch", "token_type_ids", "mm_token_type_ids"),
    # Liger's loss takes these.
    *("accum_dtype", "return_predicted_tokens", "return_token_accuracy", "use_token_scaling"),
}
SINKS = "s_aux"
#: It takes a call's route, its bound back end and ranges, and whether the host would run it unfused.
Learn = Callable[[Route, Run | None, Tensor | None, bool], object]
BLIND = "it has padding and no sinks, which in eager attention needs the triton back end and 16-bit tensors"
_DENSE = "the mask is dense: a 4D attention_mask, or one that the model builds itself"
_PASS_2D = "pass a 2D attention_mask; for packed documents, position_ids that restart and use_cache=False"


def run(
    watched: WatchedFunction,
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any,
    options: dict[str, Any],
    eager: bool,
    learn: Learn | None,
) -> Tensor | Route:
    """Return the [batch, queries, heads, channels] output, or the route to the host's own code."""
    sinks = options.get(SINKS)
    if route := route_to_host(HOST, "attention", (query, key, value, sinks)):
        return route
    if not query.ndim == key.ndim == value.ndim == 4:
        return decline(module, "the tensors are not [batch, heads, length, channels]")
    batch, _, queries, _ = query.shape
    is_unpadded = type(mask) is LazyMask and mask.shared.is_unpadded
    if queries > 1 and not is_unpadded:
        leak_check.in_attention(query, key, mask, options)
    is_dense = mask is not None and type(mask) is not LazyMask and not eager
    if is_dense and (reason := why_no_gain(batch, queries, key.shape[2], query.device)):
        return router.leave(HOST, "attention", reason, is_stable=True)
    if reason := why_not_flash(eager):
        return router.leave(HOST, "attention", reason)
    if reason := why_unfit(module, query, key, value, options, eager):
        return decline(module, reason)
    if reason := watched.obstacle():
        return decline(module, f"the attention function is not the stock one: {reason}")
    if isinstance(masking := _masking(module, query, key, mask, options, eager), Route):
        return masking

    query, key, value = autocast(query, key, value)
    if not query.dtype == key.dtype == value.dtype:
        return decline(module, "query, key and value differ in dtype")
    scale, dropout, softcap = numbers(module, query, options, eager)
    tensors = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    whole = AttentionCall(*tensors, scale, dropout=dropout, softcap=softcap)
    baseline = Baseline.UNFUSED if eager else _sdpa_baseline(module, query, key, value, mask, dropout)
    # The dense mask of an unpadded batch would span all of its rows.
    is_padded = isinstance(masking, TensorMasking) and mask.keep is not None and not is_unpadded
    may_be_blind = eager and sinks is None and is_padded
    route, schedule = _choose(module, whole, masking, baseline, not is_unpadded, may_be_blind)
    if route.backend is None or schedule is None:
        return route
    bound, is_unfused = runner.bind(route.backend, whole, schedule), baseline is Baseline.UNFUSED
    ranges = masking.ranges() if schedule is masking.uncut() else None
    if may_be_blind:
        bound = _with_blind_queries(bound, route, whole, masking)
    if learn:
        learn(route, bound, ranges, is_unfused)
    return as_result(bound(*tensors, None, sinks, ranges), is_unfused)


def _choose(
    module: Any,
    whole: AttentionCall,
    masking: Masking,
    baseline: Baseline,
    may_be_small: bool,
    may_be_blind: bool,
) -> tuple[Route, Schedule | None]:
    sizes = whole.query.shape[0], whole.query.shape[1], whole.key.shape[1], whole.query.device
    may_be_small &= baseline is Baseline.MASKED
    uncut, baseline = masking.uncut(), Baseline.SMALL if may_be_small and is_small(*sizes) else baseline
    if route := runner.find_uncut(HOST, whole, uncut, baseline):
        return route.count(), uncut
    # A call with a soft cap goes on, so that the report has each back end's reason for refusing it.
    if may_be_blind and not whole.softcap:
        return decline(module, BLIND), None
    if may_be_small and uncut and is_small(*sizes, waits=True):
        if reason := why_no_gain(*sizes, waits=True):
            return router.leave(HOST, "attention", reason, is_stable=True), None
        baseline = Baseline.SMALL
    if isinstance(schedule := masking.cut(), str):
        return decline(module, schedule), None
    return runner.choose(HOST, whole, schedule, baseline), schedule


def _with_blind_queries(bound: Run, route: Route, whole: AttentionCall, masking: Any) -> Run:
    """Eager attention hides a key by adding the lowest float, so a query that sees none averages them all.

    A shifted loss scores such a query, the last of a row's padding on the left.
    """
    flat = uncut_schedule(whole.query.shape[1], whole.key.shape[1], FULL, Uncut(is_flat=True))
    average, ranges = runner.bind(route.backend, whole, flat), masking.ranges_of_blind_queries()
    return lambda *tensors: bound(*tensors) + average(*tensors[:-1], ranges)


def as_result(out: Tensor, is_unfused: bool) -> Tensor:
    """An unfused backward does not read the output, so an edit through .data must not reach ours."""
    is_copied = is_unfused and out.requires_grad
    return out.clone(memory_format=torch.contiguous_format) if is_copied else out.contiguous()


def _sdpa_baseline(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float
) -> Baseline:
    """Ask SDPA's own selector, with the tensors as the host would pass them."""
    if mask is not None:
        return Baseline.MASKED
    if devices.platform(query.device) == "cpu":
        return Baseline.FUSED
    grouped = query.shape[1] != key.shape[1]
    if grouped and not _passes_grouped_heads(key, value):
        key, value, grouped = key[:, :1], value[:, :1], False
        key, value = (x.expand(-1, query.shape[1], -1, -1) for x in (key, value))
    cuda = torch.backends.cuda
    is_causal = getattr(module, "is_causal", True) and query.shape[2] == key.shape[2]
    params = cuda.SDPAParams(query, key, value, None, dropout, is_causal, grouped)
    kernels = (cuda.can_use_flash_attention, cuda.can_use_efficient_attention, cuda.can_use_cudnn_attention)
    return Baseline.FUSED if any(can_use(params) for can_use in kernels) else Baseline.UNFUSED


def _passes_grouped_heads(key: Tensor, value: Tensor) -> bool:
    """Whether the host has SDPA group the heads, and does not repeat the keys for it."""
    from transformers.integrations.sdpa_attention import use_gqa_in_sdpa

    return use_gqa_in_sdpa(*(None, key, value)[: use_gqa_in_sdpa.__code__.co_argcount])


def why_not_flash(eager: bool) -> str | None:
    if eager or contexts.current.sdpa_switches()[0] or "attention" in router.settings().named:
        return None
    return "SDPA has been told not to use flash attention"


def why_unfit(
    module: Any, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any], eager: bool
) -> str | None:
    return _why_unknown(module, options, eager) or _why_misshapen(query, key, value, options.get(SINKS))


def numbers(module: Any, query: Tensor, options: dict[str, Any], eager: bool) -> tuple[float, float, float]:
    """Gives the scale, the dropout and the soft cap."""
    scale = query.shape[-1] ** -0.5 if options.get("scaling") is None else options["scaling"]
    dropout = (options.get("dropout") or 0.0) if not eager or module.training else 0.0
    return float(scale), float(dropout), float(options.get("softcap") or 0.0)


def _masking(
    module: Any, query: Tensor, key: Tensor, mask: Any, options: dict[str, Any], eager: bool
) -> Masking | Route:
    batch, _, queries, _ = query.shape
    keys = key.shape[2]
    if mask is None:
        causal = options.get("is_causal")
        causal = getattr(module, "is_causal", True) if causal is None else causal
        # Without a mask, SDPA is causal from the top left, and eager attention sees everything.
        return dense_masking(queries, keys, 0, CAUSAL if causal and queries > 1 and not eager else FULL)
    if not isinstance(mask, LazyMask):
        return decline(module, _DENSE, _PASS_2D if _is_callers_own(mask) else "")
    if mask.shared.shape != (batch, 1, queries, keys) or mask.positions.device != query.device:
        return decline(module, "the mask was made for tensors of another shape or device")
    if options.get("dropout") and not torch.is_grad_enabled():
        # If its inputs are offloaded, the second pass gets a dense copy, and would drop other weights.
        mask.leave_to_host("it has dropout and no gradients, as under checkpointing with use_reentrant=True")
    masking = mask.masking()
    return decline(module, masking) if isinstance(masking, str) else masking


def _is_callers_own(mask: object) -> bool:
    """Whether the outermost model was called with this mask, and not by ``generate``, which builds one."""
    given: tuple[object, ...] = ()
    for frame, _ in traceback.walk_stack(None):
        package = frame.f_globals.get("__name__", "")
        if package.startswith("transformers.generation."):
            return False
        if package == torch.nn.Module.__module__ and hasattr(frame.f_locals.get("self"), "base_model_prefix"):
            given = *frame.f_locals.get("args", ()), frame.f_locals.get("kwargs", {}).get("attention_mask")
    return any(argument is mask for argument in given)


def _why_unknown(module: Any, options: dict[str, Any], eager: bool) -> str | None:
    # Any other option is ignored by that model's eager attention, so we must not apply it.
    own_option = EAGER_MODELS.get(module.config.model_type) if eager else None
    if (softcap := options.get("softcap")) is not None and not eager:
        return f"SDPA ignores or refuses its soft cap; {TO_FLASH}"
    if softcap is not None and not (isinstance(softcap, int | float) and 0 < softcap < math.inf):
        return "its soft cap is not a positive number"
    for name, value in options.items():
        if name not in _KNOWN_OPTIONS and value is not None and name != own_option:
            return f"no back end takes the option {name!r}"
    if options.get("output_attentions", eager and module.config.output_attentions):
        return "output_attentions needs the weights, which no fused kernel keeps"
    # MiMo has sinks in only some of its layers.
    if eager and options.get(SINKS) is softcap is None and getattr(module, "sinks", True) is not None:
        return (
            f"it passes neither sinks ({SINKS}) nor a soft cap, without which eager attention is not routed"
        )
    if isinstance(options.get("scaling"), Tensor) or not 0 <= (options.get("dropout") or 0) < 1:
        return "scaling is a tensor, or dropout is not below 1"
    if torch.nn.functional.scaled_dot_product_attention is not native_sdpa:
        return "torch's scaled_dot_product_attention has been replaced, as context parallelism does"
    return None


def _why_misshapen(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> str | None:
    fits = (
        0 not in (*query.shape, *value.shape)
        and key.shape[:3] == value.shape[:3]
        and key.shape[::3] == query.shape[::3]
        and query.shape[1] % key.shape[1] == 0
        and query.device == key.device == value.device
        and (sinks is None or (sinks.shape == query.shape[1:2] and sinks.device == query.device))
    )
    return (
        None if fits else "the tensors are empty, broadcast against each other, or lie on different devices"
    )


def decline(module: Any, reason: str, remedy: str = "") -> Route:
    return router.leave_or_raise(HOST, "attention", f"{type(module).__name__}: {reason}", remedy)

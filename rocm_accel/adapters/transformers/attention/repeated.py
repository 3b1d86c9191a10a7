"""Attention calls that are like an earlier one, and so are neither translated nor routed again."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from rocm_accel.adapters.probing.definitions import WatchedFunction
from rocm_accel.adapters.transformers.attention.lazy_mask import LazyMask
from rocm_accel.adapters.transformers.attention.packing import leak_check
from rocm_accel.adapters.transformers.attention.translation import SINKS, Learn, as_result
from rocm_accel.ops.attention.runner import switches
from rocm_accel.ops.shared.precision import autocast
from rocm_accel.routing import router
from rocm_accel.routing.router import Route, RouteCache
from rocm_accel.running.binding import layouts
from rocm_accel.running.interception import why_intercepted
from rocm_accel.running.runner import KnownCalls

#: These keys are partial, to keep them cheap. A change that they miss costs only speed: the host is right.
hosts_calls = RouteCache()
#: A call with a mask is kept on that mask, so that its schedule is freed with it.
_unmasked_calls = KnownCalls()


def run(
    watched: WatchedFunction, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, options: Any
) -> Tensor | Route | Learn | None:
    """Gives the output of a call like one that a back end has served, or the route of one that the host has.

    For a new call it gives a function that learns it, or None if no such call may be repeated.
    """
    if mask is None:
        calls = _unmasked_calls
    elif type(mask) is LazyMask and type((shared := mask.shared).masking) is not str:
        calls = shared.served = KnownCalls() if shared.served is None else shared.served
    else:
        return None
    sinks = options.get(SINKS)
    if why_intercepted((query, key, value, sinks)) or key is None or value is None or watched.obstacle():
        return None
    is_cast = torch.is_autocast_enabled(device := "cuda" if query.is_cuda else "cpu")
    # The key is flat, since every layer pays for it.
    like = (
        query.shape, query.stride(), query.dtype, query.device,
        key.shape, key.stride(), key.dtype, key.device,
        value.shape, value.stride(), value.dtype, value.device, sinks is None or layouts((sinks,))[0],
        *options, *[Tensor if isinstance(option, Tensor) else option for option in options.values()],
        watched, getattr(module, "is_causal", True), getattr(module, "training", None),
        torch.is_grad_enabled(), is_cast and torch.get_autocast_dtype(device),
        torch.nn.functional.scaled_dot_product_attention, switches(),
    )  # fmt: skip
    try:
        counter, (route, bound, ranges, is_unfused) = calls[like]
    except TypeError:
        return None
    except KeyError:
        return lambda route, *served: calls.remember(like, route, None, (route, *served))
    if bound is None:
        return route.count()
    # Whoever has the dense mask may have edited it.
    if (mask is not None and shared.recipe.result is not None) or not route.backend.has_usual_switches():
        return None
    if mask is None:
        leak_check.in_attention(query, key, mask, options)
    if is_cast:
        query, key, value = autocast(query, key, value)
    counter.calls += 1
    return as_result(
        bound(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), None, sinks, ranges),
        is_unfused,
    )


def count_if_hosts(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, options: dict[str, Any]
) -> bool:
    """Whether the call is known to stay with the host. If so, it has been counted."""
    if not (route := hosts_calls.get(query.device)):
        if not (route := hosts_calls.get(_key(module, query, key, value, mask, options))):
            return False
        leak_check.in_attention(query, key, mask, options)
    route.counter.calls += 1
    return True


def learn_hosts(
    route: Route, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, options: dict[str, Any]
) -> None:
    """Learns from a call that has just taken this route to the host."""
    if not route.is_stable:
        return
    if router.why_unrouted(query.device):
        hosts_calls.keep(query.device, route)
    elif shapes := _key(module, query, key, value, mask, options):
        hosts_calls.keep(shapes, route)


def _key(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, options: dict[str, Any]
) -> Hashable:
    if not type(key) is type(value) is Tensor:
        return None
    # A cache grows with every token, and a single query goes the same way at any length of it.
    keys = None if query.shape[-2] == 1 else key.shape[-2:-1]
    if mask is not None:
        return (query.device, query.shape, keys) if type(mask) is Tensor else None
    # The key is flat, since every layer pays for this.
    return (
        query.device, query.shape, keys, value.shape[1::2], query.dtype,
        options.get("is_causal"), getattr(module, "is_causal", True), not options.get("dropout"),
        torch.is_autocast_enabled(), torch.are_deterministic_algorithms_enabled(),
    )  # fmt: skip

"""Attention calls that are known to stay with the host, because an earlier one of the same shapes did.

The key is partial, to keep it cheap. A change that it misses costs only speed: the host is always right.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from rocm_accel.adapters.transformers.attention.break_even import why_no_gain
from rocm_accel.adapters.transformers.attention.packing import leak_check
from rocm_accel.routing import router
from rocm_accel.routing.router import Route, RouteCache

_routes = RouteCache()


def count(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, options: dict[str, Any]) -> bool:
    """Whether the call is known to stay with the host. If so, it has been counted."""
    if not (route := _routes.get((query.device, query.shape[-2] == 1))):
        if not (route := _routes.get(_key(module, query, key, value, mask, options))):
            return False
        leak_check.in_attention(query, key, mask, options)
    route.counter.calls += 1
    return True


def learn(
    route: Route, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, options: dict[str, Any]
) -> None:
    """From a call that has just taken this route to the host."""
    if not route.is_stable:
        return
    device, is_single = query.device, query.shape[-2] == 1
    if router.why_unrouted(device) or (is_single and why_no_gain(1, 1, 1, device, True, False)):
        _routes.keep((device, is_single), route)
    elif shapes := _key(module, query, key, value, mask, options):
        _routes.keep(shapes, route)


def _key(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, options: dict[str, Any]
) -> Hashable:
    if not type(key) is type(value) is Tensor:
        return None
    if mask is not None:
        return (query.device, query.shape, key.shape) if type(mask) is Tensor else None
    # Flat, since every layer pays for this.
    return (
        query.device, query.shape, key.shape, value.shape, query.dtype,
        options.get("is_causal"), getattr(module, "is_causal", True), not options.get("dropout"),
        torch.is_autocast_enabled(), torch.are_deterministic_algorithms_enabled(),
    )  # fmt: skip

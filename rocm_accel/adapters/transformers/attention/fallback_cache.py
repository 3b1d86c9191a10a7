"""Attention calls that are the host's by design, told at a glance from the first one of their shape.

A glance that misses a change costs only speed, since the host's code is right for any call.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from rocm_accel.adapters.transformers.attention.break_even import why_no_gain
from rocm_accel.adapters.transformers.attention.packing import leak_check
from rocm_accel.adapters.transformers.rope.translation import HOST
from rocm_accel.routing import router
from rocm_accel.routing.router import shortcuts


def count(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, options: dict[str, Any]) -> bool:
    """Whether the call is known to stay with the host. If so, it has been counted."""
    if not (counter := shortcuts.get((query.device, query.shape[-2] == 1))):
        if not (counter := shortcuts.get(_glance(module, query, key, value, mask, options))):
            return False
        leak_check.in_attention(query, key, mask, options)
    counter.calls += 1
    return True


def learn(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, options: dict[str, Any]) -> None:
    """From a call that routing has just left to the host."""
    device, is_single = query.device, query.shape[-2] == 1
    if reason := router.why_unrouted(device) or (is_single and why_no_gain(1, 1, 1, device, True, False)):
        router.remember((device, is_single), router.host_counter(HOST, "attention", reason))
    elif not (glance := _glance(module, query, key, value, mask, options)) or not query.ndim == key.ndim == 4:
        return
    elif mask is not None:
        if reason := why_no_gain(query.shape[0], query.shape[2], key.shape[2], device, True, False):
            router.remember(glance, router.host_counter(HOST, "attention", reason))
    elif counter := router.take_host_counter():
        router.remember(glance, counter)


def _glance(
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

"""From tensors of sequence bounds to a plan."""

from __future__ import annotations

import functools
from itertools import pairwise

import torch
from torch import Tensor

from .. import _device
from .._attention_call import Window
from ._arguments import check_index_vector
from ._pieces import Span
from ._plan import Plan, packed_plan


def read_bounds(name: str, bounds: Tensor, tokens: int) -> tuple[int, ...]:
    """Checked on the host: the kernels would follow a wrong bound out of their tensors."""
    check_index_vector(name, bounds, 2)
    # Read every time: a collective can refill a tensor without changing its version.
    values = tuple(bounds.tolist())
    if values[0] != 0 or values[-1] != tokens:
        raise ValueError(
            f"{name} must run from 0 to the {tokens} tokens, not from {values[0]} to {values[-1]}"
        )
    for start, stop in pairwise(values):
        if stop < start:
            raise ValueError(f"{name} must not decrease, but goes from {start} to {stop}")
    return values


def plan_for_bounds(
    query_bounds: tuple[int, ...],
    key_bounds: tuple[int, ...],
    window: Window,
    top_left: bool,
    device: torch.device,
) -> Plan:
    # A plan is uploaded on one stream without waiting, and autograd cannot save inference mode's tensors.
    conditions = _device.current_stream(device), torch.is_inference_mode_enabled()
    return _plan(query_bounds, key_bounds, window, top_left, device, conditions)


@functools.lru_cache(maxsize=8)
def _plan(
    query_bounds: tuple[int, ...],
    key_bounds: tuple[int, ...],
    window: Window,
    top_left: bool,
    device: torch.device,
    conditions: object,
) -> Plan:
    ranges = zip(pairwise(query_bounds), pairwise(key_bounds), strict=True)
    spans = (aligned_span(range(*queries), range(*keys), top_left) for queries, keys in ranges)
    return packed_plan(spans, window, device)


def aligned_span(queries: range, keys: range, top_left: bool) -> Span:
    return Span(queries, keys, 0 if top_left else len(keys) - len(queries))

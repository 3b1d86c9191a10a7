"""Standing in for the host's mask functions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from ...ops._interception import why_intercepted
from ...routing import _router
from ._break_even import why_no_gain
from ._lazy_mask import LazyMask
from ._mask_rules import MaskReader, MaskRule

_SKIP_FLAGS = {"allow_is_causal_skip": True, "allow_is_bidirectional_skip": False}
_KNOWN_ARGUMENTS = {
    *("batch_size", "q_length", "kv_length", "q_offset", "kv_offset", "cache_position"),
    *("mask_function", "attention_mask", "local_size", "dtype", "device", "config", "use_vmap"),
    *_SKIP_FLAGS,
}


def build(original: Callable[..., Any], reader: MaskReader, arguments: dict[str, Any], eager: bool) -> Any:
    """A ``LazyMask`` where we understand the mask. Otherwise what the host would have returned."""
    padding, cache_position = arguments.get("attention_mask"), arguments.get("cache_position")
    # 4.57 and early 5.x give the queries' positions; later versions give their count and offset.
    by_position = arguments.get("q_length") is None
    if (by_position and not isinstance(cache_position, Tensor)) or not arguments.keys() <= _KNOWN_ARGUMENTS:
        return original(**arguments)
    positions: Any = cache_position
    queries = len(positions) if by_position else arguments["q_length"]
    device = positions.device if by_position else torch.device(arguments.get("device", "cpu"))
    shape = (arguments.get("batch_size", 0), 1, queries, arguments.get("kv_length", 0))
    key_offset = arguments.get("kv_offset", 0)
    if (
        _router.why_unrouted(device)
        or not all(type(size) is int for size in (*shape, key_offset))
        or 0 in shape
        or why_no_gain(shape[0], queries, shape[-1], device, padding is not None, eager)
        or why_intercepted((padding, cache_position))
        or (rule := reader.read(arguments.get("mask_function"))) is None
        or not _fits(shape, key_offset, padding, rule)
    ):
        return original(**arguments)
    if _host_needs_no_mask(original, arguments):
        return None

    # New tensors throughout: a static cache moves its offset on as soon as the first layer has run.
    offset = 0 if by_position else arguments.get("q_offset", 0)
    positions = (positions if by_position else torch.arange(queries, device=device) + offset) - key_offset
    keep = None
    if padding is not None:
        padding = padding[:, key_offset : key_offset + shape[-1]]
        keep = torch.nn.functional.pad(padding, (0, shape[-1] - padding.shape[1]))
    dtype = arguments.get("dtype", torch.float32) if eager else torch.bool
    mask = LazyMask(shape, dtype, rule.window, positions, keep, rule.documents)
    if not by_position and type(offset) is int:
        mask.derived.first_position = offset - key_offset
    return mask


def _fits(shape: tuple[int, ...], key_offset: int, padding: Tensor | None, rule: MaskRule) -> bool:
    batch, _, queries, keys = shape
    if padding is not None and (padding.dtype != torch.bool or padding.shape[:-1] != (batch,)):
        return False
    return rule.documents is None or (
        rule.documents.shape == (batch, queries) and keys == queries and not key_offset
    )


class _MaskNeeded(Exception):
    pass


def _interrupt(*indices: Tensor) -> NoReturn:
    raise _MaskNeeded


def _host_needs_no_mask(original: Callable[..., Any], arguments: dict[str, Any]) -> bool:
    """Models branch on a mask of None, and its rules change by version. So the host itself is asked."""
    if not any(arguments.get(flag, default) for flag, default in _SKIP_FLAGS.items()):
        return False
    try:
        return original(**{**arguments, "mask_function": _interrupt}) is None
    except _MaskNeeded:
        return False

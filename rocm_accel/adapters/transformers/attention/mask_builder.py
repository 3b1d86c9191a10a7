"""Standing in for the host's mask functions."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NoReturn

import torch
from torch import Tensor

from rocm_accel.adapters.probing.definitions import WatchedFunction
from rocm_accel.adapters.transformers.attention import traced_views
from rocm_accel.adapters.transformers.attention.break_even import why_no_gain
from rocm_accel.adapters.transformers.attention.lazy_mask import LazyMask
from rocm_accel.adapters.transformers.attention.mask_rules import Chunks, MaskReader, MaskRule
from rocm_accel.adapters.transformers.attention.overlays import with_overlays
from rocm_accel.ops.attention.mask import Mask
from rocm_accel.routing import router
from rocm_accel.running.interception import why_intercepted

_SKIP_FLAGS = {"allow_is_causal_skip": True, "allow_is_bidirectional_skip": False}
_KNOWN_ARGUMENTS = {
    *("batch_size", "q_length", "kv_length", "q_offset", "kv_offset", "cache_position"),
    *("mask_function", "attention_mask", "local_size", "dtype", "device", "config", "use_vmap"),
    *_SKIP_FLAGS,
}
#: ``unpad`` sets this while it runs a batch as one row. It gets the rule (None if unknown), shape and dtype.
unpadded_mask: ContextVar[Callable[[MaskRule | None, tuple[int, ...], torch.dtype], LazyMask] | None] = (
    ContextVar("unpadded_mask", default=None)
)


def build(
    original: Callable[..., Any],
    watched: WatchedFunction,
    reader: MaskReader,
    arguments: dict[str, Any],
    eager: bool,
) -> Any:
    """Returns a ``LazyMask`` where we understand the mask, and otherwise what the host would have."""
    if (found := _shape_and_device(arguments)) is None:
        return original(**arguments)
    (batch, _, queries, keys), device = found
    dtype = arguments.get("dtype", torch.float32) if eager else torch.bool
    if traced_views.IS_SUPPORTED and (make_mask := unpadded_mask.get()) is not None:
        rule = None if watched.obstacle() else _rule(reader, arguments, found[0])
        return make_mask(None if rule is None or rule.overlays else rule, found[0], dtype)
    padding = arguments.get("attention_mask")
    if (
        not traced_views.IS_SUPPORTED
        or router.why_unrouted(device)
        or (not eager and why_no_gain(batch, queries, keys, device))
        or why_intercepted((padding, arguments.get("cache_position")))
        or (rule := _rule(reader, arguments, found[0])) is None
        or watched.obstacle()
    ):
        return original(**arguments)
    if _host_needs_no_mask(original, arguments):
        return None
    key_offset, build_alone = arguments.get("kv_offset", 0), functools.partial(_shown_by, original, arguments)
    described = with_overlays(_described(rule, arguments, *found), rule, keys, key_offset, build_alone)
    if described is None or (described.blocks is not None and described.blocks.shape[1] != batch):
        return original(**arguments)
    mask = LazyMask.of(described, found[0], dtype)
    if arguments.get("q_length") is not None and type(offset := arguments.get("q_offset", 0)) is int:
        mask.shared.first_position = offset - key_offset
    mask.expect_schedule()
    return mask


def describe(reader: MaskReader, arguments: dict[str, Any]) -> Mask | None:
    """Describes a mask of any size, or returns None for an unknown one. The compiler traces this."""
    if (found := _shape_and_device(arguments)) is None or (
        rule := _rule(reader, arguments, found[0])
    ) is None:
        return None
    # Only its values tell whether an overlay is empty.
    return None if rule.overlays else _described(rule, arguments, *found)


def _shown_by(original: Callable[..., Any], arguments: dict[str, Any], overlay: Any) -> Tensor | None:
    flags = {flag: False for flag in _SKIP_FLAGS if flag in arguments}
    alone = original(**{**arguments, **flags, "mask_function": overlay, "attention_mask": None})
    return alone if alone is None or alone.dtype == torch.bool else alone == 0


def _shape_and_device(arguments: dict[str, Any]) -> tuple[tuple[int, ...], torch.device] | None:
    # 4.57 and early 5.x give the queries' positions; later versions give their count and offset.
    if (queries := arguments.get("q_length")) is not None:
        device = torch.device(arguments.get("device", "cpu"))
    elif isinstance(positions := arguments.get("cache_position"), Tensor):
        queries, device = positions.shape[0], positions.device
    else:
        return None
    shape = (arguments.get("batch_size", 0), 1, queries, arguments.get("kv_length", 0))
    for size in (*shape, arguments.get("kv_offset", 0)):
        if not isinstance(size, int):
            return None
    return None if 0 in shape else (shape, device)


def _rule(reader: MaskReader, arguments: dict[str, Any], shape: tuple[int, ...]) -> MaskRule | None:
    for name in arguments:
        if name not in _KNOWN_ARGUMENTS:
            return None
    rule = reader.read(arguments.get("mask_function"))
    fits = rule is not None and _fits(
        shape, arguments.get("kv_offset", 0), arguments.get("attention_mask"), rule
    )
    if rule is None or not fits:
        return None
    if rule.chunks is None:
        return rule
    numbers = _chunk_numbers(rule.chunks, shape[-1], arguments.get("kv_offset", 0))
    # Chunks are documents. A document's own number goes in the high bits.
    documents = numbers if rule.documents is None else rule.documents.long() * 2**32 + numbers
    return MaskRule(rule.window, documents, None, rule.overlays)


def _chunk_numbers(chunks: Chunks, keys: int, key_offset: int) -> Tensor:
    size, left_padding, positions = chunks
    if positions is None:
        positions = torch.arange(keys, device=left_padding.device) + key_offset
    return (positions - left_padding[:, None]) // size


def _described(
    rule: MaskRule, arguments: dict[str, Any], shape: tuple[int, ...], device: torch.device
) -> Mask:
    """The result shares no memory with the arguments: a static cache advances its offset in place."""
    key_offset, keys, keep = arguments.get("kv_offset", 0), shape[-1], arguments.get("attention_mask")
    if arguments.get("q_length") is None:
        positions = arguments["cache_position"] - key_offset
    elif isinstance(offset := arguments.get("q_offset", 0), Tensor):
        positions = torch.arange(-key_offset, shape[2] - key_offset, device=device) + offset
    else:
        positions = torch.arange(offset - key_offset, offset - key_offset + shape[2], device=device)
    if keep is not None:
        # Padding before cutting needs no comparison of lengths, and so no guard in a compiled graph.
        keep = torch.nn.functional.pad(keep, (0, key_offset + keys - keep.shape[1])).narrow(
            1, key_offset, keys
        )
    return Mask(rule.window, positions, keep, rule.documents)


def _fits(shape: tuple[int, ...], key_offset: int, padding: Tensor | None, rule: MaskRule) -> bool:
    batch, _, queries, keys = shape
    if padding is not None and (padding.dtype != torch.bool or padding.shape[:-1] != (batch,)):
        return False
    if rule.chunks is not None and (rule.chunks.size < 1 or rule.chunks.left_padding.shape != (batch,)):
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

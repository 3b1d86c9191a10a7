"""Running a gated MLP so that less of its wide middle is kept for the backward pass."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from rocm_accel.adapters.base import owner_of
from rocm_accel.adapters.forwards import is_four_bit, is_lora_linear
from rocm_accel.adapters.patching import without_replacements
from rocm_accel.adapters.probing.gated_mlps import Dropout
from rocm_accel.adapters.probing.hooks import is_intercepted
from rocm_accel.adapters.transformers import HOST
from rocm_accel.adapters.transformers.low_memory.checkpoints import OP, this_thread
from rocm_accel.adapters.transformers.low_memory.saving import (
    Restore,
    are_hooks_allowed,
    can_add_hooks,
    saving_with,
)
from rocm_accel.routing import counts, router

Layer = Callable[[Tensor], Tensor]
#: With shorter tiles, Python and the unpacking of 4-bit weights would slow a step down.
TILE_TOKENS = 8192
#: Each tile rounds a 16-bit weight's gradient once more. With this many, the rest of a layer is the larger.
_MOST_TILES = 8
_TORCH_PARTS = (nn.Linear, nn.Identity, nn.Dropout, nn.ModuleDict, nn.ParameterDict)


def tile_count(module: nn.Module, layers: list[Any], x: Tensor) -> int:
    """``layers`` are those that the MLP calls. One tile means that it runs as usual."""
    count = min(x.shape[:-1].numel() // TILE_TOKENS, _MOST_TILES)
    if count < 2:
        return 1
    parts = _parts_of(layers)
    if torch.is_grad_enabled() and not this_thread.is_in_checkpoint:
        # By the time of the backward pass, a caller may have switched adapters or swapped weights.
        reason, remedy = "its layer is not checkpointed, or is compiled", ""
    elif any(isinstance(part, Dropout) for part in parts):
        reason, remedy = "its dropout would draw other random numbers", "set that dropout to 0 in the config"
    elif any(isinstance(part, nn.Dropout) and part.training and part.p for part in parts):
        reason, remedy = "its dropout would draw other random numbers", "set lora_dropout=0"
    elif torch.is_grad_enabled() and not are_hooks_allowed():
        reason, remedy = "saved-tensor hooks are disabled", ""
    else:
        reason, remedy = _why_unknown(parts), ""
    if reason:
        router.leave(HOST, OP, f"{type(module).__name__} is not cut into tiles: {reason}", remedy)
    return 1 if reason else count


def run_in_tiles(mlp: Layer, x: Tensor, count: int) -> Tensor:
    """Each tile is a checkpoint of its own, inside the layer's.

    All tiles are saved before any is computed. The layer's recomputation stops at the last tensor that is
    saved, so where the MLP comes last, only the tiles' own checkpoints compute it again.
    """
    rows = x.reshape(-1, x.shape[-1])
    tiles = rows.split(-(-len(rows) // count))
    if torch.is_grad_enabled() and x.requires_grad:
        saved = [_Saved.apply(tile) for tile in tiles]
        results = [_checkpointed(mlp, tile) for tile in saved]
    else:
        results = list(map(mlp, tiles))
    counts.counter(HOST, OP, "tiled", ()).calls += 1
    return torch.cat(results).unflatten(0, x.shape[:-1])


def _checkpointed(mlp: Layer, tile: Tensor) -> Tensor:
    node: Any = tile.grad_fn
    address = tile.data_ptr()

    def from_node(x: Tensor) -> Restore | None:
        return (lambda: node.saved_tensors[0]) if x.data_ptr() == address else None

    with saving_with(from_node):
        return checkpoint(mlp, tile, use_reentrant=False, preserve_rng_state=False)


class _Saved(torch.autograd.Function):
    """It saves a tensor on behalf of a later node."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def run_without_keeping(layers: Sequence[Any], gated: Tensor, compute: Callable[[], Tensor]) -> Tensor:
    """Runs the layers in turn on ``gated``, which their backward pass gets from ``compute``."""
    # A checkpoint, or anybody else's hooks, have their own way of keeping tensors.
    may_drop = can_add_hooks()
    if may_drop and (reason := _why_unknown(_parts_of(layers))):
        router.leave(HOST, OP, f"an MLP keeps its activation's result: {reason}")
        may_drop = False
    recomputed = functools.partial(_recomputed, gated.untyped_storage().data_ptr(), compute)
    with saving_with(recomputed) if may_drop else contextlib.nullcontext():
        return functools.reduce(lambda x, layer: layer(x), layers, gated)


def _recomputed(address: int, compute: Callable[[], Tensor], x: Tensor) -> Restore | None:
    if type(x) is not Tensor or x.layout is not torch.strided or x.untyped_storage().data_ptr() != address:
        return None
    layout = x.shape, x.stride(), x.storage_offset()
    counts.counter(HOST, OP, "recomputed", ()).calls += 1
    return lambda: compute().as_strided(*layout)


def _parts_of(layers: Sequence[Any]) -> list[Any]:
    return [part for x in layers for part in (x.modules() if isinstance(x, nn.Module) else (x,))]


def _why_unknown(parts: list[Any]) -> str:
    """Only a known layer is sure to treat each token by itself, and to leave its input as it is."""
    for part in parts:
        if isinstance(part, Dropout):
            continue
        is_known = type(part) in _TORCH_PARTS or is_four_bit(part) or is_lora_linear(part)
        if not is_known or owner_of(_code_of(type(part).forward)) not in ("torch", "peft", "bitsandbytes"):
            return f"it calls a {type(part).__name__}, which is no plain, 4-bit or LoRA layer"
        if getattr(part, "inplace", False) or getattr(part, "lora_variant", None):
            return f"a {type(part).__name__} in it works in place, or runs a variant of LoRA"
        if is_intercepted(part):
            return f"a {type(part).__name__} in it has a hook, or a forward of its own"
    return ""


def _code_of(forward: Any) -> Any:
    """The fused loss patches torch's linear layer for the length of a forward pass."""
    forward = without_replacements(forward)
    return forward.__wrapped__ if owner_of(forward) == "rocm_accel" else forward

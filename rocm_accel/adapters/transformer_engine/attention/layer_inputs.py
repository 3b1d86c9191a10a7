"""What the unfused path of ``DotProductAttention`` honours and its selector never sees."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from rocm_accel.ops.attention.bias import why_degenerate
from rocm_accel.ops.attention.call import Window
from rocm_accel.running.contexts import foreign_mode
from rocm_accel.system import devices
from rocm_accel.system.torch_internals import version_of

UNREADABLE = "lengths and masks cannot be read during graph capture"
#: All layers share one mask, so each mask keeps the latest question about it, and the answer.
_checked: WeakTensorKeyDictionary = WeakTensorKeyDictionary()
_layers_in_this_pass: set[int] = set()


class LayerInputs(NamedTuple):
    attention_mask: object = None
    cu_seqlens_q: object = None
    core_attention_bias: object = None


class Geometry(NamedTuple):
    device: torch.device
    queries: int
    keys: int
    window: Window
    top_left: bool
    padded: bool = False
    packed: bool = False
    #: The back end needs the lengths of padded sequences on the CPU.
    reads_lengths: bool = False

    def visible(self) -> Tensor:
        first = 0 if self.top_left else self.keys - self.queries
        return self.window.visible(torch.arange(first, first + self.queries, device=self.device), self.keys)


def note_layer(layer: object) -> None:
    """A layer that runs again begins a pass. No version would show a mask refilled by a collective."""
    if id(layer) in _layers_in_this_pass:
        _layers_in_this_pass.clear()
        _checked.clear()
    _layers_in_this_pass.add(id(layer))


def why_rescue_differs(inputs: LayerInputs, geometry: Geometry) -> str | None:
    if mode := foreign_mode():
        return mode
    given = inputs.attention_mask
    masks = [x for x in (given if isinstance(given, tuple | list) else (given,)) if isinstance(x, Tensor)]
    if (geometry.reads_lengths or masks) and devices.is_capturing(geometry.device):
        return UNREADABLE
    if masks and geometry.padded and not geometry.packed and inputs.cu_seqlens_q is not None:
        return "attention_mask and cu_seqlens are both given, and TE's fused path would ignore the mask"
    if not all(_is_expressible(mask, geometry) for mask in masks):
        if geometry.padded:
            return "attention_mask pads elsewhere than on the right, which TE's fused path cannot express"
        return "attention_mask hides more than attn_mask_type does, which TE's fused path would ignore"
    bias = inputs.core_attention_bias
    if not isinstance(bias, Tensor) or not _broadcasts(bias, geometry):
        return None
    rows = bias.expand(*bias.shape[:-2], geometry.queries, geometry.keys)
    return why_degenerate(rows, geometry.window, geometry.top_left)


def _is_expressible(mask: Tensor, geometry: Geometry) -> bool:
    question: Hashable = None if mask.is_inference() else (version_of(mask), geometry.padded or geometry)
    asked, answer = _checked.get(mask, (None, False))
    if question is None or asked != question:
        if geometry.padded:
            answer = not (mask[..., :-1] > mask[..., 1:]).any()
        else:
            # Megatron passes a causal mask beside the causal mask type.
            answer = _broadcasts(mask, geometry) and not (mask.bool() & geometry.visible()).any()
        _checked[mask] = question, answer
    return answer


def _broadcasts(tensor: Tensor, geometry: Geometry) -> bool:
    return (
        tensor.ndim >= 2 and tensor.shape[-2] in (1, geometry.queries) and tensor.shape[-1] == geometry.keys
    )

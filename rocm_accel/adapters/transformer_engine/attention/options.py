"""What TE's attention options mean. The selector and the kernel call name them alike."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from rocm_accel.adapters.transformer_engine.locations import home_of
from rocm_accel.ops.attention.call import Window

_MASKS = (
    *("no_mask", "causal", "causal_bottom_right"),
    *("padding", "padding_causal", "padding_causal_bottom_right"),
)
_BIASES = ("no_bias", "post_scale_bias", "pre_scale_bias")
_SOFTMAXES = ("vanilla", "off-by-one", "learnable")


class Heads(NamedTuple):
    """These facts are the same for a layer and for each step that context parallelism cuts it into."""

    dtype: torch.dtype
    #: Only "sbhd", "bshd" and "thd" are served.
    format: str
    head_dim: int
    value_dim: int
    grouped: bool


class Masking(NamedTuple):
    mask_type: str
    window: Window
    bias_type: str
    softmax_type: str

    @classmethod
    def of(
        cls, mask_type: str, window_size: Sequence[int] | None, bias_type: str, softmax_type: str
    ) -> Masking:
        left, right = (None if size < 0 else size for size in window_size or (-1, -1))
        # Steps of a ring pass a causal mask with the default window.
        return cls(mask_type, Window(left, 0 if "causal" in mask_type else right), bias_type, softmax_type)

    @property
    def padded(self) -> bool:
        return "padding" in self.mask_type

    def is_top_left(self, bottom_right_diagonal: bool | None) -> bool:
        if "causal" in self.mask_type:
            return "bottom_right" not in self.mask_type
        return not bottom_right_diagonal


@functools.cache
def format_of(layout: str) -> str:
    """Return the format that q, k and v share. A layout that mixes formats, or is paged, comes back whole."""
    formats = {part.replace("3", "").replace("2", "") for part in layout.split("_")}
    return formats.pop() if len(formats) == 1 else layout


def why_unserved(heads: Heads, masking: Masking, dropout: float, max_logit: bool) -> str | None:
    if heads.dtype not in (torch.float16, torch.bfloat16):
        return f"TE's fused attention does not take {heads.dtype}"
    if heads.format not in ("sbhd", "bshd", "thd"):
        return f"no back end takes qkv_layout={heads.format!r}"
    for name, value, known in (
        ("attn_mask_type", masking.mask_type, _MASKS),
        ("core_attention_bias_type", masking.bias_type, _BIASES),
        ("softmax_type", masking.softmax_type, _SOFTMAXES),
    ):
        if value not in known:
            return f"no back end takes {name}={value!r}"
    if heads.format == "thd" and (masking.bias_type != "no_bias" or not masking.padded):
        return "thd is taken only with a padding attn_mask_type and no bias"
    if dropout:
        return "attention_dropout is not 0, and TE's backward cannot replay another kernel's dropout"
    return "no back end takes return_max_logit" if max_logit else None


def has_packed_statistics() -> bool:
    """Tell whether TE's own softmax statistics for thd are [tokens, heads, 1], like ours."""
    utils = home_of("get_cudnn_version")
    capability = utils.get_device_compute_capability()
    return utils.get_cudnn_version() >= (9, 6, 0) and (9, 0) <= capability != (12, 0)

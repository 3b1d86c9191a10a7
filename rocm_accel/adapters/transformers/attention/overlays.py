"""Reading the overlays by which a multimodal model lets the tokens of an image see each other."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from rocm_accel.adapters.transformers.attention.mask_rules import MaskRule
from rocm_accel.ops.attention.mask import Mask
from rocm_accel.system import devices


def with_overlays(
    mask: Mask, rule: MaskRule, keys: int, key_offset: int, build: Callable[[Any], Tensor | None]
) -> Mask | None:
    """Gives None unless they show each query one block around it. Finding that out waits for the device.

    ``build`` has the host make the dense mask of a mask function.
    """
    if rule.overlays and devices.is_capturing(mask.positions.device):
        return None
    for overlay in rule.overlays:
        shown = overlay >= 0 if isinstance(overlay, Tensor) else build(overlay)
        if shown is None:
            return None
        # A model lays its overlay over text too, where it is empty.
        if not shown.any():
            continue
        if rule.around_overlays is None or mask.blocks is not None:
            return None
        if not isinstance(overlay, Tensor):
            first, end, is_whole = _rows_of(shown[:, 0], mask.positions)
        elif overlay.ndim == 2 and overlay.shape[1] > int(mask.positions[-1]) + key_offset:
            first, end, is_whole = _runs_of(overlay, mask.positions + key_offset)
            first, end = first - key_offset, end - key_offset
        else:
            return None
        least, most = rule.around_overlays.bounds(mask.positions, keys)
        blocks = torch.stack((first.maximum(least), end.minimum(most)))
        is_around = (blocks[0] <= mask.positions) & (mask.positions < blocks[1])
        if not is_whole & is_around.all() & (blocks.diff() >= 0).all():
            return None
        mask = mask._replace(blocks=blocks)
    return mask


def _runs_of(numbers: Tensor, own: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Gives the run of equal numbers around each query, and whether no number has two. Text stands alone."""
    in_order = numbers.sort().values
    starts, distinct = (
        pad((x.diff() != 0) | (x[:, 1:] < 0), (1, 0), value=True) for x in (numbers, in_order)
    )
    runs = starts.cumsum(1)
    first, end = (torch.searchsorted(runs, runs[:, own], right=right) for right in (False, True))
    return first, end, starts.sum() == distinct.sum()


def _rows_of(shown: Tensor, own: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Gives the span of the keys that each query is shown, and whether no span has a gap."""
    count, ones = shown.sum(-1), shown.byte()
    first, end = ones.argmax(-1), shown.shape[-1] - ones.flip(-1).argmax(-1)
    is_whole = ((count == 0) | (count == end - first)).all()
    return first.where(count > 0, own), end.where(count > 0, own + 1), is_whole

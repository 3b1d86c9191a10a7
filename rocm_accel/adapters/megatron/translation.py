"""Megatron's unfused rotations in neutral terms."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from rocm_accel.adapters.signature import Arguments
from rocm_accel.ops.rope.call import RopeCall, RopeForm

#: Latent attention's flag was renamed in 0.19. The old name then only warns, so it is not known there.
LATENT_NAMES = ("mla_rotary_interleaved", "multi_latent_attention")


class Options(NamedTuple):
    """These have Megatron's names and defaults. The last two came with 0.20."""

    rotary_interleaved: bool = False
    mla_rotary_interleaved: bool = False
    mscale: float = 1.0
    inverse: bool = False
    mla_output_remove_interleaving: bool = False

    @classmethod
    def of(cls, arguments: Arguments) -> Options | str:
        interleaved, scale = arguments["rotary_interleaved"], arguments["mscale"]
        latent = arguments.get(LATENT_NAMES[0], arguments.get(LATENT_NAMES[1]))
        flags = interleaved, latent, arguments.get("inverse"), arguments.get("mla_output_remove_interleaving")
        if not isinstance(scale, (int, float)) or not all(x is None or isinstance(x, int) for x in flags):
            return "mscale or a flag is not a plain number"
        if interleaved and latent:
            return "latent attention together with rotary_interleaved is no rotation that we know"
        return cls(bool(interleaved), bool(latent), float(scale), bool(flags[2]), bool(flags[3]))

    def keywords(self, latent_name: str) -> Arguments:
        """Defaults are left out, so that a probe sees whatever the function's own have become."""
        chosen = {name: x for name, x in self._asdict().items() if x != self._field_defaults[name]}
        return {latent_name if name == LATENT_NAMES[0] else name: x for name, x in chosen.items()}


class Packing(NamedTuple):
    cp_size: int
    cp_rank: int
    #: The table has a row for each token of all ranks. From 0.15, positions then run on across sequences.
    has_row_for_each_token: bool


def why_malformed(t: Tensor, freqs: Tensor) -> str | None:
    if not (t.is_floating_point() and freqs.is_floating_point()) or t.device != freqs.device:
        return "the tensor and its angles are not floats on one device"
    if t.ndim not in (3, 4) or freqs.ndim not in (t.ndim, 4):
        return f"the tensor has {t.ndim} axes, and its angles {freqs.ndim}"
    if freqs.shape[-1] % 2 or freqs.shape[-1] > t.shape[-1]:
        return f"freqs rotates {freqs.shape[-1]} channels, which is odd or more than {t.shape[-1]}"
    if freqs.dtype == torch.float64 and t.dtype != torch.float64:
        return "the angles are float64, which a kernel would round"
    if t.shape[-1] > 1 and t.stride(-1) != 1:
        # Megatron's result may then be laid out with its channels last.
        return "the channels of a head are not neighbours in memory"
    return None


def dense_call(t: Tensor, freqs: Tensor, options: Options) -> RopeCall | str:
    """The angles broadcast over the tensor, whose last two axes are heads and channels."""
    if freqs.ndim > t.ndim and freqs.shape[-2] == 1:
        freqs = freqs.squeeze(-2)
    sizes = freqs.shape[:-1]
    if freqs.ndim != t.ndim or any(n not in (1, full) for n, full in zip(sizes, t.shape, strict=False)):
        return "the angles do not broadcast over the tensor"
    if sizes[-1] > 1 and (freqs.stride(-2) or freqs.requires_grad):
        return "each head has angles of its own"
    table = freqs.select(-2, 0)
    if t.ndim == 3:
        layout, length = "thd", t.shape[0]
    elif sizes[0] == 1 and sizes[1] > 1:
        layout, length, table = "bshd", t.shape[1], table[0]
    else:
        # Multimodal positions differ between the rows of a batch.
        is_shared = sizes[1] == 1 or not (table.stride(1) or table.requires_grad)
        layout, length, table = "sbhd", t.shape[0], table.select(1, 0) if is_shared else table.transpose(0, 1)
    return _call(t, table if table.shape[-2] == length else table.expand(length, -1), layout, options)


def packed_call(
    t: Tensor, freqs: Tensor, bounds: Tensor, options: Options, packing: Packing, runs_on: bool
) -> RopeCall:
    """With ``runs_on``, a sequence's positions start at its first token, and not at 0."""
    call = _call(t, freqs.squeeze((1, 2)), "thd", options)
    if runs_on and packing.cp_size == 1:
        return call
    form = call.form._replace(cp_size=packing.cp_size, cp_rank=packing.cp_rank)
    bounds = _savable(bounds, t, freqs).contiguous()
    return call._replace(cu_seqlens=bounds, offsets=bounds[:-1] if runs_on else None, form=form)


def _call(t: Tensor, table: Tensor, layout: str, options: Options) -> RopeCall:
    interleaved, latent, scale, inverse, restores_pairs = options
    if restores_pairs := latent and restores_pairs:
        # Megatron's table follows the halves that it rotates, and the op's follows the result.
        table = table.unflatten(-1, (2, -1)).transpose(-1, -2).flatten(-2)
    if latent and table.requires_grad and torch.is_grad_enabled():
        # For the angles' gradient Megatron saves a rearranged copy, so callers may edit the tensor.
        t = t.clone()
    pairing = interleaved or latent, interleaved or restores_pairs
    form = RopeForm(layout, table.shape[-1], *pairing, reverse=inverse, scale=scale)
    order = tuple(range(t.ndim))
    return RopeCall(t, None, _savable(table, t), None, None, None, form, t.dtype, order, order)


def _savable(x: Tensor, *inputs: Tensor) -> Tensor:
    """Megatron caches its angles, so those that it made while generating come back in training."""
    is_saved = x.is_inference() and torch.is_grad_enabled() and any(y.requires_grad for y in inputs)
    return x.clone() if is_saved else x

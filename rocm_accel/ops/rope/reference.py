"""RoPE in plain, differentiable PyTorch. In float64 it is the standard for every back end."""

from __future__ import annotations

import torch
from torch import Tensor

from rocm_accel.ops.rope.call import LAYOUT_AXES, RopeCall
from rocm_accel.ops.shared.precision import working_dtype


def rotated(call: RopeCall) -> tuple[Tensor, ...]:
    """Computes in fp32 or better, and gives the call's ``out_dtype``."""
    dtype = working_dtype(call.first.dtype, call.out_dtype, call.cos.dtype)
    return tuple(y.to(call.out_dtype) for y in reference_rope(call, dtype))


def reference_rope(call: RopeCall, dtype: torch.dtype = torch.float64) -> tuple[Tensor, ...]:
    """Rotates in ``dtype``, and gives the results in it."""
    form = call.form
    if form.image_width:
        halves = [reference_rope(half, dtype) for _, half in call.image_halves()]
        return tuple(torch.cat(parts, dim=-1) for parts in zip(*halves, strict=True))
    cos, sin = _tables_by_token(call, dtype)
    if form.per_pair:
        (cos_a, cos_b), (sin_a, sin_b) = (cos, cos), (sin, sin)
    else:
        (cos_a, cos_b), (sin_a, sin_b) = (_pairs(t, form.tables_interleaved()) for t in (cos, sin))
    if form.transposed:
        sin_a, sin_b = -sin_b, -sin_a
    if form.reverse:
        sin_a, sin_b = -sin_a, -sin_b

    results = []
    for tensor in call.tensors():
        x = tensor.to(dtype)
        start = x.shape[-1] - form.width if form.trailing else 0
        before, part, after = x.split((start, form.width, x.shape[-1] - start - form.width), dim=-1)
        a, b = _pairs(part, form.interleaved)
        pairs = (a * cos_a - b * sin_a, b * cos_b + a * sin_b)
        rotated = torch.stack(pairs, dim=-1 if form.interleaved_out else -2).reshape(part.shape)
        results.append(torch.cat((before, rotated, after), dim=-1))
    return tuple(results)


def _pairs(x: Tensor, interleaved: bool) -> tuple[Tensor, Tensor]:
    half = x.shape[-1] // 2
    return (x[..., 0::2], x[..., 1::2]) if interleaved else (x[..., :half], x[..., half:])


def _tables_by_token(call: RopeCall, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Gives each token's cosines and sines, shaped to broadcast over the heads of the call's layout."""
    form = call.form
    positions, in_a_sequence = _positions(call)

    def look_up(table: Tensor) -> Tensor:
        table = table[..., : form.width // 2 if form.per_pair else form.width].to(dtype)
        table = table if table.ndim == 3 else table[None]
        rows = torch.arange(table.shape[0], device=table.device)[:, None]
        in_table = (positions >= 0) & (positions < table.shape[1])
        return table[rows, positions * in_table].where(in_table[..., None], torch.nan)

    def shaped(values: Tensor, outside_sequences: float) -> Tensor:
        values = values.where(in_a_sequence[..., None], outside_sequences)[:, :, None]
        if form.layout == "thd":
            return values[0]
        return values.permute(["bshd".index(axis) for axis in form.layout])

    first = look_up(call.cos)
    cos, sin = (first.cos(), first.sin()) if call.sin is None else (first, look_up(call.sin))
    if form.scale != 1:
        cos, sin = cos * form.scale, sin * form.scale
    return shaped(cos, 1.0), shaped(sin, 0.0)


def _positions(call: RopeCall) -> tuple[Tensor, Tensor]:
    """Gives each token's position, [1 or batch, length], and whether it belongs to a sequence at all."""
    form, x = call.form, call.first
    length: int | Tensor = x.shape[LAYOUT_AXES[form.layout][1]]
    index = torch.arange(x.shape[LAYOUT_AXES[form.layout][1]], device=x.device)[None]
    in_a_sequence = index >= 0
    offsets = 0 if call.offsets is None else call.offsets[:, None]
    if call.cu_seqlens is not None:
        bounds = call.cu_seqlens.long() // form.cp_size
        in_a_sequence = (index >= bounds[0]) & (index < bounds[-1])
        sequence = (torch.searchsorted(bounds, index, right=True) - 1).clamp(0, bounds.shape[0] - 2)
        index, length = index - bounds[sequence], bounds[sequence + 1] - bounds[sequence]
        offsets = 0 if call.offsets is None else call.offsets[sequence]
    if form.cp_size > 1:
        # Of 2 * cp_size chunks, a rank holds number cp_rank and its mirror image from the end.
        chunk = length // 2
        index = index + chunk * torch.where(index < chunk, form.cp_rank, 2 * form.cp_size - form.cp_rank - 2)
    return index + offsets, in_a_sequence

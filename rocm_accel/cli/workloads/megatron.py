"""Calls in Megatron's forms: through the public ops, Transformer Engine and Apex."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rocm_accel import attention, report, rope
from rocm_accel.cli import session
from rocm_accel.cli.comparison import Work
from rocm_accel.cli.workloads.description import BATCH, DOCUMENTS, Geometry, Inputs, Workload
from rocm_accel.settings import DIRECT

#: From a tensor, its table of angles and any bounds.
Rotation = Callable[[Tensor, Tensor, Tensor | None], Tensor]


def _direct() -> Rotation:
    return lambda x, angles, bounds: rope(
        x, angles=angles.flatten(1), layout="sbhd" if bounds is None else "thd", cu_seqlens=bounds
    )


def _transformer_engine() -> Rotation:
    importlib.import_module("transformer_engine.pytorch")
    from rocm_accel.adapters.transformer_engine.locations import home_of

    apply = home_of("FusedRoPEFunc").apply_rotary_pos_emb
    return lambda x, angles, bounds: apply(
        x, angles, tensor_format="sbhd" if bounds is None else "thd", fused=True, cu_seqlens=bounds
    )


def _apex() -> Rotation:
    module = importlib.import_module("apex.transformer.functional.fused_rope")
    return lambda x, angles, bounds: (
        module.fused_apply_rotary_pos_emb(x, angles)
        if bounds is None
        else module.fused_apply_rotary_pos_emb_thd(x, bounds, angles)
    )


_ROTATIONS = {DIRECT: _direct, "transformer_engine": _transformer_engine, "apex": _apex}


def workloads(geometry: Geometry, lengths: Sequence[int]) -> list[Workload]:
    with session.enabled():
        states = {name: host["state"] for name, host in report().to_dict()["hosts"].items()}
    rotations = {
        host: find for host, find in _ROTATIONS.items() if states.get(host) not in ("absent", "unsupported")
    }
    for find in rotations.values():
        # Before SDPA runs: TE may bring another cuDNN, which cannot be loaded after torch's.
        # An import that fails here fails again in that host's jobs, which show why.
        with contextlib.suppress(Exception):
            find()
    found = [
        Workload(
            host, "rope", f"{form}, {BATCH * n} tokens", functools.partial(_rope, find, geometry, form, n)
        )
        for host, find in rotations.items()
        for form in ("dense", "packed")
        for n in lengths
    ]
    return found + [
        Workload(
            DIRECT, "attention", f"{form}, {BATCH * n} tokens", functools.partial(_attend, geometry, form, n)
        )
        for form in ("causal", "window", "packed")
        for n in lengths
    ]


def _bounds(tokens: int, device: torch.device | str) -> Tensor:
    return torch.arange(DOCUMENTS + 1, dtype=torch.int32, device=device) * (tokens // DOCUMENTS)


def _rope(find: Callable[[], Rotation], geometry: Geometry, form: str, length: int, inputs: Inputs) -> Work:
    rotate, packed = find(), form == "packed"
    x = inputs.random(*([BATCH * length] if packed else [length, BATCH]), geometry.heads, geometry.head_dim)
    angles = inputs.random(length, 1, 1, geometry.head_dim).float()
    bounds = _bounds(BATCH * length, inputs.device) if packed else None
    return inputs.both_passes(lambda: [rotate(x, angles, bounds)], [x])


def _attend(geometry: Geometry, form: str, length: int, inputs: Inputs) -> Work:
    tokens = [BATCH * length] if form == "packed" else [BATCH, length]
    heads = (geometry.heads, geometry.key_heads, geometry.key_heads)
    tensors = [inputs.random(*tokens, count, geometry.head_dim) for count in heads]
    options: dict[str, Any] = {
        "window": (length // 4, 0) if form == "window" else None,
        "cu_seqlens_q": _bounds(BATCH * length, "cpu") if form == "packed" else None,
    }
    return inputs.both_passes(lambda: [attention(*tensors, causal=True, **options)], tensors)

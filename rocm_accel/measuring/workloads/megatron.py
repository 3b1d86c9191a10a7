"""RoPE in Megatron's forms, through Transformer Engine, Apex and Megatron's own code."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable, Sequence
from types import ModuleType

import torch
from torch import Tensor

from rocm_accel import report
from rocm_accel.adapters.megatron import HOST as MEGATRON
from rocm_accel.adapters.megatron import ROPE_MODULE
from rocm_accel.adapters.transformer_engine.locations import home_of
from rocm_accel.measuring import session
from rocm_accel.measuring.timing import Work
from rocm_accel.measuring.workloads.description import BATCH, DOCUMENTS, Workload, with_backward
from rocm_accel.routing.samples import Inputs, ModelShape

#: A rotation takes a tensor, its table of angles and any bounds of packed sequences.
Rotation = Callable[[Tensor, Tensor, Tensor | None], Tensor]
#: YaRN scales gpt-oss's rotations by this.
YARN_SCALE = 1.3466


def te_rope_module() -> ModuleType:
    importlib.import_module("transformer_engine.pytorch")
    return home_of("FusedRoPEFunc")


def transformer_engine() -> Rotation:
    apply = te_rope_module().apply_rotary_pos_emb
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


def _unfused() -> Rotation:
    module = importlib.import_module(ROPE_MODULE)
    return lambda x, angles, bounds: module._apply_rotary_pos_emb_bshd(x, angles, mscale=YARN_SCALE)


_ROTATIONS = {"transformer_engine": transformer_engine, "apex": _apex, MEGATRON: _unfused}


def workloads(model: ModelShape, lengths: Sequence[int]) -> list[Workload]:
    with session.enabled():
        states = {name: host["state"] for name, host in report().to_dict()["hosts"].items()}
    rotations = {
        host: find for host, find in _ROTATIONS.items() if states.get(host) not in ("absent", "unsupported")
    }
    for find in rotations.values():
        # TE is imported before SDPA runs, since it may bring a cuDNN that cannot be loaded after torch's.
        # An import that fails here fails again in that host's jobs, which show why.
        with contextlib.suppress(Exception):
            find()
    return [
        Workload(
            host, "rope", f"{form}, {BATCH * n} tokens", functools.partial(rope_work, find, model, form, n)
        )
        for host, find in rotations.items()
        # Megatron's packed function needs a process group.
        for form in (("dense",) if host == MEGATRON else ("dense", "packed"))
        for n in lengths
    ]


def rope_work(
    find: Callable[[], Rotation], model: ModelShape, form: str, length: int, inputs: Inputs
) -> Work:
    rotate, packed = find(), form == "packed"
    x = inputs.random(*([BATCH * length] if packed else [length, BATCH]), model.heads, model.head_dim)
    angles = inputs.random(length, 1, 1, model.head_dim).float()
    bounds = None
    if packed:
        bounds = torch.arange(DOCUMENTS + 1, dtype=torch.int32, device=x.device) * (len(x) // DOCUMENTS)
    return with_backward(lambda: [rotate(x, angles, bounds)], [x], inputs)

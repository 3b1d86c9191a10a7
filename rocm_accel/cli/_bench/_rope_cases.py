"""RoPE alone: in Megatron's layout with angles, and as transformers calls it."""

from __future__ import annotations

import functools
import importlib.util
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import _reference, rope
from ..._rope_call import RopeCall, RopeForm
from .. import _session
from ._case import OURS, Case, Contender, Rig, Work, first_module, is_installed

_TOKENS, _BATCH, _SEQUENCES = 8192, 2, 32
Rotation = Callable[..., Sequence[Tensor]]


def _angles(positions: int, head_dim: int, device: torch.device) -> Tensor:
    frequencies = 10000.0 ** -(torch.arange(0, head_dim, 2, device=device) / head_dim)
    return torch.outer(torch.arange(positions, device=device), frequencies).repeat(1, 2)


class _Pass:
    """One direction of a call, which makes each rotation into a contender."""

    def __init__(self, call: RopeCall, backward: bool) -> None:
        self._inputs = call.tensors
        self._grads = tuple(torch.randn_like(x) for x in call.tensors) if backward else None
        if self._grads is not None:
            call = call._replace(tensors=self._grads, form=call.form.transpose())
        self.operand = call.tensors[0]
        self.expected = [y.float() for y in _reference.rope(call)]

    def work(self, rotate: Rotation) -> Work:
        # Copies, because some peers write to their arguments.
        inputs = [x.clone().requires_grad_(self._grads is not None) for x in self._inputs]
        if self._grads is None:
            return lambda: rotate(*inputs)
        outs, grads = rotate(*(x.clone() for x in inputs)), [grad.clone() for grad in self._grads]
        return lambda: torch.autograd.grad(outs, inputs, grads, retain_graph=True)

    def contender(self, name: str, find: Callable[[], Rotation], **options: Any) -> Contender:
        return Contender.of(name, lambda: self.work(find()), **options)

    def copy(self) -> Contender:
        return Contender.of("copy", lambda: lambda: [x.clone() for x in self._inputs])._replace(checked=False)


def _megatron_case(rig: Rig, heads: int, head_dim: int, packed: bool, backward: bool) -> Case:
    length = rig.length(_TOKENS)
    x, angles = rig.random(length, _BATCH, heads, head_dim), _angles(length, head_dim, rig.device)
    layout, bounds = "sbhd", None
    if packed:
        x, layout = x.flatten(0, 1), "thd"
        bounds = torch.arange(_SEQUENCES + 1, device=rig.device, dtype=torch.int32) * (len(x) // _SEQUENCES)
    timed = _Pass(
        RopeCall((x,), angles, None, RopeForm(layout, head_dim), x.dtype, cu_seqlens=bounds), backward
    )
    freqs = angles[:, None, None]

    def ours() -> Rotation:
        return lambda x: [rope(x, angles=angles, layout=layout, cu_seqlens=bounds)]

    def transformer_engine() -> Rotation:
        paths = ("attention.rope", "dot_product_attention.rope", "attention")
        apply = first_module(*(f"transformer_engine.pytorch.{path}" for path in paths)).apply_rotary_pos_emb
        return lambda x: [apply(x, freqs, tensor_format=layout, fused=True, cu_seqlens=bounds)]

    def aiter() -> Work:
        module = first_module("aiter.ops.triton.rope.rope", "aiter.ops.triton.rope")
        kernel = getattr(module, f"rope{'_thd' * packed}_{'bwd' if backward else 'fwd'}")
        arguments = (timed.operand, *([bounds] if packed else []), freqs)
        return lambda: [kernel(*arguments, rotate_style=0, reuse_freqs_front_part=False, nope_first=False)]

    contenders = [timed.copy(), timed.contender(OURS, ours)]
    if is_installed("transformer_engine", rig):
        contenders.append(timed.contender("TE fused", transformer_engine))
    if is_installed("aiter", rig) and _is_amd_aiter():
        contenders.append(Contender.of("AITER Triton", aiter))
    return Case(contenders, "kernel", timed.expected)


def _is_amd_aiter() -> bool:
    """An unrelated package has the same name."""
    folders = getattr(importlib.util.find_spec("aiter"), "submodule_search_locations", None) or ()
    return any(os.path.isdir(os.path.join(folder, "ops", "triton")) for folder in folders)


def _transformers_case(rig: Rig, batch: int, tokens: int, backward: bool) -> Case:
    from transformers.models.llama import modeling_llama

    length, head_dim = rig.length(tokens), 128
    q, k = (rig.random(batch, length, heads, head_dim).transpose(1, 2) for heads in (32, 8))
    angles = _angles(length + 1, head_dim, rig.device)[None, 1:]
    cos, sin = angles.cos().to(rig.dtype), angles.sin().to(rig.dtype)
    timed = _Pass(RopeCall((q, k), cos, sin, RopeForm("bhsd", head_dim), q.dtype), backward)

    def with_tables(function: Rotation) -> Rotation:
        return lambda q, k: function(q, k, cos, sin)

    def live() -> Rotation:
        return with_tables(modeling_llama.apply_rotary_pos_emb)

    def compiled() -> Rotation:
        torch.compiler.reset()
        return torch.compile(live(), dynamic=False)

    def liger() -> Rotation:
        return with_tables(first_module("liger_kernel.transformers.rope").liger_rotary_pos_emb)

    contenders = [timed.contender("stock", live), timed.contender(OURS, live, within=_session.enabled)]
    if rig.device.type == "cuda":
        contenders.append(timed.contender("torch.compile", compiled))
    if is_installed("liger_kernel", rig):
        contenders.append(timed.contender("Liger (in place)", liger))
    if tokens == 1:
        return Case(contenders, "call", timed.expected)
    return Case([timed.copy(), *contenders], "kernel", timed.expected)


_DIRECTIONS = {"forward": False, "backward": True}
CASES: dict[str, Callable[[Rig], Case]] = {
    **{
        f"rope-{form}-{heads}x{head_dim}-{direction}": functools.partial(
            _megatron_case, heads=heads, head_dim=head_dim, packed=form == "packed", backward=backward
        )
        for form in ("sbhd", "packed")
        for heads, head_dim in ((32, 128), (8, 128), (64, 64))
        for direction, backward in _DIRECTIONS.items()
    },
    **{
        f"rope-transformers-{direction}": functools.partial(
            _transformers_case, batch=_BATCH, tokens=_TOKENS, backward=backward
        )
        for direction, backward in _DIRECTIONS.items()
    },
    "rope-one-token": functools.partial(_transformers_case, batch=8, tokens=1, backward=False),
}

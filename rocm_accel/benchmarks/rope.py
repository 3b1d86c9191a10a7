"""RoPE alone: in Megatron's layout with angles, and as transformers calls it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from rocm_accel import rope
from rocm_accel.benchmarks.peers import OURS, OURS_IN_TE, first_module, has_aiter, is_installed
from rocm_accel.measuring import session
from rocm_accel.measuring.comparison import Comparison, Contender, Setup, Work
from rocm_accel.ops.rope.backends import aiter_triton as aiter_rope
from rocm_accel.ops.rope.call import RopeCall, RopeForm
from rocm_accel.ops.rope.reference import reference_rope

TOKENS, BATCH, _SEQUENCES = 8192, 2, 32
#: Heads, and their size.
SHAPES = ((32, 128), (8, 128), (64, 64))
Rotation = Callable[..., Sequence[Tensor]]


def rotary_angles(positions: int, head_dim: int, device: torch.device) -> Tensor:
    frequencies = 10000.0 ** -(torch.arange(0, head_dim, 2, device=device) / head_dim)
    return torch.outer(torch.arange(positions, device=device), frequencies).repeat(1, 2)


class Pass:
    """One direction of a call, which makes each rotation into a contender."""

    def __init__(self, call: RopeCall, backward: bool) -> None:
        self._inputs = call.tensors()
        self._grads = tuple(torch.randn_like(x) for x in call.tensors()) if backward else None
        if self._grads is not None:
            call = call.rotating(*self._grads)._replace(form=call.form.transpose())
        self.operand = call.first
        self.expected = [y.float() for y in reference_rope(call)]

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


def _megatron_case(setup: Setup, heads: int, head_dim: int, sequences: int, backward: bool) -> Comparison:
    length, packed = setup.length(TOKENS), sequences > 0
    x, angles = setup.random(length, BATCH, heads, head_dim), rotary_angles(length, head_dim, setup.device)
    layout, bounds = "sbhd", None
    if packed:
        x, layout = x.flatten(0, 1), "thd"
        bounds = torch.arange(sequences + 1, device=setup.device, dtype=torch.int32) * len(x) // sequences
    timed = Pass(
        RopeCall.of((x,), angles, None, RopeForm(layout, head_dim), x.dtype, cu_seqlens=bounds), backward
    )
    freqs = angles[:, None, None]

    def ours() -> Rotation:
        return lambda x: [rope(x, angles=angles, layout=layout, cu_seqlens=bounds)]

    def transformer_engine() -> Rotation:
        apply = _te_rope().apply_rotary_pos_emb
        return lambda x: [apply(x, freqs, tensor_format=layout, fused=True, cu_seqlens=bounds)]

    def aiter() -> Work:
        module = aiter_rope.installed().load()
        kernel = getattr(module, f"rope{'_thd' * packed}_{'bwd' if backward else 'fwd'}")
        arguments = (timed.operand, *([bounds] if packed else []), freqs)
        return lambda: [kernel(*arguments, rotate_style=0, reuse_freqs_front_part=False, nope_first=False)]

    contenders = [timed.copy(), timed.contender(OURS, ours)]
    if is_installed("transformer_engine", setup):
        contenders.append(timed.contender("TE fused", transformer_engine))
        contenders.append(timed.contender(OURS_IN_TE, transformer_engine, within=session.enabled))
    if has_aiter(setup.device):
        contenders.append(Contender.of("AITER Triton", aiter))
    return Comparison(contenders, "kernel", timed.expected)


def _te_rope() -> ModuleType:
    paths = ("attention.rope", "dot_product_attention.rope", "attention")
    return first_module(*(f"transformer_engine.pytorch.{path}" for path in paths))


def _qkv_case(setup: Setup, backward: bool) -> Comparison:
    """Megatron's packed projection: 8 groups of four query heads, a key head and a value head."""
    length, head_dim = setup.length(TOKENS), 128
    sizes, angles = [4 * head_dim, head_dim, head_dim], rotary_angles(length, head_dim, setup.device)
    qkv, freqs = setup.random(length, BATCH, 8, sum(sizes)).requires_grad_(backward), angles[:, None, None]
    grads = [setup.random(length, BATCH, heads, head_dim) for heads in (32, 8, 8)]

    def work(rotate: Rotation) -> Work:
        if not backward:
            return lambda: rotate(qkv)
        outs = rotate(qkv)
        return lambda: torch.autograd.grad(outs, qkv, [g.to(outs[0].dtype) for g in grads], retain_graph=True)

    def split(qkv: Tensor) -> list[Tensor]:
        return [x.reshape(length, BATCH, -1, head_dim) for x in qkv.split(sizes, 3)]

    def ours(qkv: Tensor) -> Sequence[Tensor]:
        q, k, v = split(qkv)
        return (*rope(q, k, angles=angles, layout="sbhd"), v.contiguous())

    def exact(qkv: Tensor) -> Sequence[Tensor]:
        q, k, v = split(qkv.float())
        call = RopeCall.of((q, k), angles, None, RopeForm("sbhd", head_dim), q.dtype)
        return (*reference_rope(call, q.dtype), v)

    def transformer_engine() -> Work:
        return work(lambda qkv: _te_rope().apply_fused_qkv_rotary_pos_emb(qkv, freqs, freqs, sizes))

    contenders = [Contender.of("copy", lambda: lambda: [qkv.detach().clone()])._replace(checked=False)]
    contenders.append(Contender.of(OURS, lambda: work(ours)))
    if is_installed("transformer_engine", setup):
        contenders.append(Contender.of("TE fused", transformer_engine))
        contenders.append(Contender.of(OURS_IN_TE, transformer_engine, session.enabled))
    return Comparison(contenders, "kernel", [result.detach() for result in work(exact)()])


def _transformers_case(setup: Setup, batch: int, tokens: int, backward: bool) -> Comparison:
    from transformers.models.llama import modeling_llama

    length, head_dim = setup.length(tokens), 128
    q, k = (setup.random(batch, length, heads, head_dim).transpose(1, 2) for heads in (32, 8))
    angles = rotary_angles(length + 1, head_dim, setup.device)[None, 1:]
    cos, sin = angles.cos().to(setup.dtype), angles.sin().to(setup.dtype)
    timed = Pass(RopeCall.of((q, k), cos, sin, RopeForm("bhsd", head_dim), q.dtype), backward)

    def with_tables(function: Rotation) -> Rotation:
        return lambda q, k: function(q, k, cos, sin)

    def live() -> Rotation:
        return with_tables(modeling_llama.apply_rotary_pos_emb)

    def compiled() -> Rotation:
        torch.compiler.reset()
        return torch.compile(live(), dynamic=False)

    def liger() -> Rotation:
        return with_tables(first_module("liger_kernel.transformers.rope").liger_rotary_pos_emb)

    contenders = [timed.contender("stock", live), timed.contender(OURS, live, within=session.enabled)]
    if setup.device.type == "cuda":
        contenders.append(timed.contender("torch.compile", compiled))
    if is_installed("liger_kernel", setup):
        contenders.append(timed.contender("Liger (in place)", liger))
    if tokens == 1:
        return Comparison(contenders, "call", timed.expected)
    return Comparison([timed.copy(), *contenders], "kernel", timed.expected)


_DIRECTIONS = {"forward": False, "backward": True}
CASES: dict[str, Callable[[Setup], Comparison]] = {
    **{
        f"rope-{form}-{heads}x{head_dim}-{direction}": functools.partial(
            _megatron_case, heads=heads, head_dim=head_dim, sequences=sequences, backward=backward
        )
        for form, sequences in (("sbhd", 0), ("packed", _SEQUENCES))
        for heads, head_dim in SHAPES
        for direction, backward in _DIRECTIONS.items()
    },
    **{
        f"rope-sequences-{sequences}": functools.partial(
            _megatron_case, heads=8, head_dim=128, sequences=sequences, backward=False
        )
        for sequences in (8, 128, 2048)
    },
    **{
        f"rope-qkv-{direction}": functools.partial(_qkv_case, backward=backward)
        for direction, backward in _DIRECTIONS.items()
    },
    **{
        f"rope-transformers-{direction}": functools.partial(
            _transformers_case, batch=BATCH, tokens=TOKENS, backward=backward
        )
        for direction, backward in _DIRECTIONS.items()
    },
    "rope-one-token": functools.partial(_transformers_case, batch=8, tokens=1, backward=False),
}

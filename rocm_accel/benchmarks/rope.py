"""RoPE alone: in Megatron's layout with angles, and as transformers calls it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from itertools import product

import torch
from torch import Tensor

from rocm_accel import rope
from rocm_accel.benchmarks.comparison import OURS, OURS_IN_TE, Cases, Comparison, Setup
from rocm_accel.measuring import session
from rocm_accel.measuring.timing import Contender, Work
from rocm_accel.measuring.workloads import megatron
from rocm_accel.ops.rope.backends import aiter_triton
from rocm_accel.registry import HOST_BACKEND
from rocm_accel.routing.samples import Inputs, ModelShape

_TOKENS, _BATCH, _SEQUENCES = 8192, 2, 32
#: Each is a number of heads and their size.
_SHAPES = ((32, 128), (8, 128), (64, 64))
_DIRECTIONS = {"forward": False, "backward": True}
_Rotate = Callable[..., Sequence[Tensor]]


def cases(setup: Setup) -> Cases:
    for (heads, head_dim), (direction, backward) in product(_SHAPES, _DIRECTIONS.items()):
        name, case = f"{heads}x{head_dim}-{direction}", partial(_megatron, setup, heads, head_dim, backward)
        yield f"rope-sbhd-{name}", case
        yield f"rope-packed-{name}", partial(case, _SEQUENCES)
        if setup.has_aiter():
            yield f"aiter-rope-{name}", partial(_beside_aiter, case)
    for sequences in (8, 128, 2048):
        yield f"rope-sequences-{sequences}", partial(_megatron, setup, 8, 128, False, sequences)
    for direction, backward in _DIRECTIONS.items():
        yield f"rope-qkv-{direction}", partial(_qkv, setup, backward)
        yield f"rope-transformers-{direction}", partial(_transformers, setup, _BATCH, _TOKENS, backward)
    yield "rope-one-token", partial(_transformers, setup, 8, 1, False)
    if setup.has("transformer_engine"):
        yield "rope-small-call", partial(_small_call, setup)


class _Pass:
    """One direction of a call, which makes any rotation into work. With ``grads`` it is the backward."""

    def __init__(self, ours: _Rotate, inputs: Sequence[Tensor], grads: Sequence[Tensor]) -> None:
        self._ours, self._inputs, self._grads = ours, inputs, grads
        self.copy = Contender("copy", lambda: lambda: [x.clone() for x in inputs], checked=False)
        with session.under(session.only("rope", HOST_BACKEND, hosts=())):
            self.expected = [y.float() for y in self.work(ours, torch.float64)()]

    def work(self, rotate: _Rotate, dtype: torch.dtype | None = None) -> Work:
        # The tensors are copied, because some peers write to their arguments.
        inputs = [x.to(dtype=dtype, copy=True).requires_grad_(bool(self._grads)) for x in self._inputs]
        if not self._grads:
            return lambda: rotate(*inputs)
        outs = rotate(*(x.clone() for x in inputs))
        grads = [x.to(dtype=dtype, copy=True) for x in self._grads]
        return lambda: torch.autograd.grad(outs, inputs, grads, retain_graph=True)

    def beside_a_copy(self, peers: list[Contender]) -> Comparison:
        ours = Contender(OURS, partial(self.work, self._ours))
        return Comparison([self.copy, ours, *peers], "kernel", self.expected)


def angles_of(positions: int, head_dim: int, device: torch.device) -> Tensor:
    frequencies = 10000.0 ** -(torch.arange(0, head_dim, 2, device=device) / head_dim)
    return torch.outer(torch.arange(positions, device=device), frequencies).repeat(1, 2)


def _in_te(setup: Setup, make_work: Callable[[], Work]) -> list[Contender]:
    contenders = [Contender("TE fused", make_work), Contender(OURS_IN_TE, make_work, session.enabled)]
    return contenders if setup.has("transformer_engine") else []


def _megatron(setup: Setup, heads: int, head_dim: int, backward: bool, sequences: int = 0) -> Comparison:
    length, packed = setup.length(_TOKENS), sequences > 0
    x, angles = setup.random(length, _BATCH, heads, head_dim), angles_of(length, head_dim, setup.device)
    layout, bounds = "sbhd", None
    if packed:
        x, layout = x.flatten(0, 1), "thd"
        bounds = torch.arange(sequences + 1, device=setup.device, dtype=torch.int32) * len(x) // sequences
    freqs, grads = angles[:, None, None], [torch.randn_like(x)] if backward else []

    def ours(x: Tensor) -> list[Tensor]:
        return [rope(x, angles=angles, layout=layout, cu_seqlens=bounds)]

    def transformer_engine() -> Work:
        rotate = megatron.transformer_engine()
        return timed.work(lambda x: [rotate(x, freqs, bounds)])

    def aiter() -> Work:
        module = aiter_triton.installed().load()
        kernel = getattr(module, f"rope{'_thd' * packed}_{'bwd' if backward else 'fwd'}")
        arguments = (*(grads or [x]), *([bounds] if packed else []), freqs)
        return lambda: [kernel(*arguments, rotate_style=0, reuse_freqs_front_part=False, nope_first=False)]

    timed = _Pass(ours, [x], grads)
    peers = [Contender("AITER Triton", aiter)] if setup.has_aiter() else []
    return timed.beside_a_copy([*_in_te(setup, transformer_engine), *peers])


def _beside_aiter(megatron_case: Callable[[], Comparison]) -> Comparison:
    """Shows what our layer adds to a direct call of AITER's Triton kernel."""
    case, named = megatron_case(), partial(session.enabled, rope="aiter-triton", strict=True)
    _, ours, *_, aiter = case.contenders
    return case._replace(contenders=[aiter._replace(name="direct call"), ours._replace(within=named)])


def _qkv(setup: Setup, backward: bool) -> Comparison:
    """Megatron's packed projection has 8 groups of four query heads, a key head and a value head."""
    length, head_dim = setup.length(_TOKENS), 128
    sizes, angles = [4 * head_dim, head_dim, head_dim], angles_of(length, head_dim, setup.device)
    qkv, freqs = setup.random(length, _BATCH, 8, sum(sizes)), angles[:, None, None]
    grads = [setup.random(length, _BATCH, heads, head_dim) for heads in (32, 8, 8) if backward]

    def ours(qkv: Tensor) -> Sequence[Tensor]:
        q, k, v = (x.reshape(length, _BATCH, -1, head_dim) for x in qkv.split(sizes, 3))
        return (*rope(q, k, angles=angles, layout="sbhd"), v.contiguous())

    def fused(qkv: Tensor) -> Sequence[Tensor]:
        return megatron.te_rope_module().apply_fused_qkv_rotary_pos_emb(qkv, freqs, freqs, sizes)

    timed = _Pass(ours, [qkv], grads)
    return timed.beside_a_copy(_in_te(setup, partial(timed.work, fused)))


def _transformers(setup: Setup, batch: int, tokens: int, backward: bool) -> Comparison:
    from transformers.models.llama import modeling_llama

    length, head_dim = setup.length(tokens), 128
    inputs = [setup.random(batch, length, heads, head_dim).transpose(1, 2) for heads in (32, 8)]
    angles = angles_of(length + 1, head_dim, setup.device)[None, 1:]
    cos, sin = angles.cos().to(setup.dtype), angles.sin().to(setup.dtype)
    grads = [torch.randn_like(x) for x in inputs if backward]
    timed = _Pass(lambda q, k: [*rope(q, k, cos=cos, sin=sin, layout="bhsd")], inputs, grads)

    def with_tables(function: _Rotate) -> _Rotate:
        return lambda q, k: function(q, k, cos, sin)

    def live() -> Work:
        return timed.work(with_tables(modeling_llama.apply_rotary_pos_emb))

    def compiled() -> Work:
        torch.compiler.reset()
        return timed.work(torch.compile(with_tables(modeling_llama.apply_rotary_pos_emb), dynamic=False))

    def liger() -> Work:
        return timed.work(with_tables(import_module("liger_kernel.transformers.rope").liger_rotary_pos_emb))

    contenders = [Contender("stock", live), Contender(OURS, live, session.enabled)]
    if setup.device.type == "cuda":
        contenders.append(Contender("torch.compile", compiled))
    if setup.has("liger_kernel"):
        contenders.append(Contender("Liger (in place)", liger))
    if tokens == 1:
        return Comparison(contenders, "call", timed.expected)
    return Comparison([timed.copy, *contenders], "kernel", timed.expected)


def _small_call(setup: Setup) -> Comparison:
    """Both passes run on 512 tokens through Transformer Engine, where Python takes longer than the kernel."""

    def work(widen: bool = False) -> Work:
        inputs = Inputs(setup.device, setup.dtype, 0, widen)
        return megatron.rope_work(megatron.transformer_engine, ModelShape(), "dense", 256, inputs)

    contenders = [Contender("TE fused", work), Contender(OURS, work, session.enabled)]
    return Comparison(contenders, "call", [y.detach() for y in work(widen=True)()], rounds=10)

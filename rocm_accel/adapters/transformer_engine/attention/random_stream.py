"""TE's fused attention moves the generator on with every call, dropout or not. So must its replacement."""

from __future__ import annotations

import torch
from torch import Tensor

from rocm_accel.adapters.signature import Arguments
from rocm_accel.adapters.transformer_engine.locations import home_of

#: Philox hands out four numbers at a time.
_ROUNDING = 4


def draw(arguments: Arguments) -> Tensor:
    """The seed and offset that TE's kernel would have taken."""
    device, generator = arguments["q"].device, arguments.get("rng_gen")
    if generator is None:
        if device.type != "cuda":
            return unused(device)
        generator = torch.cuda.default_generators[device.index]
    seed, offset = generator.initial_seed(), generator.get_offset()
    generator.set_offset(offset + -(-_numbers(arguments) // _ROUNDING) * _ROUNDING)
    signed = [(value + 2**63) % 2**64 - 2**63 for value in (seed, offset)]
    return torch.tensor(signed, dtype=torch.int64, device="cpu").to(device, non_blocking=True)


def unused(device: torch.device) -> Tensor:
    """For a call that TE would have run on a path that draws nothing."""
    return torch.zeros(2, dtype=torch.int64, device=device)


def _numbers(arguments: Arguments) -> int:
    scores = arguments["max_seqlen_q"] * arguments["max_seqlen_kv"]
    module = home_of("fused_attn_fwd")
    kernels = getattr(module.FusedAttnBackend, "__members__", module.FusedAttnBackend)
    if (
        "F16_max512_seqlen" in kernels
        and arguments["fused_attention_backend"] == kernels["F16_max512_seqlen"]
    ):
        return -(-scores // module.BACKEND_F16m512_FP8_THREADS_PER_CTA)
    # Both kernels of ROCm's fork take this many too.
    return module.BACKEND_F16arb_ELTS_PER_THREADS

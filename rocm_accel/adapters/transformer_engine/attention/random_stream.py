"""TE's fused attention moves the generator on with every call, dropout or not. So must its replacement."""

from __future__ import annotations

import torch
from torch import Tensor

from rocm_accel.adapters.signature import Arguments
from rocm_accel.adapters.transformer_engine.locations import fused_kernels, home_of


def draw(arguments: Arguments) -> Tensor:
    """Return the seed and offset that TE's kernel would have taken, and move the generator on as far."""
    device, generator = arguments["q"].device, arguments.get("rng_gen")
    if generator is None:
        if device.type != "cuda":
            return unused(device)
        generator = torch.cuda.default_generators[device.index]
    seed, offset = generator.initial_seed(), generator.get_offset()
    # Philox hands out four numbers at a time.
    generator.set_offset(offset + -(-_numbers(arguments) // 4) * 4)
    signed = [(value + 2**63) % 2**64 - 2**63 for value in (seed, offset)]
    return torch.tensor(signed, dtype=torch.int64, device="cpu").to(device, non_blocking=True)


def unused(device: torch.device) -> Tensor:
    """Return the random state of a call that TE would have run unfused, which draws nothing."""
    return torch.zeros(2, dtype=torch.int64, device=device)


def _numbers(arguments: Arguments) -> int:
    scores = arguments["max_seqlen_q"] * arguments["max_seqlen_kv"]
    module, short_kernel = home_of("fused_attn_fwd"), fused_kernels().get("F16_max512_seqlen")
    if short_kernel is not None and arguments["fused_attention_backend"] == short_kernel:
        return -(-scores // module.BACKEND_F16m512_FP8_THREADS_PER_CTA)
    # Both kernels of ROCm's fork take this many too.
    return module.BACKEND_F16arb_ELTS_PER_THREADS

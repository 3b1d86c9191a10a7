# mypy: disable-error-code="import-not-found, import-untyped", allow-subclassing-any
"""Fused RoPE on AITER's kernels, for ROCm. Enabled by NVTE_USE_AITER_ROPE=1."""

import functools
import os
import re
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from packaging.version import Version

from transformer_engine.pytorch.attention.rope import FusedRoPEFunc

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
# AITER counts byte offsets in 32 bits, and before 0.1.12 launches an (s, b) grid of blocks.
_MAX_BYTES = 2**31 - 1
_MAX_BATCH = 2**16 - 1
_MAX_TOKENS = 2**23 - 1


def is_aiter_rope_enabled() -> bool:
    """Whether AITER RoPE was asked for. Raises if it was, but AITER cannot be used."""
    if os.getenv("NVTE_USE_AITER_ROPE", "0").lower() not in ("1", "true", "yes", "on"):
        return False
    try:
        _import_aiter()
    except Exception as e:
        # Importing AITER probes the GPU and may compile, so it fails in more ways than one.
        raise RuntimeError(
            f"NVTE_USE_AITER_ROPE is on, but AITER cannot be used ({e!r}). Install it from"
            " https://github.com/ROCm/aiter, and set AITER_JIT_DIR if its folder is read-only."
        ) from e
    return True


@functools.cache
def _import_aiter() -> ModuleType:
    import aiter  # pylint: disable=redefined-builtin

    if not hasattr(aiter, "rope_fwd_impl"):
        raise ImportError(f"{aiter} has no RoPE kernels")
    _check_version()
    # A read-only AITER builds in ~/.aiter/jit, but does not look for the result there.
    aiter.jit.__path__.append(aiter.jit.core.get_user_jit_dir())
    return aiter


def _check_version() -> None:
    """A build that lacked AITER's git tags passes: it cannot tell which release it is."""
    try:
        from aiter._version import __version__
    except ImportError:
        return
    release = Version(__version__).release
    if release > (0, 1, 0) and not (0, 1, 5) <= release < (0, 2):
        raise ImportError(f"AITER {__version__} is outside the supported >=0.1.5,<0.2")


@functools.cache
def _aiter_builds_for(device: torch.device) -> bool:
    arch = torch.cuda.get_device_properties(device).gcnArchName
    return re.match(r"gfx(90a|94|95|11|12)", arch) is not None


def _as_sbhd(t: torch.Tensor, tensor_format: str) -> torch.Tensor:
    return t.transpose(0, 1) if tensor_format == "bshd" else t


def _can_use_aiter(t: torch.Tensor, freqs: torch.Tensor, tensor_format: str) -> bool:
    """AITER checks little, and a failed check aborts the process, so check everything here."""
    if torch.compiler.is_compiling() or tensor_format not in ("sbhd", "bshd"):
        return False
    if not (t.is_cuda and freqs.device == t.device and t.dim() == freqs.dim() == 4):
        return False
    s, b, _, d = _as_sbhd(t, tensor_format).shape
    return (
        _aiter_builds_for(t.device)
        and t.dtype in _DTYPES
        and freqs.shape[0] >= s
        and freqs.shape[1:3] == (1, 1)
        and 0 < freqs.shape[3] <= d
        and freqs.shape[3] % 2 == 0
        and 0 < t.nbytes <= _MAX_BYTES
        and freqs.numel() * 4 <= _MAX_BYTES
        and b <= _MAX_BATCH
        and s * b <= _MAX_TOKENS
    )


def _rotate(
    kernel: Callable[..., None],
    t: torch.Tensor,
    freqs: torch.Tensor,
    tensor_format: str,
    interleaved: bool,
) -> torch.Tensor:
    """Run one of AITER's kernels. The output is contiguous, like that of TE's own."""
    last_offset = sum((size - 1) * step for size, step in zip(t.shape, t.stride(), strict=True))
    if t.stride(-1) != 1 or (last_offset + 1) * t.element_size() > _MAX_BYTES:
        t = t.contiguous()
    output = t.new_empty(t.shape)
    with torch.cuda.device_of(t):
        kernel(
            _as_sbhd(output, tensor_format),
            _as_sbhd(t, tensor_format),
            freqs,
            int(interleaved),  # rotate_style
            False,  # reuse_freqs_front_part
            False,  # nope_first
        )
    return output


class AiterFusedRoPEFunc(FusedRoPEFunc):
    """FusedRoPEFunc on AITER. `thd`, start positions and context parallelism keep TE's kernel."""

    @staticmethod
    def has_aiter_rope() -> bool:
        """Whether AITER's kernels are in use."""
        return True

    @staticmethod
    def forward(
        ctx: Any,
        t: torch.Tensor,
        freqs: torch.Tensor,
        start_positions: torch.Tensor | None = None,
        tensor_format: str = "sbhd",
        interleaved: bool = False,
        cu_seqlens: torch.Tensor | None = None,
        cp_size: int = 1,
        cp_rank: int = 0,
    ) -> torch.Tensor:
        """Fused RoPE forward."""
        starts_at_zero = start_positions is None and cp_size == 1
        ctx.use_aiter = starts_at_zero and _can_use_aiter(t, freqs, tensor_format)
        if not ctx.use_aiter:
            options = (start_positions, tensor_format, interleaved, cu_seqlens, cp_size, cp_rank)
            return FusedRoPEFunc.forward(ctx, t, freqs, *options)
        freqs = freqs.float().contiguous()
        ctx.save_for_backward(freqs)
        ctx.layout = (tensor_format, interleaved)
        return _rotate(_import_aiter().rope_fwd_impl, t, freqs, *ctx.layout)

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        """Fused RoPE backward."""
        if not ctx.use_aiter:
            return FusedRoPEFunc.backward(ctx, grad_output)
        (freqs,) = ctx.saved_tensors
        grad_input = _rotate(_import_aiter().rope_bwd_impl, grad_output, freqs, *ctx.layout)
        return grad_input, None, None, None, None, None, None, None

# mypy: disable-error-code="import-not-found, import-untyped", allow-subclassing-any
"""Fused RoPE on AITER's kernels, with the native kernels for the calls that AITER cannot take.

AITER checks little of what it assumes, and from 0.1.20 a failed check aborts the process. So a
call reaches it only after every check has passed here. An invalid call goes to the native
kernel, which raises its usual error.
"""

import functools
import importlib
import os
import re
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from packaging.version import Version
from torch import Tensor

from apex.transformer.functional import fused_rope

# From 1.7 the native kernels have classes of their own.
_Native = getattr(fused_rope, "FusedRoPEFuncApex", fused_rope.FusedRoPEFunc)
_NativeCached = getattr(fused_rope, "FusedRoPECachedFuncApex", fused_rope.FusedRoPECachedFunc)
_NativeTHD = getattr(fused_rope, "FusedRoPETHDFuncApex", fused_rope.FusedRoPETHDFunc)
_Native2D = getattr(fused_rope, "FusedRoPE2DFuncApex", fused_rope.FusedRoPE2DFunc)

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
# AITER counts offsets and threads in 32 bits, and before 0.1.12 launches an (s, b) grid.
_MAX_INT32 = 2**31 - 1
_MAX_BATCH = 2**16 - 1
_MAX_TOKENS = 2**23 - 1


class LazyExtension:
    """Stands for the native extension, which need not be built until a call falls back to it."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(importlib.import_module("fused_rotary_positional_embedding"), name)


def is_aiter_enabled() -> bool:
    """Whether AITER is wanted, installed and working."""
    switch = os.environ.get("USE_ROCM_AITER_ROPE_BACKEND") or "1"
    if switch.lower() not in ("1", "true", "yes", "on"):
        return False
    try:
        _import_aiter()
    except Exception as e:
        # Importing AITER probes the GPU and may compile, so it fails in more ways than one.
        if not (isinstance(e, ModuleNotFoundError) and e.name == "aiter"):
            warnings.warn(f"Using the native apex kernel for RoPE: {e!r}", stacklevel=2)
        return False
    return True


@functools.cache
def _import_aiter() -> ModuleType:
    import aiter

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


def _can_use_aiter(t: Tensor, ndim: int, *tables: Tensor) -> bool:
    """The checks that all four variants share."""
    return (
        fused_rope.AITER_ROPE_BACKEND
        and not torch.compiler.is_compiling()
        and t.is_cuda
        and _aiter_builds_for(t.device)
        and t.dim() == ndim
        and t.dtype in _DTYPES
        and 0 < t.nbytes <= _MAX_INT32
        and tables[0].dtype in (torch.float32, t.dtype)
        and all(
            table.dim() == 4
            and (table.device, table.dtype) == (t.device, tables[0].dtype)
            and 0 < table.nbytes <= _MAX_INT32
            and table.shape[3] <= t.shape[-1]
            and table.shape[3] % 2 == 0
            for table in tables
        )
    )


def _fits_grid(s: int, b: int, table: Tensor) -> bool:
    return 0 < b <= _MAX_BATCH and s * b <= min(_MAX_TOKENS, _MAX_INT32 // table.shape[3])


def _can_use_aiter_sbhd(t: Tensor, *tables: Tensor) -> bool:
    return (
        _can_use_aiter(t, 4, *tables)
        and all(table.shape == (t.shape[0], 1, 1, tables[0].shape[3]) for table in tables)
        and _fits_grid(t.shape[0], t.shape[1], tables[0])
    )


def _rotate(kernel: Callable[..., None], t: Tensor, *args: Any, transpose: bool = False) -> Tensor:
    """Run one of AITER's kernels. The output has the layout of the native kernel's."""
    last_offset = sum((size - 1) * step for size, step in zip(t.shape, t.stride(), strict=True))
    if t.stride(-1) != 1 or (last_offset + 1) * t.element_size() > _MAX_INT32:
        t = t.contiguous()
    order = (1, 0, 2, 3) if transpose else tuple(range(t.dim()))
    output = torch.empty_permuted(t.shape, order, dtype=t.dtype, device=t.device)
    args = tuple(x.contiguous() if isinstance(x, Tensor) else x for x in args)
    with torch.cuda.device_of(t):
        # The last three are rotate_style, reuse_freqs_front_part and nope_first.
        kernel(output, t, *args, 0, False, False)
    return output


class GuardedRoPEFunc(torch.autograd.Function):
    """Fused RoPE for `sbhd` format."""

    @staticmethod
    def forward(ctx: Any, t: Tensor, freqs: Tensor, transpose_output_memory: bool = False) -> Any:
        ctx.use_aiter = _can_use_aiter_sbhd(t, freqs) and freqs.dtype == torch.float32
        if not ctx.use_aiter:
            return _Native.forward(ctx, t, freqs, transpose_output_memory)
        ctx.save_for_backward(freqs)
        ctx.transpose = transpose_output_memory
        return _rotate(_import_aiter().rope_fwd_impl, t, freqs, transpose=ctx.transpose)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Any:
        if not ctx.use_aiter:
            return _Native.backward(ctx, grad_output)
        kernel = _import_aiter().rope_bwd_impl
        grad_input = _rotate(kernel, grad_output, *ctx.saved_tensors, transpose=ctx.transpose)
        return grad_input, None, None


class GuardedRoPECachedFunc(torch.autograd.Function):
    """Fused RoPE for `sbhd` format, with cached cosines and sines."""

    @staticmethod
    def forward(
        ctx: Any, t: Tensor, cos_: Tensor, sin_: Tensor, transpose_output_memory: bool = False
    ) -> Any:
        ctx.use_aiter = _can_use_aiter_sbhd(t, cos_, sin_)
        if not ctx.use_aiter:
            return _NativeCached.forward(ctx, t, cos_, sin_, transpose_output_memory)
        ctx.save_for_backward(cos_, sin_)
        ctx.transpose = transpose_output_memory
        return _rotate(_import_aiter().rope_cached_fwd_impl, t, cos_, sin_, transpose=ctx.transpose)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Any:
        if not ctx.use_aiter:
            return _NativeCached.backward(ctx, grad_output)
        kernel = _import_aiter().rope_cached_bwd_impl
        grad_input = _rotate(kernel, grad_output, *ctx.saved_tensors, transpose=ctx.transpose)
        return grad_input, None, None, None


class GuardedRoPETHDFunc(torch.autograd.Function):
    """Fused RoPE for `thd` format. Both kernels trust the values in `cu_seqlens` alike."""

    @staticmethod
    def forward(ctx: Any, t: Tensor, cu_seqlens: Tensor, freqs: Tensor) -> Any:
        ctx.use_aiter = (
            _can_use_aiter(t, 3, freqs)
            and freqs.dtype == torch.float32
            and freqs.shape[1:3] == (1, 1)
            and cu_seqlens.dim() == 1
            and (cu_seqlens.device, cu_seqlens.dtype) == (t.device, torch.int32)
            and _fits_grid(freqs.shape[0], cu_seqlens.numel() - 1, freqs)
        )
        if not ctx.use_aiter:
            return _NativeTHD.forward(ctx, t, cu_seqlens, freqs)
        ctx.save_for_backward(cu_seqlens, freqs)
        return _rotate(_import_aiter().rope_thd_fwd_impl, t, cu_seqlens, freqs)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Any:
        if not ctx.use_aiter:
            return _NativeTHD.backward(ctx, grad_output)
        grad_input = _rotate(_import_aiter().rope_thd_bwd_impl, grad_output, *ctx.saved_tensors)
        return grad_input, None, None


class GuardedRoPE2DFunc(torch.autograd.Function):
    """Fused 2D RoPE for `bshd` format."""

    @staticmethod
    def forward(
        ctx: Any,
        t: Tensor,
        img_h: int,
        img_w: int,
        cos_h: Tensor,
        sin_h: Tensor,
        cos_w: Tensor,
        sin_w: Tensor,
    ) -> Any:
        tables = (cos_h, sin_h, cos_w, sin_w)
        ctx.use_aiter = (
            _can_use_aiter(t, 4, *tables)
            and t.shape[1] == img_h * img_w
            and all(x.shape[2] == 1 and 2 * x.shape[3] == t.shape[3] for x in tables)
            and min(cos_h.shape[1], sin_h.shape[1]) >= img_h
            and min(cos_w.shape[1], sin_w.shape[1]) >= img_w
            # Before 0.1.12 the image's width is a 16-bit axis of the grid, like the batch.
            and img_w <= _MAX_BATCH
            and _fits_grid(t.shape[1], t.shape[0], cos_h)
        )
        if not ctx.use_aiter:
            return _Native2D.forward(ctx, t, img_h, img_w, *tables)
        ctx.save_for_backward(*tables)
        ctx.img_size = (img_h, img_w)
        return _rotate(_import_aiter().rope_2d_fwd_impl, t, *tables, *ctx.img_size)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Any:
        if not ctx.use_aiter:
            return _Native2D.backward(ctx, grad_output)
        kernel = _import_aiter().rope_2d_bwd_impl
        grad_input = _rotate(kernel, grad_output, *ctx.saved_tensors, *ctx.img_size)
        return grad_input, None, None, None, None, None, None

# mypy: disable-error-code="import-not-found, import-untyped", allow-subclassing-any
"""Rotary embeddings on the kernels of an installed AITER, for AMD GPUs. Enabled by `TRANSFORMERS_USE_AITER_ROPE=1`."""

import functools
import re
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from packaging.version import Version

from ..utils.import_utils import is_env_variable_true, is_tracing


_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
# AITER counts byte offsets in 32 bits, and before 0.1.12 launches a (sequence, batch) grid of blocks.
_MAX_BYTES = 2**31 - 1
_MAX_BATCH = 2**16 - 1
_MAX_TOKENS = 2**23 - 1


def with_aiter_rope(use_kernel_forward_from_hub: Callable[..., Any]) -> Callable[..., Any]:
    """Make the decorator put AITER under each function marked `"rotary_pos_emb"`. A Hub kernel still goes first."""
    if not is_env_variable_true("TRANSFORMERS_USE_AITER_ROPE"):
        return use_kernel_forward_from_hub
    try:
        _import_aiter()
    except Exception as e:
        # Importing AITER probes the GPU and may compile, so it fails in more ways than one.
        raise RuntimeError(
            f"TRANSFORMERS_USE_AITER_ROPE is on, but AITER cannot be used ({e!r}). Install it from "
            "https://github.com/ROCm/aiter, and set AITER_JIT_DIR if its folder is read-only."
        ) from e

    @functools.wraps(use_kernel_forward_from_hub)
    def use_kernel_forward(layer_name: str, *args: Any, **kwargs: Any) -> Any:
        mark = use_kernel_forward_from_hub(layer_name, *args, **kwargs)
        return (lambda func: mark(_prefer_aiter(func))) if layer_name == "rotary_pos_emb" else mark

    return use_kernel_forward


@functools.cache
def _import_aiter() -> ModuleType:
    import aiter

    if not hasattr(aiter, "rope_cached_2c_fwd_impl"):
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


def _prefer_aiter(func: Callable[..., Any]) -> Callable[..., Any]:
    if not _rotates_like_llama(func):
        return func

    @functools.wraps(func)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        if len(args) == 4 and not kwargs and _can_use_aiter(*args):
            return _AiterRope.apply(*args, False)
        return func(*args, **kwargs)

    return wrapped


def _rotates_like_llama(func: Callable[..., Any]) -> bool:
    """Some marked functions pair channels in another way. Small integers make the comparison exact."""
    values = torch.randint(-8, 8, (4, 2, 3, 5, 8), generator=torch.Generator().manual_seed(0), device="cpu")
    q, k, cos, sin = values.bfloat16()
    expected = [x * cos[:, :1] + torch.cat((-x[..., 4:], x[..., :4]), dim=-1) * sin[:, :1] for x in (q, k)]
    try:
        actual = func(q, k, cos[:, 0], sin[:, 0])
        return all(x.dtype == y.dtype and torch.equal(x, y) for x, y in zip(actual, expected, strict=True))
    except Exception:
        return False  # It takes other arguments or shapes.


def _can_use_aiter(q: torch.Tensor, k: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> bool:
    """AITER checks little, and a failed check aborts the process, so check everything here."""
    if is_tracing() or torch._C._are_functorch_transforms_active():
        return False
    if not all(type(x) is torch.Tensor and (x.device, x.dtype) == (q.device, q.dtype) for x in (q, k, cos, sin)):
        return False
    if not (q.is_cuda and _aiter_builds_for(q.device) and q.dtype in _DTYPES and q.ndim == k.ndim == 4):
        return False
    batch_size, _, seq_len, head_dim = q.shape
    return (
        k.shape == (batch_size, k.shape[1], seq_len, head_dim)
        and cos.shape == sin.shape
        and cos.shape in ((1, seq_len, head_dim), (batch_size, seq_len, head_dim))
        and not (cos.requires_grad or sin.requires_grad)
        and head_dim % 2 == 0
        and all(0 < x.nbytes <= _MAX_BYTES and x.transpose(1, 2).is_contiguous() for x in (q, k))
        and batch_size <= _MAX_BATCH
        and batch_size * seq_len <= _MAX_TOKENS
    )


class _AiterRope(torch.autograd.Function):
    """The rotation of queries and keys or, with `transposed`, that of their gradients."""

    @staticmethod
    def forward(
        ctx: Any, q: torch.Tensor, k: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, transposed: bool
    ) -> tuple[torch.Tensor, torch.Tensor]:
        ctx.save_for_backward(cos, sin)
        ctx.transposed = transposed

        def as_sbhd(x: torch.Tensor) -> torch.Tensor:
            x = x.transpose(1, 2).contiguous()
            # AITER has one table for the whole batch, so rows with their own positions become one long sequence.
            return x.transpose(0, 1) if len(cos) == 1 else x.flatten(0, 1).unsqueeze(1)

        q_embed = torch.empty_permuted(q.shape, (0, 2, 1, 3), dtype=q.dtype, device=q.device)
        k_embed = torch.empty_permuted(k.shape, (0, 2, 1, 3), dtype=k.dtype, device=k.device)
        tables = [table.reshape(-1, 1, 1, table.shape[-1]).contiguous() for table in (cos, sin)]
        aiter = _import_aiter()
        kernel = aiter.rope_cached_2c_bwd_impl if transposed else aiter.rope_cached_2c_fwd_impl
        with torch.cuda.device_of(q):
            # The last three are `rotate_style`, `reuse_freqs_front_part` and `nope_first`.
            kernel(*map(as_sbhd, (q_embed, k_embed, q, k)), *tables, 0, False, False)
        return q_embed, k_embed

    @staticmethod
    def backward(ctx: Any, grad_q: torch.Tensor, grad_k: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return *_AiterRope.apply(grad_q, grad_k, *ctx.saved_tensors, not ctx.transposed), None, None, None

# mypy: disable-error-code="import-not-found, import-untyped", allow-subclassing-any
"""Attention on the AOTriton inside PyTorch, for ROCm. Enabled by NVTE_USE_TORCH_AOTRITON=1.

It takes calls that no fused backend accepts, which would otherwise build the whole score matrix.
PyTorch drops AOTriton's error codes, so a call that AOTriton cannot serve returns garbage and
does not raise. Hence every limit is checked here, before the call.
"""

import functools
import logging
import os
import re
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch

from transformer_engine.pytorch.attention.dot_product_attention.backends import (
    UnfusedDotProductAttention,
)
from transformer_engine.pytorch.attention.dot_product_attention.utils import get_qkv_format

# DotProductAttention sets this logger up from NVTE_DEBUG and NVTE_DEBUG_LEVEL.
logger = logging.getLogger("DotProductAttention")

_TORCH_DIR = Path(torch.__file__).parent
_TORCH_VERSION = torch.__version__
# Earlier AOTriton releases are wrong with sequences of unequal length.
_MIN_VERSION = (0, 8, 2)
# Earlier ones ignore a sliding window, or get its backward wrong.
_MIN_VERSION_FOR_WINDOWS = (0, 11, 2)
_MAX_HEAD_DIM = 256
_MAX_BATCH = 2**16 - 1
# Arguments that are honored, or have no effect on their own. Any other one must be unset.
_KNOWN_ARGUMENTS = {
    "qkv_layout",
    "cu_seqlens_q",
    "cu_seqlens_kv",
    "max_seqlen_q",
    "max_seqlen_kv",
    "attn_mask_type",
    "attention_mask",
    "window_size",
    "bottom_right_diagonal",
    "core_attention_bias_type",
    "fp8_meta",
    "quantizers",
}


def is_aotriton_enabled() -> bool:
    """Whether AOTriton attention was asked for."""
    return os.getenv("NVTE_USE_TORCH_AOTRITON", "0").lower() in ("1", "true", "yes", "on")


class _Unsupported(Exception):
    """The call has to run unfused. The message says why."""


def _require(condition: object, reason: str) -> None:
    if not condition:
        raise _Unsupported(reason)


@functools.cache
def _get_aotriton_version() -> tuple[int, ...]:
    """PyTorch has no query for this, and its own version does not determine it."""
    for library in _TORCH_DIR.glob("lib/libaotriton_v2.so.*.*.*"):
        return tuple(map(int, re.findall(r"\.(\d+)", library.name)))
    header = _TORCH_DIR / "include/aotriton/config.h"
    text = header.read_text(encoding="utf-8") if header.is_file() else ""
    fields = dict(re.findall(r"(?m)^#define AOTRITON_VERSION_(\w+) +(\d+)", text))
    return tuple(int(fields.get(name, 0)) for name in ("MAJOR", "MINOR", "PATCH"))


def _can_mask_packed_sequences() -> bool:
    """PyTorch 2.7 to 2.10 raise a dtype error for a causal mask or window over them."""
    return _get_aotriton_version() < (0, 9) or _TORCH_VERSION >= "2.11"


@functools.cache
def _has_kernel_images(device: torch.device) -> bool:
    """Images are a separate download for each GPU (gfx942) or family of GPUs (gfx120x)."""
    arch = torch.cuda.get_device_properties(device).gcnArchName.partition(":")[0]
    packs = _TORCH_DIR.glob("lib/aotriton.images/amd-gfx*")
    return any(re.fullmatch(pack.name.replace("x", "."), f"amd-{arch}") for pack in packs)


def _check_kernel(q: torch.Tensor, head_dim: int, dropout: float) -> None:
    """Check that PyTorch's flash attention op is AOTriton, and has a kernel for this GPU."""
    cuda: Any = torch.backends.cuda
    _require(_get_aotriton_version() >= _MIN_VERSION, "PyTorch has no AOTriton 0.8.2 or later")
    _require(_has_kernel_images(q.device), "PyTorch has no AOTriton kernels for this GPU")
    if hasattr(cuda, "preferred_rocm_fa_library"):
        _require(cuda.preferred_rocm_fa_library().name.lower() != "ck", "PyTorch prefers CK")
    _require(head_dim <= _MAX_HEAD_DIM, f"head_dim = {head_dim}")
    # The op skips the checks of SDPA's selector, such as that for experimental GPUs.
    x = q.new_empty(1, 1, 8, head_dim, requires_grad=True)
    params = cuda.SDPAParams(x, x, x, None, dropout, False, False)
    _require(cuda.can_use_flash_attention(params), "PyTorch does not offer flash attention")


def _check_tensors(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> None:
    """Check tensors in `bshd` or `thd` format."""
    for x in (q, k, v):
        _require(x.is_cuda and x.device == q.device, "the inputs are not on one GPU")
        _require(x.dtype == q.dtype and x.dtype in (torch.float16, torch.bfloat16), str(x.dtype))
        _require(x.numel() > 0, "an input is empty")
    _require(k.shape[:-1] == v.shape[:-1] and q.shape[-1] == k.shape[-1], "mismatched shapes")
    _require(q.shape[:-3] == k.shape[:-3] and q.shape[-2] % k.shape[-2] == 0, "mismatched shapes")


def _check_lengths(seqlens_q: list[int], seqlens_kv: list[int], window: tuple[int, int]) -> None:
    """Check that every query sees a key: in AOTriton, one that sees none corrupts other rows."""
    _require(len(seqlens_q) <= _MAX_BATCH, "too many sequences")
    if seqlens_q != seqlens_kv:
        # The corner that a diagonal starts from differs between PyTorch releases.
        _require(window == (-1, -1), "a causal mask or window with unequal q and kv lengths")
        _require(len(seqlens_q) == len(seqlens_kv), "unequal numbers of q and kv sequences")
        _require(0 not in seqlens_q + seqlens_kv, "an empty sequence")


class _Sequences(NamedTuple):
    """The sequences in a padded or `thd` tensor."""

    lengths: list[int]
    # Where their tokens are in the flattened tensor, or None if it has no other tokens.
    indices: torch.Tensor | None

    def pack(self, x: torch.Tensor) -> torch.Tensor:
        """Convert to `thd`, without padding."""
        x = x.flatten(0, -3)
        return x if self.indices is None else x.index_select(0, self.indices)

    def unpack(self, x: torch.Tensor, shape: torch.Size) -> torch.Tensor:
        """Undo `pack`, with zeros for the padding. `shape` is (b, s) or (t,)."""
        if self.indices is not None:
            x = x.new_zeros(shape.numel(), *x.shape[1:]).index_copy(0, self.indices, x)
        return x.unflatten(0, shape)

    def cu_seqlens(self, device: torch.device) -> torch.Tensor:
        """Cumulative lengths. Empty sequences are left out, as AOTriton mishandles them."""
        bounds = [0, *accumulate(length for length in self.lengths if length > 0)]
        return torch.tensor(bounds, dtype=torch.int32, device=device)


def _get_sequences(
    x: torch.Tensor, cu_seqlens: torch.Tensor | None, padding_mask: torch.Tensor | None
) -> _Sequences:
    """Read the lengths on the host. As in the unfused backend, a mask wins over `cu_seqlens`."""
    if padding_mask is not None:
        _require(x.dim() == 4, "a padding mask with thd")
        _require(padding_mask.shape == (x.shape[0], 1, 1, x.shape[1]), "the mask's shape")
        is_padding = padding_mask[:, 0, 0].bool().cpu()
        _require((is_padding[:, :-1] <= is_padding[:, 1:]).all(), "padding before a token")
        lengths = (~is_padding).sum(dim=1).tolist()
    else:
        bounds = [] if cu_seqlens is None else cu_seqlens.tolist()
        _require(bounds[:1] == [0] and bounds == sorted(bounds), "invalid cu_seqlens")
        lengths = [end - start for start, end in pairwise(bounds)]
    _require(sum(lengths) > 0, "all sequences are empty")

    if x.dim() == 3:
        _require(sum(lengths) <= x.shape[0], "cu_seqlens does not fit the input")
        is_token = torch.arange(x.shape[0]) < sum(lengths)
    else:
        fits = len(lengths) == x.shape[0] and max(lengths) <= x.shape[1]
        _require(fits, "cu_seqlens does not fit the input")
        is_token = torch.arange(x.shape[1]) < torch.tensor(lengths).unsqueeze(1)
    indices = None if is_token.all() else is_token.flatten().nonzero().squeeze(1).to(x.device)
    return _Sequences(lengths, indices)


def _flash_attention(
    qkv: tuple[torch.Tensor, torch.Tensor, torch.Tensor],
    cu_seqlens: tuple[torch.Tensor | None, torch.Tensor | None],
    max_seqlens: tuple[int, int],
    window_size: tuple[int, int],
    dropout: float,
    scale: float,
) -> torch.Tensor:
    """Run PyTorch's flash attention op, which has its own backward, on `bshd` or `thd` inputs."""
    head_dim_v = qkv[2].shape[-1]
    head_dim = _get_padded_head_dim(qkv[0], qkv[2])
    q, k, v = (_copy_padded(x, head_dim) for x in qkv)
    left, right = window_size
    window = {}
    if _is_sliding(window_size):
        # Some releases take -1 for a real offset, so an open side is given as a wide one.
        window["window_size_left"] = max_seqlens[1] if left == -1 else left
        window["window_size_right"] = max_seqlens[1] if right == -1 else right
    is_causal = right == 0
    output, *_ = torch.ops.aten._flash_attention_forward(
        q, k, v, *cu_seqlens, *max_seqlens, dropout, is_causal, False, scale=scale, **window
    )
    return output[..., :head_dim_v]


def _copy_padded(x: torch.Tensor, head_dim: int) -> torch.Tensor:
    """The kernels need aligned rows of one size, and on gfx942 equal strides for k and v."""
    padded = x.new_zeros(*x.shape[:-1], head_dim)
    padded[..., : x.shape[-1]] = x
    return padded


def _get_padded_head_dim(q: torch.Tensor, v: torch.Tensor) -> int:
    return (max(q.shape[-1], v.shape[-1]) + 7) // 8 * 8


def _is_sliding(window_size: tuple[int, int]) -> bool:
    return window_size not in ((-1, -1), (-1, 0))


class AOTritonDotProductAttention(UnfusedDotProductAttention):
    """Attention on AOTriton where it is supported, and in plain PyTorch otherwise."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Attention fprop. `args` are the ALiBi cache, the query, the key and the value."""
        if len(args) == 4 and not torch.compiler.is_compiling():
            try:
                return self._forward_aotriton(args[1], args[2], args[3], kwargs)
            except _Unsupported as reason:
                logger.debug("Disabling AOTriton for this unfused call: %s", reason)
        return super().forward(*args, **kwargs)

    def _check_options(self, kwargs: dict[str, Any]) -> None:
        for name in kwargs.keys() - _KNOWN_ARGUMENTS:
            value = kwargs[name]
            _require(value is None or (isinstance(value, int | float) and not value), name)
        _require(kwargs.get("core_attention_bias_type", "no_bias") == "no_bias", "a bias")
        _require(getattr(self, "softmax_type", "vanilla") == "vanilla", "softmax_type")
        _require(not getattr(self, "return_max_logit", False), "return_max_logit")
        # AOTriton may pick a backward with atomic adds.
        deterministic = torch.are_deterministic_algorithms_enabled() or not int(
            os.getenv("NVTE_ALLOW_NONDETERMINISTIC_ALGO", "1")
        )
        _require(not (deterministic and (self.training or torch.is_grad_enabled())), "determinism")

    def _forward_aotriton(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, kwargs: dict[str, Any]
    ) -> torch.Tensor:
        self._check_options(kwargs)
        qkv_format, _, _ = get_qkv_format(kwargs.get("qkv_layout", "sbh3d"))
        _require(qkv_format in ("sbhd", "bshd", "thd"), f"qkv_format = {qkv_format}")
        if qkv_format == "sbhd":
            q, k, v = (x.transpose(0, 1) for x in (q, k, v))
        _check_tensors(q, k, v)
        dropout = self.attention_dropout.p if self.training else 0.0
        _require(dropout < 1, "dropout = 1")
        _check_kernel(q, _get_padded_head_dim(q, v), dropout)

        mask_type = kwargs.get("attn_mask_type", "causal")
        _require(mask_type != "arbitrary", "an arbitrary mask")
        left, right = kwargs.get("window_size") or (-1, -1)
        window_size = (left, 0 if "causal" in mask_type else right)
        if _is_sliding(window_size):
            _require(_get_aotriton_version() >= _MIN_VERSION_FOR_WINDOWS, "a sliding window")

        if "padding" in mask_type:
            output = self._attend_padded(q, k, v, window_size, dropout, kwargs)
        else:
            _require(qkv_format != "thd", "thd without a padding mask type")
            _require(kwargs.get("attention_mask") is None, "a mask without a padding mask type")
            max_seqlens = (q.shape[1], k.shape[1])
            _check_lengths([q.shape[1]] * q.shape[0], [k.shape[1]] * k.shape[0], window_size)
            with self.attention_dropout_ctx():
                output = _flash_attention(
                    (q, k, v), (None, None), max_seqlens, window_size, dropout, self.softmax_scale
                )
        if qkv_format == "sbhd":
            output = output.transpose(0, 1)
        return output.flatten(-2).contiguous()

    def _attend_padded(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        window_size: tuple[int, int],
        dropout: float,
        kwargs: dict[str, Any],
    ) -> torch.Tensor:
        _require(not torch.cuda.is_current_stream_capturing(), "padding during graph capture")
        if window_size != (-1, -1):
            _require(_can_mask_packed_sequences(), "padding with a causal mask or window")
        mask = kwargs.get("attention_mask")
        mask_q, mask_kv = mask if isinstance(mask, tuple | list) else (mask, mask)
        queries = _get_sequences(q, kwargs.get("cu_seqlens_q"), mask_q)
        keys = _get_sequences(k, kwargs.get("cu_seqlens_kv"), mask_kv)
        if self.attention_type == "self":
            _require(queries.lengths == keys.lengths, "self-attention with unequal lengths")
        _check_lengths(queries.lengths, keys.lengths, window_size)
        with self.attention_dropout_ctx():
            output = _flash_attention(
                (queries.pack(q), keys.pack(k), keys.pack(v)),
                (queries.cu_seqlens(q.device), keys.cu_seqlens(q.device)),
                (max(queries.lengths), max(keys.lengths)),
                window_size,
                dropout,
                self.softmax_scale,
            )
        return queries.unpack(output, q.shape[:-2])

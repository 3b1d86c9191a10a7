# mypy: disable-error-code="import-not-found, import-untyped", allow-subclassing-any
"""
`attn_implementation="aiter"`: attention on the kernels of an installed AITER, for AMD GPUs.

The mask is SDPA's. It is read once, into the lengths and the window that the kernels take. A call that they cannot
compute exactly runs on SDPA or, if it has sinks or a soft cap, on the model's eager attention.
"""

import functools
import inspect
import os
import sys
from types import ModuleType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from packaging import version
from torch import Tensor

from ..masking_utils import sdpa_mask
from ..utils import logging
from ..utils.import_utils import is_tracing
from .sdpa_attention import sdpa_attention_forward


logger = logging.get_logger(__name__)

# They have no SDPA only because of their attention sinks or soft caps.
_MODELS_WITHOUT_SDPA = ("gemma2", "gpt_oss", "vaultgemma")
# Their last layers keep only the last queries, which `is_causal` would align with the first keys.
_MODELS_THAT_DROP_QUERIES = ("gemma4_text", "gemma4_unified_text")
# CK has no backward for Radeon GPUs.
_ARCHITECTURES = ("gfx90a", "gfx942", "gfx950")
# The backward counts byte offsets in 32 bits, and keeps the gradient of the queries in float32.
_MAX_ELEMENTS = 2**30 - 1
_MAX_SEQUENCES = 2**16 - 1

_is_supported: dict[type, bool] = {}


@functools.cache
def _import_aiter() -> tuple[ModuleType, tuple[int, ...]]:
    # By default AITER builds CK kernels that truncate to bfloat16. With this they round.
    os.environ.setdefault("CK_TILE_FLOAT_TO_BFLOAT16_DEFAULT", "0")
    try:
        import aiter
        from aiter._version import __version__
        from aiter.ops import mha
    except Exception as e:
        # Importing AITER probes the GPU and may compile, so it fails in more ways than one.
        raise ImportError(
            f'`attn_implementation="aiter"` needs AITER, which cannot be used ({e!r}). Install it from '
            "https://github.com/ROCm/aiter, and set AITER_JIT_DIR if its folder is read-only."
        ) from e
    # A read-only AITER builds in ~/.aiter/jit, but does not look for the result there.
    aiter.jit.__path__.append(aiter.jit.core.get_user_jit_dir())
    return mha, version.parse(__version__).release


@torch.compiler.assume_constant_result
def _supports_aiter(config_class: type) -> bool:
    """A model without SDPA may misread SDPA's mask, or compute more than attention in its eager function."""
    if config_class not in _is_supported:
        from ..modeling_utils import PreTrainedModel

        classes = [PreTrainedModel]
        for model_class in classes:
            classes.extend(model_class.__subclasses__())
        supports_sdpa = [cls._supports_sdpa for cls in classes if cls.config_class is config_class]
        _is_supported[config_class] = any(supports_sdpa) or not supports_sdpa
    return _is_supported[config_class]


def _check_model(config: Any) -> None:
    if config is not None and config.model_type not in _MODELS_WITHOUT_SDPA and not _supports_aiter(type(config)):
        raise ValueError(f'{config.model_type} does not support SDPA, which `attn_implementation="aiter"` needs.')


def aiter_mask(**kwargs: Any) -> Tensor | None:
    """The mask of SDPA. See `sdpa_mask` for the arguments."""
    config = kwargs.get("config")
    _check_model(config)
    if config is not None and config.model_type in _MODELS_THAT_DROP_QUERIES:
        kwargs["allow_is_causal_skip"] = False
    if is_tracing():
        return sdpa_mask(**kwargs)
    # An inference tensor has no version counter, which is how a later edit of the mask is noticed.
    with torch.inference_mode(False):
        mask = sdpa_mask(**kwargs)
    if mask is not None:
        mask._may_be_packed = kwargs.get("attention_mask") is None or bool(kwargs["attention_mask"].all())
    return mask


class _Sequences(NamedTuple):
    """The arguments of one kernel call. The indices are into the flattened batch, and `None` takes all of it."""

    indices_q: Tensor | None
    indices_k: Tensor | None
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    max_seqlen_q: int
    max_seqlen_k: int
    causal: bool
    window_size_left: int = -1


def _get_cu_seqlens(lengths: Tensor, device: torch.device) -> Tensor:
    return F.pad(lengths.cumsum(0), (1, 0)).to(device, torch.int32)


def _read_mask(mask: Tensor) -> list[_Sequences] | None:
    """Turns a boolean `[batch_size, seq_len, seq_len]` mask into kernel calls, or `None` if there are no such."""
    batch_size, seq_len, _ = mask.shape
    first = mask.byte().argmax(-1, keepdim=True)
    last = torch.where(mask.any(-1, keepdim=True), seq_len - 1 - mask.flip(-1).byte().argmax(-1, keepdim=True), -1)
    keys = torch.arange(seq_len, device=mask.device)
    if not torch.equal(mask, (first <= keys) & (keys <= last)):
        return None

    # Each query sees one range of keys. From here on, tokens are numbered through the batch.
    row_starts = torch.arange(batch_size, device="cpu").repeat_interleave(seq_len) * seq_len
    first, last = (x.flatten().cpu() + row_starts for x in (first, last))
    tokens = torch.arange(batch_size * seq_len, device="cpu")
    calls, remaining = [], first <= last
    if causal := _find_causal_sequences(tokens[last == tokens], first[last == tokens], mask.device):
        calls.append(causal._replace(indices_q=None, indices_k=None) if torch.equal(last, tokens) else causal)
        remaining &= last != tokens
    if remaining.any():
        # An encoder's queries, or those that pad a causal row on the right: neighbors that see the same keys.
        ranges, lengths_q = torch.stack((first, last), dim=1)[remaining].unique_consecutive(dim=0, return_counts=True)
        lengths_k = ranges[:, 1] - ranges[:, 0] + 1
        if lengths_k.sum() > len(tokens):
            return None
        indices_k = torch.cat([tokens[start : end + 1] for start, end in ranges.tolist()])
        indices = (tokens[remaining].to(mask.device), indices_k.to(mask.device))
        cu_seqlens = (_get_cu_seqlens(lengths_q, mask.device), _get_cu_seqlens(lengths_k, mask.device))
        calls.append(_Sequences(*indices, *cu_seqlens, int(lengths_q.max()), int(lengths_k.max()), causal=False))
    return calls


def _find_causal_sequences(tokens: Tensor, first: Tensor, device: torch.device) -> _Sequences | None:
    """`tokens` see the keys from `first` up to their own. Is that causal attention in sequences, with one window?"""
    is_start = tokens == first
    if not is_start[:1].any() or (tokens.diff() != 1)[~is_start[1:]].any():
        return None
    positions = tokens - torch.where(is_start, tokens, 0).cummax(0).values
    window, max_seqlen = int((tokens - first).max()), int(positions.max()) + 1
    if not torch.equal(tokens - first, positions.clamp(max=window)):
        return None
    indices, cu_seqlens = tokens.to(device), _get_cu_seqlens(is_start.cumsum(0).bincount()[1:], device)
    window = -1 if window == max_seqlen - 1 else window
    return _Sequences(indices, indices, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, True, window)


def _get_documents(query: Tensor, key: Tensor, mask: Tensor | None, kwargs: dict[str, Any]) -> Tensor | None:
    """The document of each token in a packed row. As in flash attention, they stay apart even with a cache."""
    batch_size, _, seq_len, _ = query.shape
    cu_seqlens, position_ids = kwargs.get("cu_seq_lens_q"), kwargs.get("position_ids")
    if batch_size != 1 or seq_len == 1 or key.shape[2] != seq_len:
        return None
    if cu_seqlens is not None:
        return torch.bucketize(torch.arange(seq_len, device=query.device), cu_seqlens.to(query.device), right=True)
    if is_tracing() or position_ids is None or position_ids.shape != (1, seq_len):
        return None
    if mask is not None and not getattr(mask, "_may_be_packed", False):
        return None  # It has padding, or is the caller's own.
    is_start = position_ids[0] == position_ids.min()
    # Other numberings, such as those of image patches, also repeat a position.
    is_packed = is_start[1:].any() & (is_start[1:] | (position_ids[0].diff() == 1)).all()
    return is_start.cumsum(0).to(query.device) if is_packed else None


def _separate_documents(mask: Tensor | None, documents: Tensor | None, causal: bool) -> Any:
    if documents is None:
        return mask
    same_document = (documents[:, None] == documents)[None, None]
    if mask is None:
        return same_document.tril() if causal else same_document
    return mask.masked_fill(~same_document, False if mask.dtype == torch.bool else torch.finfo(mask.dtype).min)


def _get_calls(query: Tensor, mask: Tensor | None, documents: Tensor | None, causal: bool) -> list[_Sequences] | None:
    batch_size, _, seq_len, _ = query.shape
    if mask is None:
        if documents is None:
            cu_seqlens = torch.arange(batch_size + 1, dtype=torch.int32, device=query.device) * seq_len
        else:
            lengths = documents.unique_consecutive(return_counts=True)[1]
            cu_seqlens, seq_len = _get_cu_seqlens(lengths, query.device), int(lengths.max())
        return [_Sequences(None, None, cu_seqlens, cu_seqlens, seq_len, seq_len, causal)]

    if type(mask) is not Tensor or mask.is_inference():
        return None
    if (mask.dtype, mask.device, mask.shape) != (torch.bool, query.device, (batch_size, 1, seq_len, seq_len)):
        return None
    # All layers get the same mask, so the first one leaves its reading on it for the others.
    state = (mask._version, None if documents is None else documents.tolist())
    read_state, calls = getattr(mask, "_aiter_reading", (None, None))
    if read_state != state:
        with torch.inference_mode(False):
            calls = _read_mask(_separate_documents(mask, documents, causal)[:, 0])
        vars(mask).update(_aiter_reading=(state, calls))
    return calls


def _can_use_aiter(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """AITER checks little, and a failed check aborts the process, so check everything here."""
    if torch._C._are_functorch_transforms_active() or not query.is_cuda:
        return False
    _, release = _import_aiter()
    arch = torch.cuda.get_device_properties(query.device).gcnArchName.partition(":")[0]
    if not (0, 1, 5) <= release < (0, 2) or arch not in _ARCHITECTURES or os.getenv("ENABLE_CK") == "0":
        logger.warning_once("AITER attention needs AITER >=0.1.5,<0.2 with CK, and an Instinct GPU. It is not used.")
        return False
    batch_size, num_heads, seq_len, head_dim = query.shape
    has_faulty_gqa_backward = arch == "gfx950" and (0, 1, 12) <= release < (0, 1, 14)
    picks_missing_assembly = arch == "gfx90a" and release < (0, 1, 16)
    return (
        all(type(x) is Tensor and x.device == query.device for x in (query, key, value))
        and query.dtype == key.dtype == value.dtype
        and query.dtype in (torch.float16, torch.bfloat16)
        and key.shape == value.shape == (batch_size, key.shape[1], seq_len, head_dim)
        and seq_len > 1
        and num_heads % key.shape[1] == 0
        and head_dim % 8 == 0
        and head_dim <= 256
        and 0 < query.numel() <= _MAX_ELEMENTS
        and not (has_faulty_gqa_backward and key.shape[1] != num_heads and torch.is_grad_enabled())
        and not (picks_missing_assembly and query.dtype == torch.bfloat16 and head_dim == 128)
    )


@functools.cache
def _get_forward_defaults() -> dict[str, Any]:
    """Required arguments that are of no use here. AITER 0.1.5 has only the first."""
    defaults = {"min_seqlen_q": 0, "cu_seqlens_q_padded": None, "cu_seqlens_k_padded": None}
    parameters = inspect.signature(_import_aiter()[0]._flash_attn_varlen_forward).parameters
    return {name: default for name, default in defaults.items() if name in parameters}


def _make_dense(x: Tensor) -> Tensor:
    return x if x.is_contiguous() and x.data_ptr() % 16 == 0 else x.clone(memory_format=torch.contiguous_format)


class _AiterAttention(torch.autograd.Function):
    """
    Attention on `[tokens, heads, head_dim]` inputs. AITER's own autograd function cannot train sinks, and its assembly
    kernels ignore them, so they are applied here: given the output and the log-sum-exp with the sinks in them, the
    ordinary backward is exact.
    """

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, call: _Sequences, scaling: float
    ) -> Tensor:
        ctx.options = {
            **{name: value for name, value in call._asdict().items() if not name.startswith("indices")},
            "window_size_right": -1 if call.window_size_left == -1 else 0,
            "softmax_scale": scaling,
            "dropout_p": 0.0,
            "alibi_slopes": None,
            "how_v3_bf16_cvt": 0,  # Round to nearest even.
        }
        q, k, v = map(_make_dense, (q, k, v))
        with torch.cuda.device_of(q):
            out, lse, _, rng_state = _import_aiter()[0]._flash_attn_varlen_forward(
                q, k, v, return_lse=True, **_get_forward_defaults(), **ctx.options
            )
        if sinks is not None:
            out = (out * torch.sigmoid(lse.T - sinks).unsqueeze(-1)).to(out.dtype)
            lse = torch.logaddexp(lse, sinks.unsqueeze(-1))
        ctx.save_for_backward(q, k, v, out, lse, rng_state, sinks)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse, rng_state, sinks = ctx.saved_tensors
        # The assembly kernel adds into the gradient of the queries, and not every release clears it first.
        grads = (torch.zeros_like(q), torch.empty_like(k), torch.empty_like(v))
        tensors = map(_make_dense, (grad_out, q, k, v, out, lse))
        deterministic = torch.are_deterministic_algorithms_enabled()
        with torch.cuda.device_of(q):
            _import_aiter()[0]._flash_attn_varlen_backward(
                *tensors, *grads, deterministic=deterministic, rng_state=rng_state, **ctx.options
            )
        grad_sinks = None
        if sinks is not None:
            grad_sinks = -(torch.exp(sinks - lse.T) * (grad_out.float() * out).sum(-1)).sum(0)
        return *grads, grad_sinks, None, None


def _attend(qkv: list[Tensor], sinks: Tensor | None, calls: list[_Sequences], scaling: float) -> Tensor:
    batch_size, _, seq_len, _ = qkv[0].shape
    q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in qkv)
    sinks = None if sinks is None else sinks.float()
    if calls[0].indices_q is None:
        output = _AiterAttention.apply(q, k, v, sinks, calls[0], scaling)
    else:
        # As in SDPA, a query that sees no key gets zeros.
        output = q.new_zeros(q.shape)
        for call in calls:
            inputs = (q[call.indices_q], k[call.indices_k], v[call.indices_k])
            output[call.indices_q] = _AiterAttention.apply(*inputs, sinks, call, scaling)
    return output.unflatten(0, (batch_size, seq_len))


def aiter_attention_forward(
    module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, Tensor | None]:
    """Attention on AITER, with the arguments and the results of `sdpa_attention_forward`."""
    _check_model(getattr(module, "config", None))
    is_sparse = kwargs.get("indices") is not None or kwargs.get("block_indices") is not None
    if is_sparse and (attention_mask is None or attention_mask.dtype == torch.bool):
        raise ValueError('This model puts its sparse attention into the mask only for `attn_implementation="sdpa"`.')
    causal = getattr(module, "is_causal", True) if kwargs.get("is_causal") is None else kwargs["is_causal"]
    documents = _get_documents(query, key, attention_mask, kwargs)
    sinks, softcap = kwargs.get("s_aux"), kwargs.get("softcap")

    is_plain = softcap is None and kwargs.get("position_bias") is None and not kwargs.get("dropout")
    if is_plain and not kwargs.get("output_attentions") and not is_tracing():
        qkv = [query, key, value]
        if torch.is_autocast_enabled(query.device.type):
            qkv = [x.to(torch.get_autocast_dtype(query.device.type)) for x in qkv]
        calls = _get_calls(query, attention_mask, documents, causal) if _can_use_aiter(*qkv) else None
        if calls and all(len(call.cu_seqlens_q) - 1 <= _MAX_SEQUENCES for call in calls):
            scaling = query.shape[-1] ** -0.5 if kwargs.get("scaling") is None else kwargs["scaling"]
            return _attend(qkv, sinks, calls, scaling), None

    mask = _separate_documents(attention_mask, documents, causal)
    if sinks is None and softcap is None:
        return sdpa_attention_forward(module, query, key, value, mask, **kwargs)
    if mask is None and causal and query.shape[2] > 1:
        mask = query.new_ones(1, 1, query.shape[2], key.shape[2], dtype=torch.bool).tril()
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, query.new_zeros(()), torch.finfo(query.dtype).min)
    eager_attention_forward = sys.modules[type(module).forward.__module__].eager_attention_forward
    return eager_attention_forward(module, query, key, value, mask, **kwargs)


def aiter_attention_paged_forward(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: None, **kwargs: Any
) -> tuple[Tensor, Tensor | None]:
    """Continuous batching, in the releases that ask for it as `paged|aiter`. It gives lengths and no mask."""
    states = kwargs.pop("cache").update(key, value, module.layer_idx, kwargs["read_index"], kwargs["write_index"])
    key, value = (x.transpose(0, 1).unsqueeze(0) for x in states)
    ends_q, ends_k, window = kwargs.pop("cu_seq_lens_q")[1:], kwargs["cu_seq_lens_k"], kwargs.get("sliding_window")
    ends_k = (ends_k["sliding_attention" if window else "full_attention"] if isinstance(ends_k, dict) else ends_k)[1:]

    queries, keys = (torch.arange(x.shape[2], device=x.device) for x in (query, key))
    requests = torch.bucketize(queries, ends_q, right=True).clamp(max=len(ends_q) - 1)
    # A request's last query belongs to its last key.
    distance = (queries + (ends_k - ends_q)[requests])[:, None] - keys
    mask = (requests[:, None] == torch.bucketize(keys, ends_k, right=True)) & (distance >= 0)
    if window:
        mask &= distance < window
    return aiter_attention_forward(module, query, key, value, mask[None, None], **kwargs)

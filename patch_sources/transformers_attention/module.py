"""The `aiter` attention implementation: the kernels of an installed AITER, on AMD GPUs.

Padding, packing and sliding windows reach them as lengths, with no dense mask. A call that they are not
known to get right runs on SDPA or, where SDPA would drop an option, on the model's eager attention.
"""

from __future__ import annotations

import functools
import inspect
import re
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from patch_sources import _router
from patch_sources.transformers_attention._documents import with_documents
from rocm_accel.adapters.transformers.attention import mask_builder, translation
from rocm_accel.adapters.transformers.attention.lazy_mask import LazyMask
from rocm_accel.adapters.transformers.attention.loading import SINK_MODELS
from rocm_accel.adapters.transformers.attention.mask_rules import MaskReader
from rocm_accel.adapters.transformers.hub_requests import leads_to_the_hub
from rocm_accel.libraries.aiter import installation
from rocm_accel.ops.attention.backends.aiter_hip import AiterAttention
from rocm_accel.ops.attention.backends.aiter_triton import AiterTritonAttention

NAME = "aiter"
#: Such a model prepares its mask, or picks a class, for the names that it knows.
_BRANCHES_ON_SDPA = re.compile(
    r'_attn_implementation (==|!=|in|not in) [^\n]*"sdpa"|^ +"sdpa": ', re.MULTILINE
)
_mask_reader = MaskReader(masking_utils)


def register(attention_interface: Any, model_class: Any) -> None:
    """Add the implementation, and have it serve the flash attention requests that ROCm has no package for."""
    _router.use("attention", AiterAttention(), AiterTritonAttention())
    attention_interface.register(NAME, aiter_attention_forward)
    masking_utils.AttentionMaskInterface.register(NAME, aiter_mask)
    check = model_class._check_and_adjust_attn_implementation
    model_class._check_and_adjust_attn_implementation = _with_aiter(check)


def aiter_mask(**kwargs: Any) -> Any:
    """The mask of the model's default implementation, which turns dense only if it is read."""
    eager = _has_sinks(kwargs.get("config"))
    build = masking_utils.eager_mask if eager else masking_utils.sdpa_mask
    return (
        build(**kwargs)
        if torch.compiler.is_compiling()
        else mask_builder.build(build, _mask_reader, kwargs, eager)
    )


def aiter_attention_forward(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, Tensor | None]:
    eager = _has_sinks(getattr(module, "config", None))
    causal = kwargs.get("is_causal")
    causal = getattr(module, "is_causal", True) if causal is None else causal
    mask = with_documents(attention_mask, query, key, causal, kwargs)
    if not torch.compiler.is_compiling():
        out = translation.run(module, query, key, value, mask, kwargs, eager)
        if out is not None:
            return out, None
        mask = mask.dense() if isinstance(mask, LazyMask) else mask
    if not eager and kwargs.get("softcap") is None and kwargs.get("s_aux") is None:
        return sdpa_attention_forward(module, query, key, value, mask, **kwargs)

    if mask is None and causal and not eager and query.shape[2] > 1:
        mask = query.new_ones(1, 1, query.shape[2], key.shape[2], dtype=torch.bool).tril()
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill(~mask, torch.finfo(query.dtype).min)
    fallback = sys.modules[type(module).__module__].eager_attention_forward
    return fallback(module, query, key, value, mask, **kwargs)


def _has_sinks(config: Any) -> bool:
    return getattr(config, "model_type", None) in SINK_MODELS


def _with_aiter(check: Callable[..., str]) -> Callable[..., str]:
    @functools.wraps(check)
    def check_with_aiter(self: Any, attn_implementation: str | None, *args: Any, **kwargs: Any) -> str:
        requested = str(attn_implementation).removeprefix("paged|")
        if requested != NAME and not _would_use_the_hub(self, requested):
            return check(self, attn_implementation, *args, **kwargs)
        if requested != attn_implementation:
            # AITER's paged kernels are not used.
            return check(self, "paged|sdpa" if self._supports_sdpa else "paged|eager", *args, **kwargs)
        if reason := _why_unsupported(self):
            raise ValueError(
                f'`attn_implementation="{attn_implementation}"` runs on AITER on ROCm, but {reason}.'
            )
        if isinstance(install := installation.find(), str):
            raise ImportError(f'`attn_implementation="{attn_implementation}"` needs AITER on ROCm. {install}')
        return check(self, NAME, *args, **kwargs)

    return check_with_aiter


def _would_use_the_hub(model: Any, requested: str) -> bool:
    """The Hub's AITER attention drops sinks silently, and has no fallback."""
    compatible = getattr(model, "_compatible_flash_implementations", None)
    is_replaced = compatible is not None and requested.startswith("flash_") and requested not in compatible
    return is_replaced or leads_to_the_hub(requested)


def _why_unsupported(model: Any) -> str | None:
    name = type(model).__name__
    if not (model._supports_sdpa or _has_sinks(model.config)) or not model._can_set_attn_implementation():
        return f"{name} does not support it: leave `attn_implementation` unset"
    files = {base.__module__ for base in type(model).__mro__ if ".modeling_" in base.__module__}
    sources = (inspect.getsource(sys.modules[file]) for file in files - {"transformers.modeling_utils"})
    if any(map(_BRANCHES_ON_SDPA.search, sources)):
        return f"{name} has code of its own for `sdpa`: use that"
    return None

"""Models that name flash attention, where its package is missing or the Hub's kernel would be unguarded.

The name stays in the config, and transformers' own flash code runs, on our functions. So padding,
``position_ids`` and ``cu_seq_lens`` mean what they do with the package, and so do the checks of trainers.
"""

from __future__ import annotations

import functools
import importlib
import inspect
import re
import sys
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from rocm_accel.adapters.base import owner_of
from rocm_accel.adapters.patching import Patches, Slot
from rocm_accel.adapters.transformers import HOST, hub_requests, unserved
from rocm_accel.adapters.transformers.attention import flash_functions
from rocm_accel.adapters.transformers.attention.loading import (
    EAGER_MODELS,
    FLASH_PACKAGES,
    HUB_NAME,
    is_missing,
    stands_in,
)
from rocm_accel.ops.decode.call import NotReplayed
from rocm_accel.system import devices

_HUB_REPOSITORY = "kernels-community/aiter-flash-attn"
#: A modeling module that has one of these imports its flash code only if the package is there.
_PACKAGE_TESTS = {"is_flash_attn_available", "is_flash_attn_2_available"}
#: The flash code of such a module separates packed documents, which its default attention would not.
_PASSES_POSITIONS = re.compile(r"= _flash_attention_forward\([^)]*position_ids=")
_NEEDS_PACKAGE = (
    "rocm_accel: {} has flash attention code of its own, which needs the flash_attn package. It is loaded "
    "with its default attention instead."
)
_TO_DEFAULT = "call model.set_attn_implementation('rocm_accel')"
_row_bounds: flash_functions.OncePerPass[dict[str, Any]] = flash_functions.OncePerPass()


def patch(modeling_utils: ModuleType, masking_utils: ModuleType, patches: Patches) -> None:
    flash_utils = importlib.import_module("transformers.modeling_flash_attention_utils")
    is_missing.cache_clear()
    flash_functions.patches = patches

    def wrap_check(original: Callable[..., str]) -> Callable[..., str]:
        def check(self: Any, attn_implementation: Any, *args: Any, **kwargs: Any) -> str:
            has_hub = patches.active and hub_requests.is_ours("attention")
            if has_hub and str(attn_implementation).partition("@")[0] == _HUB_REPOSITORY:
                attn_implementation = HUB_NAME
            if not (patches.active and stands_in(attn_implementation)):
                return original(self, attn_implementation, *args, **kwargs)
            if not _supports_flash(self):
                return original(self, None if has_hub else attn_implementation, *args, **kwargs)
            modeling: Any = sys.modules.get(type(self).__module__)
            if _PACKAGE_TESTS & set(dir(modeling)):
                if not _PASSES_POSITIONS.search(inspect.getsource(modeling)):
                    warnings.warn(_NEEDS_PACKAGE.format(type(self).__name__), RuntimeWarning, stacklevel=1)
                    return original(self, None, *args, **kwargs)
                # The import that it skipped. It stays, since the model outlives disable().
                vars(modeling).setdefault("_flash_attention_forward", flash_utils._flash_attention_forward)
            load = flash_utils.lazy_import_flash_attention
            forced = {"force_import": True} if "force_import" in inspect.signature(load).parameters else {}
            load(attn_implementation, **forced)
            return attn_implementation

        return check

    def wrap_import(original: Callable[..., Any]) -> Callable[..., Any]:
        def import_functions(implementation: Any, *args: Any, **kwargs: Any) -> Any:
            if not (patches.active and stands_in(implementation)):
                return original(implementation, *args, **kwargs)
            ours = flash_functions.flash_attn_func, flash_functions.flash_attn_varlen_func
            # Versions that know of a kernel for paged caches do without it when given None.
            paged = (None,) if hasattr(flash_utils, "_flash_with_kvcache_fn") else ()
            return *ours, *paged, flash_utils._pad_input, flash_utils._unpad_input

        return import_functions

    if (importer := Slot(flash_utils, "_lazy_imports")).get() is None:
        patches.note("flash attention needs its own package in this version of transformers")
        return
    patches.wrap(importer, wrap_import)
    patches.wrap(Slot(modeling_utils.PreTrainedModel, "_check_and_adjust_attn_implementation"), wrap_check)
    registries = modeling_utils.ALL_ATTENTION_FUNCTIONS, masking_utils.ALL_MASK_ATTENTION_FUNCTIONS
    for name in FLASH_PACKAGES:
        for registry, wrap in zip(registries, (_separating_every_row, _starting_a_pass), strict=True):
            if owner_of((slot := Slot(registry._global_mapping, name)).get()) == HOST:
                patches.wrap(slot, functools.partial(wrap, name=name, patches=patches))


def _supports_flash(model: Any) -> bool:
    """A model may list only kernels of another kind, such as sparse ones."""
    kernels = getattr(model, "_compatible_flash_implementations", None) or FLASH_PACKAGES
    is_supported = model._supports_flash_attn or getattr(model, "_supports_flash_attn_2", False)
    return bool(is_supported) and any("flash" in kernel for kernel in kernels)


def _forget_bounds() -> None:
    """The caller may have refilled the tensors of the previous pass."""
    if not torch.compiler.is_compiling():
        flash_functions.sequences.forget()
        _row_bounds.forget()


def _starting_a_pass(original: Callable[..., Any], name: str, patches: Patches) -> Callable[..., Any]:
    def make_mask(*args: Any, **kwargs: Any) -> Any:
        if patches.active and devices.replay.is_prepared:
            return _sdpa_entry("masking_utils", "ALL_MASK_ATTENTION_FUNCTIONS")(*args, **kwargs)
        _forget_bounds()
        return original(*args, **kwargs)

    return make_mask


def _sdpa_entry(module: str, registry: str) -> Callable[..., Any]:
    """The host's flash code reads lengths from the GPU, so a replayed step takes SDPA's."""
    return getattr(sys.modules[f"{HOST}.{module}"], registry)["sdpa"]


def _separating_every_row(original: Callable[..., Any], name: str, patches: Patches) -> Callable[..., Any]:
    """transformers' flash code looks for restarting positions only in a batch of one row."""

    def attention(
        module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if patches.active and devices.replay.is_prepared:
            if any(kwargs.get(option) is not None for option in EAGER_MODELS.values()):
                raise NotReplayed("it has flash attention with sinks or a soft cap", _TO_DEFAULT)
            sdpa = _sdpa_entry("modeling_utils", "ALL_ATTENTION_FUNCTIONS")
            return sdpa(module, query, key, value, attention_mask, *args, **kwargs)
        # A vision tower's pass, or one of continuous batching, makes no mask.
        if not getattr(module, "layer_idx", None):
            _forget_bounds()
        batch, _, length, _ = query.shape
        positions = kwargs.get("position_ids")
        if patches.active and not stands_in(name):
            cause = f"its attn_implementation is '{name}', so it runs that package's own kernels"
            unserved.leave("attention", f"{type(module).__name__}: {cause}")
        elif (
            patches.active
            and attention_mask is kwargs.get("cu_seq_lens_q") is None
            and getattr(module, "is_causal", False)
            and isinstance(positions, Tensor)
            and positions.shape in ((batch, length), (1, length), (length,))
            and batch > 1
            and key.shape[2] == length > 1
        ):
            kwargs.update(_documents_of(positions, batch))
        return original(module, query, key, value, attention_mask, *args, **kwargs)

    return attention


@torch.compiler.disable
def _documents_of(positions: Tensor, batch: int) -> dict[str, Any]:
    """Return the options that state where the documents begin, or none if each row is one document."""

    def read() -> dict[str, Any]:
        rows = positions.expand(batch, -1)
        starts = rows == rows.amin(1, keepdim=True)
        starts[:, 0] = True
        bounds = starts.flatten().nonzero().flatten().cpu()
        if len(bounds) == batch:
            return {}
        bounds = torch.nn.functional.pad(bounds, (0, 1), value=rows.numel()).int()
        longest = int(bounds.diff().max())
        return {
            "cu_seq_lens_q": bounds,
            "cu_seq_lens_k": bounds,
            "max_length_q": longest,
            "max_length_k": longest,
        }

    return _row_bounds.get((positions,), (batch, positions.shape), read)

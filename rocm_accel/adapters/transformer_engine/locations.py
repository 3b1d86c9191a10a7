"""Finding the modules in which each version of TE keeps the names that we use."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from rocm_accel.adapters.base import Unsupported
from rocm_accel.adapters.patching import modules_holding

HOST = "transformer_engine"
_ROOT = "transformer_engine.pytorch"
#: Each name is in the first of its modules, or else, as in TE 2.2, in the second.
_HOMES = {
    "FusedRoPEFunc": ("attention.rope", "dot_product_attention.rope"),
    "fused_attn_fwd": ("cpp_extensions.fused_attn",),
    "get_attention_backend": ("attention.dot_product_attention.utils", "dot_product_attention.utils"),
    "_attention_backends": ("attention.dot_product_attention.dot_product_attention", "attention"),
    "get_cudnn_version": ("utils",),
}


def home_of(name: str) -> ModuleType:
    for path in _HOMES[name]:
        if (module := sys.modules.get(f"{_ROOT}.{path}")) and hasattr(module, name):
            return module
    raise Unsupported(f"{name} is not in {_ROOT}.{_HOMES[name][0]}")


def holders_of(name: str) -> list[ModuleType]:
    """List TE's modules that have a function of this name, and all others that imported TE's function."""
    original = getattr(home_of("fused_attn_fwd"), name)
    return [
        module
        for path, module, held in modules_holding(name)
        if held is original or (path.startswith(f"{_ROOT}.") and hasattr(held, "__code__"))
    ]


def fused_kernels() -> Mapping[str, Any]:
    """Return TE's fused attention kernels by name. Only ROCm's fork has one named ``CK``."""
    kernels = home_of("fused_attn_fwd").FusedAttnBackend
    return getattr(kernels, "__members__", kernels)

"""Where TE keeps things."""

from __future__ import annotations

import sys
from types import ModuleType

from rocm_accel.adapters.base import Unsupported

HOST = "transformer_engine"
_ROOT = "transformer_engine.pytorch"
#: Each name's module: today's, then 2.2's.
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
    """TE's modules with a function of this name, and anyone else's that imported TE's."""
    original = getattr(home_of("fused_attn_fwd"), name)
    return [
        module
        for path, module in sys.modules.copy().items()
        # Not getattr: some modules import, or warn, when asked for a name that they lack.
        if isinstance(module, ModuleType)
        and (held := vars(module).get(name)) is not None
        and (held is original or (path.startswith(f"{_ROOT}.") and hasattr(held, "__code__")))
    ]


def is_rocm_fork() -> bool:
    """The fork keeps upstream's version numbers, but has its own kernels."""
    kernels = home_of("fused_attn_fwd").FusedAttnBackend
    return "CK" in getattr(kernels, "__members__", kernels)

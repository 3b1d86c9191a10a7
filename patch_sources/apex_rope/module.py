"""Guarded AITER kernels for the four fused RoPE functions, with the native kernel as the fallback."""

from __future__ import annotations

import importlib
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from patch_sources import _router
from rocm_accel.adapters.apex.rope import HOST, VARIANTS
from rocm_accel.adapters.signature import Arguments, Signature
from rocm_accel.libraries.aiter import installation
from rocm_accel.ops.rope.backends.aiter_hip import AiterRope
from rocm_accel.settings import APEX_SWITCH, read_switch

_EXTENSION = "fused_rotary_positional_embedding"


class _LazyExtension:
    """Importing the native extension can compile it, which only a fallback should pay for."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(importlib.import_module(_EXTENSION), name)


def guarded_names(fused_rope: dict[str, Any]) -> dict[str, Any]:
    """What to rebind among the globals of ``fused_rope``, in either layout of its classes."""
    _router.use("rope", AiterRope())
    names: dict[str, Any] = {"AITER_ROPE_BACKEND": _selects_aiter(fused_rope)}
    names[_EXTENSION] = fused_rope.get(_EXTENSION) or _LazyExtension()
    for base, (serve, parameters) in VARIANTS.items():
        # From 1.7 the base class is a stub, and each call picks one of two subclasses.
        native = fused_rope.get(f"{base}Apex", fused_rope[base])
        signature = Signature(native.forward, f"{base}.forward", parameters)
        names[base] = _guarded(base, native, signature, serve, fused_rope)
        if f"{base}Aiter" in fused_rope:
            names[f"{base}Aiter"] = names[base]
    return names


def _selects_aiter(fused_rope: dict[str, Any]) -> bool:
    is_on = fused_rope[APEX_SWITCH] if APEX_SWITCH in fused_rope else read_switch(APEX_SWITCH) is not False
    if not is_on:
        return False
    # Judged from its files. AITER itself is imported by the first call.
    reason = installation.why_unusable()
    if reason and (fused_rope.get("AITER_ROPE_BACKEND") or read_switch(APEX_SWITCH)):
        warnings.warn(f"Using the native apex kernel for RoPE, because {reason}", stacklevel=3)
    return reason is None


def _guarded(
    name: str,
    native: Any,
    signature: Signature,
    serve: Callable[[Arguments], Tensor | None],
    fused_rope: dict[str, Any],
) -> Any:
    class Guarded(native):  # type: ignore[misc]
        """``apply`` tries AITER, which records its own backward. The inherited passes are the native ones."""

        __module__, __qualname__ = native.__module__, name

        @classmethod
        def apply(cls, *args: Any, **kwargs: Any) -> Any:
            # A subclass may have a forward of its own.
            if cls is Guarded and fused_rope["AITER_ROPE_BACKEND"] and not torch.compiler.is_compiling():
                arguments = signature.bind(args, kwargs)
                if isinstance(arguments, str):
                    _router.decline(HOST, "rope", arguments)
                elif (output := serve(arguments)) is not None:
                    return output
            return super().apply(*args, **kwargs)

    Guarded.__name__ = name
    return Guarded

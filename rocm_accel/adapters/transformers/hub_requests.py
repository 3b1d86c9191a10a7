"""With ``hub`` named, a model's own requests for the Hub's AITER kernels take our guarded route.

Left to themselves on ROCm, they drop sinks, rotate every row by the first row's positions, and give
RoPE no gradient.
"""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from rocm_accel.adapters.base import require_parameters
from rocm_accel.adapters.patching import Patches, Slot
from rocm_accel.routing import router

_REPOSITORY = "kernels-community/aiter-flash-attn"
_ROPE_LAYER = "rotary_pos_emb"


def is_ours(op: str) -> bool:
    return bool(torch.version.hip) and "hub" in router.settings().named.get(op, ())


def patch(modeling_utils: ModuleType, patches: Patches, our_name: str) -> None:
    def wrap_check(original: Callable[..., str]) -> Callable[..., str]:
        def check(self: Any, attn_implementation: str | None, *args: Any, **kwargs: Any) -> str:
            redirect = patches.active and is_ours("attention") and leads_to_the_hub(attn_implementation)
            return original(self, our_name if redirect else attn_implementation, *args, **kwargs)

        return check

    def wrap_kernelize(original: Callable[..., Any]) -> Callable[..., Any]:
        def kernelize(model: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
            # Out of the loader's sight, a RoPE layer keeps calling the function that we route.
            hidden = _rope_layers(model) if patches.active and is_ours("rope") else []
            for layers, name, _ in hidden:
                layers.pop(name, None)
            try:
                return original(model, *args, **kwargs)
            finally:
                for layers, name, layer in hidden:
                    layers[name] = layer

        return kernelize

    checker = Slot(modeling_utils.PreTrainedModel, "_check_and_adjust_attn_implementation")
    require_parameters(checker.get(), checker.describe(), "self", "attn_implementation")
    patches.wrap(checker, wrap_check)
    # Only the versions that map RoPE to the Hub have this.
    loader = Slot(importlib.import_module("transformers.integrations.hub_kernels"), "_kernels_kernelize")
    if loader.get() is not None:
        patches.wrap(loader, wrap_kernelize)


def leads_to_the_hub(implementation: str | None) -> bool:
    if implementation == "flash_attention_2":
        return importlib.util.find_spec("flash_attn") is None
    return implementation == "flash_attention_3" or str(implementation).partition("@")[0] == _REPOSITORY


def _rope_layers(model: torch.nn.Module) -> list[tuple[dict[str, Any], str, Any]]:
    return [
        (layers, name, layer)
        for layers in (getattr(module, "_kernel_funcs", {}) for module in model.modules())
        for name, layer in layers.items()
        if getattr(layer, "kernel_layer_name", None) == _ROPE_LAYER
    ]

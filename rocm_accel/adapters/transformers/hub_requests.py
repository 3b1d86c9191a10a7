"""A model's own requests for kernels from the Hub.

With ``hub`` named, those for AITER's kernels take our guarded route. Left to themselves on ROCm, they drop
sinks, rotate every row by the first row's positions, and give RoPE no gradient. Requests for attention are
answered in ``attention.flash``.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Iterable
from typing import Any

import torch

from rocm_accel.adapters.patching import Patches, Slot
from rocm_accel.routing import router

_ROPE_LAYER = "rotary_pos_emb"
#: We fuse these. torch runs each of the activations as one kernel, so a model that we leave loses nothing.
_OUR_LAYERS = ("RMSNorm", "RMSNormGated", "MLP", "SiLU", "GeLU", "GeluTanh")


def is_ours(op: str) -> bool:
    return bool(torch.version.hip) and "hub" in router.settings().named.get(op, ())


def patch(patches: Patches) -> None:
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

    # Only the versions that map RoPE to the Hub have this.
    loader = Slot(importlib.import_module("transformers.integrations.hub_kernels"), "_kernels_kernelize")
    if loader.get() is not None:
        patches.wrap(loader, wrap_kernelize)


def keep_from_the_hub(classes: Iterable[Any], patches: Patches) -> None:
    """On a GPU, transformers 5 sets each instance's ``forward`` to a Hub kernel, which would hide ours."""
    for layer in classes:
        if getattr(layer, "kernel_layer_name", None) in _OUR_LAYERS and (
            condition := vars(layer).get("kernel_condition")
        ):
            layer.kernel_condition = staticmethod(functools.partial(_wants_the_hub, condition))
            patches.on_restore(functools.partial(setattr, layer, "kernel_condition", condition))


def _wants_the_hub(condition: Callable[[torch.nn.Module], bool], module: torch.nn.Module) -> bool:
    return not (torch.version.hip or router.settings().anywhere) and condition(module)


def _rope_layers(model: torch.nn.Module) -> list[tuple[dict[str, Any], str, Any]]:
    return [
        (layers, name, layer)
        for layers in (getattr(module, "_kernel_funcs", {}) for module in model.modules())
        for name, layer in layers.items()
        if getattr(layer, "kernel_layer_name", None) == _ROPE_LAYER
    ]

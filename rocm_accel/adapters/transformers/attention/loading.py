"""The choice of attention when a model is loaded.

Our name never enters a config. ``"rocm_accel"`` resolves to the model's own default, which is the one
that we route. So a model keeps working after ``disable()``, and pickles with no trace of us.
"""

from __future__ import annotations

import functools
import importlib.util
import sys
from collections.abc import Callable
from contextvars import ContextVar
from types import ModuleType
from typing import Any

import torch

from rocm_accel.adapters.base import require_parameters
from rocm_accel.adapters.patching import Patches, Slot
from rocm_accel.adapters.transformers import hub_requests
from rocm_accel.routing import router

NAME = "rocm_accel"
#: These model types have no SDPA. Their eager attention is plain attention with this one further option.
EAGER_MODELS = {"gpt_oss": "s_aux", "mimo_v2_flash": "s_aux", "gemma2": "softcap", "vaultgemma": "softcap"}
# This equals "eager" but is a distinct object, which tells a default from a user's explicit choice.
# Copies of a config keep the object; assigning "eager", or a pickle, gives the ordinary string.
_EAGER_BY_DEFAULT = "".join(("ea", "ger"))
FLASH_PACKAGES = {"flash_attention_2": "flash_attn", "flash_attention_3": "flash_attn_interface"}
#: On ROCm transformers answers this name with a kernel from the Hub, whatever is installed.
HUB_NAME = "flash_attention_3"
#: The host hands the outer model's choice down to its parts, whose own defaults may differ.
_is_switching_to_defaults = ContextVar("is_switching_to_defaults", default=False)


@functools.cache
def is_missing(package: str) -> bool:
    return package not in sys.modules and importlib.util.find_spec(package) is None


@torch.compiler.assume_constant_result
def stands_in(implementation: object) -> bool:
    """Whether we replace this flash attention. A model is loaded before it is moved, so any device counts."""
    package = FLASH_PACKAGES.get(implementation) if isinstance(implementation, str) else None
    is_routed = bool(torch.version.hip) or router.settings().anywhere
    is_for_the_hub = implementation == HUB_NAME and hub_requests.is_ours("attention")
    return package is not None and is_routed and (is_for_the_hub or is_missing(package))


def is_eager_by_default(config: object) -> bool:
    return getattr(config, "_attn_implementation", None) is _EAGER_BY_DEFAULT


def patch_core(modeling_utils: ModuleType, patches: Patches) -> None:
    hub_requests.patch(patches)
    model_class = getattr(modeling_utils, "PreTrainedModel", None)
    resolver = Slot(model_class, "get_correct_attn_implementation")
    setter = Slot(model_class, "set_attn_implementation")
    require_parameters(resolver.get(), resolver.describe(), "self", "requested_attention")
    require_parameters(setter.get(), setter.describe(), "self", "attn_implementation")

    def wrap_resolver(original: Callable[..., str]) -> Callable[..., str]:
        def resolve(self: Any, requested_attention: str | None, *args: Any, **kwargs: Any) -> str:
            if not patches.active:
                return original(self, requested_attention, *args, **kwargs)
            if requested_attention == NAME or _is_switching_to_defaults.get():
                requested_attention = None
            _forget_name_in_sub_configs(self.config)
            chosen = original(self, requested_attention, *args, **kwargs)
            if requested_attention is None and chosen == "eager" and self.config.model_type in EAGER_MODELS:
                return _EAGER_BY_DEFAULT
            if chosen != "sdpa" and chosen is not _EAGER_BY_DEFAULT:
                # Eager attention is counted as it runs, under the name of the layer.
                model = "" if chosen == "eager" else f", as {self.config.model_type} does"
                patches.note(host_choice_note(chosen) + model)
            if type(self).__module__.startswith("transformers_modules."):
                patches.note(f"{type(self).__name__} is remote code, whose own layers are not routed")
            return chosen

        return resolve

    def wrap_setter(original: Callable[..., None]) -> Callable[..., None]:
        def set_implementation(self: Any, attn_implementation: Any, *args: Any, **kwargs: Any) -> None:
            token = _is_switching_to_defaults.set(attn_implementation == NAME)
            try:
                original(self, attn_implementation, *args, **kwargs)
            finally:
                _is_switching_to_defaults.reset(token)
            # The host sees no change from "eager" to "eager", and would keep the mark of a default.
            chosen = (
                attn_implementation.get("") if isinstance(attn_implementation, dict) else attn_implementation
            )
            if chosen == "eager" and is_eager_by_default(self.config):
                self.config._attn_implementation_internal = chosen

        return set_implementation

    patches.wrap(resolver, wrap_resolver)
    patches.wrap(setter, wrap_setter)


def host_choice_note(implementation: str) -> str:
    return f"attention stays with the host in models that use {implementation!r}"


def _forget_name_in_sub_configs(config: Any) -> None:
    for key in getattr(config, "sub_configs", ()):
        if (sub_config := getattr(config, key, None)) is not None:
            if getattr(sub_config, "_attn_implementation_internal", None) == NAME:
                sub_config._attn_implementation_internal = None
            _forget_name_in_sub_configs(sub_config)

"""The choice of attention when a model is loaded.

Our name never enters a config. ``"rocm_accel"`` resolves to the model's own default, which is the one
that we route. So a model keeps working after ``disable()``, and pickles with no trace of us.
"""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

from rocm_accel.adapters.base import require_parameters
from rocm_accel.adapters.patching import Patches, Slot
from rocm_accel.adapters.transformers import hub_requests

NAME = "rocm_accel"
#: Model types without SDPA support whose eager attention is plain attention with sinks.
SINK_MODELS = ("gpt_oss",)
# Equal to "eager" but a distinct object, which tells a default from a user's explicit choice.
# Copies of a config keep the object; assigning "eager", or a pickle, gives the ordinary string.
_EAGER_BY_DEFAULT = "".join(("ea", "ger"))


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
            if requested_attention == NAME:
                requested_attention = None
            _forget_name_in_sub_configs(self.config)
            chosen = original(self, requested_attention, *args, **kwargs)
            if requested_attention is None and chosen == "eager" and self.config.model_type in SINK_MODELS:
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
            original(self, attn_implementation, *args, **kwargs)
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

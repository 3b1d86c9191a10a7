"""What calling a module runs beside its class's ``forward``: trainers' wrappers and frameworks' hooks."""

from __future__ import annotations

import inspect
from types import CodeType
from typing import Any

from torch import nn

from rocm_accel.adapters.patching import without_replacements
from rocm_accel.adapters.peft import LAYER_MODULES
from rocm_accel.adapters.probing.hooks import ZERO_3, hooks_of
from rocm_accel.adapters.probing.reflection import module_of, package_of

FSDP = "torch.distributed.fsdp."
#: The report names these by the module that their hooks come from.
_FRAMEWORKS: dict[Any, str] = {
    ZERO_3: "DeepSpeed ZeRO-3",
    "accelerate.hooks": "accelerate's device_map",
    "torch.distributed.tensor.": "tensor parallelism",
    "peft.tuners.lora.model": "PEFT",
}
#: With this one TRL's trainers call a model's backbone, and compute the head themselves.
FUSED_HEAD = ("trl.trainer.utils", "_fused_forward")
#: Trainers put these around a model's forward, and they keep no state. Each has the variable that holds the
#: function inside it.
_WRAPPERS = {
    ("accelerate.utils.operations", "forward"): "model_forward",
    ("torch.amp.autocast_mode", "decorate_autocast"): "func",
    FUSED_HEAD: "original_forward",
}
_CONVERTER = ("accelerate", "ConvertOutputsToFp32")
_PLAIN_LORA, FOUR_BIT_LORA = zip(LAYER_MODULES, ("Linear", "Linear4bit"), strict=True)


def place_of(namespace: dict[str, Any], code: CodeType) -> tuple[str, str]:
    """Names a function or a frame by its module and its code, which ``functools.wraps`` cannot disguise."""
    return namespace.get("__name__", ""), code.co_name


def class_name(module: nn.Module) -> tuple[str, str]:
    """Gives its class's module and name. FSDP2 derives a class of its own from each that it shards."""
    kind = type(module)
    if len(bases := kind.__bases__) == 2 and f"{bases[0].__module__}.".startswith(FSDP):
        kind = bases[1]
    return kind.__module__, kind.__name__


def has_own_forward(module: nn.Module, may_be_wrapped: bool = False) -> bool:
    """Whether it runs its class's function, inside nothing but our replacements and trainers' wrappers."""

    def is_own(forward: Any) -> bool:
        if inspect.ismethod(forward):
            return forward.__self__ is module and is_own(forward.__func__)
        if may_be_wrapped and (package_of(forward), type(forward).__name__) == _CONVERTER:
            return is_own(forward.model_forward)
        if not inspect.isfunction(forward := without_replacements(forward)):
            return False
        if may_be_wrapped and (inner := _WRAPPERS.get(place_of(forward.__globals__, forward.__code__))):
            return is_own(inspect.getclosurevars(forward).nonlocals.get(inner))
        return inspect.unwrap(type(module).forward, stop=lambda layer: layer is forward) is forward

    state = vars(module)
    return "_call_impl" not in state and ("forward" not in state or is_own(state["forward"]))


def framework_hooking(module: nn.Module) -> str | None:
    sources = [module_of(hook) for hook in (*hooks_of(module), module.forward)]
    return next(
        (name for path, name in _FRAMEWORKS.items() if any(x.startswith(path) for x in sources)), None
    )


def is_only_aligned(module: nn.Module) -> bool:
    """Whether all that it has is the ``forward`` with which accelerate moves inputs to its device."""
    hook = type(vars(module).get("_hf_hook"))
    is_aligning = (hook.__module__, hook.__name__) == ("accelerate.hooks", "AlignDevicesHook")
    return is_aligning and module_of(module.forward) == hook.__module__ and not hooks_of(module)


def is_four_bit(module: nn.Module) -> bool:
    """Unlike most quantised layers, this one leaves its input as it is, so no token affects another."""
    kinds = ((kind.__module__, kind.__name__) for kind in type(module).__mro__)
    return ("bitsandbytes.nn.modules", "Linear4bit") in kinds


def is_lora_linear(module: nn.Module) -> bool:
    return class_name(module) in (_PLAIN_LORA, FOUR_BIT_LORA)

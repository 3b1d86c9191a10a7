"""Taking over a model's own call of its head for one forward pass, with nothing put on any module."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable
from contextvars import ContextVar
from types import BuiltinFunctionType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rocm_accel.adapters.base import owner_of
from rocm_accel.adapters.forwards import FSDP, class_name, framework_hooking, has_own_forward, is_lora_linear
from rocm_accel.adapters.patching import is_in_force
from rocm_accel.adapters.probing.hooks import ZERO_3, hooks_of
from rocm_accel.adapters.probing.reflection import module_of

#: A handler gets the head's input, and returns the head's output or else None.
Handler = Callable[[Tensor], Any]
#: A call that passes through any other code is somebody else's, as in a hook or a checkpoint.
_MODELS_OWN = (
    *("transformers.", "kernels.", "torch.nn.modules.", "contextlib", "rocm_accel."),
    *("peft.utils.other", "peft.tuners.lora.layer"),
)


class Head(NamedTuple):
    #: The model calls this module, which may be a wrapper of PEFT's.
    called: nn.Module
    #: This one computes the logits.
    layer: Any

    def is_partitioned(self) -> bool:
        return any(module_of(hook).startswith(ZERO_3) for hook in hooks_of(self.layer))


class _Takeover(NamedTuple):
    head: Head
    handler: Handler
    #: This is the id of the frame that called the model.
    entry: int


#: The innermost takeover comes first.
_takeovers: ContextVar[tuple[_Takeover, ...]] = ContextVar("takeovers", default=())
_lock = threading.Lock()
_passes = 0
_linear_forward = nn.Linear.forward


def head_of(model: Any) -> Head | None:
    try:
        called = model.get_output_embeddings()
    except (AttributeError, NotImplementedError):
        return None
    return Head(called, _layer_in(called)) if isinstance(called, nn.Module) else None


def _layer_in(head: Any) -> nn.Module:
    """A wrong guess does no harm, since a layer that is not called is not taken over."""
    if class_name(head) == ("peft.utils.other", "ModulesToSaveWrapper"):
        names = [] if head.disable_adapters else head.active_adapters[:1]
        return (
            head.modules_to_save[names[0]]
            if names and names[0] in head.modules_to_save
            else head.original_module
        )
    if is_lora_linear(head):
        is_active = not (head.disable_adapters or head.merged) and any(
            map(head.lora_A.__contains__, head.active_adapters)
        )
        return head if is_active else head.base_layer
    return head


def why_not_plain(head: Head) -> str | None:
    """Says why the head is neither a plain linear layer nor one with a LoRA adapter that we route."""
    layer = head.layer
    if is_lora_linear(layer):
        if not is_in_force(type(layer).forward):
            return "its head has a LoRA adapter, and lora is left to the host"
        if _is_observed(layer, FSDP) or hooks_of(layer.base_layer):
            return _why_observed(layer)
        layer = layer.base_layer
    if type(layer).forward is not nn.Linear.forward or nn.utils.parametrize.is_parametrized(layer):
        return f"its head is {owner_of(type(layer))}'s {type(layer).__name__}, not a plain linear layer"
    if _is_observed(layer, (FSDP, *ZERO_3)):
        return _why_observed(layer)
    is_torchs = nn.Linear.forward in (_linear_forward, _forward) and owner_of(_linear_forward) == "torch"
    # ZeRO-3's function computes the same, and only saves the weight in another way.
    is_zeros = (module_of(F.linear), getattr(F.linear, "__name__", "")) == (
        "deepspeed.runtime.zero.linear",
        "zero3_linear_wrap",
    )
    if not is_torchs or not (isinstance(F.linear, BuiltinFunctionType) or is_zeros):
        return "torch's linear layer has been replaced"
    return None


def _why_observed(layer: nn.Module) -> str:
    framework = framework_hooking(layer)
    if framework and (is_lora_linear(layer) or "ZeRO" not in framework):
        return f"{framework} hooks its head"
    return "its head has a hook, or a forward of its own"


def handlers_of(head: Head) -> list[Handler]:
    return [takeover.handler for takeover in _takeovers.get() if takeover.head == head]


def run_with_head(head: Head, handler: Handler, run_model: Callable[[], Any]) -> Any:
    """The head must be plain."""
    # A removed accelerate hook leaves torch's own function bound to the head, where it would hide ours.
    vars(head.layer).pop("forward", None)
    token = _takeovers.set((_Takeover(head, handler, id(inspect.currentframe())), *_takeovers.get()))
    _count_pass(1)
    try:
        return run_model()
    finally:
        _count_pass(-1)
        _takeovers.reset(token)


def taken_over(layer: nn.Module, input: Tensor) -> Any:
    """Returns what a handler makes of this call of a layer, or None if the layer has to compute it."""
    for head, handler, entry in _takeovers.get():
        if (
            head.layer is layer
            and _is_models_own_call(head, entry)
            and (output := handler(input)) is not None
        ):
            return output
    return None


def _count_pass(change: int) -> None:
    """torch's linear layer is patched only while some thread is inside such a pass."""
    global _passes
    with _lock:
        _passes += change
        if nn.Linear.forward in (_linear_forward, _forward):
            nn.Linear.forward = _forward if _passes else _linear_forward  # type: ignore[method-assign]


@functools.wraps(_linear_forward)
def _forward(self: nn.Linear, input: Tensor) -> Tensor:
    if not torch.compiler.is_compiling() and (output := taken_over(self, input)) is not None:
        return output
    return _linear_forward(self, input)


def _is_models_own_call(head: Head, entry: int) -> bool:
    frame = inspect.currentframe()
    while (frame := frame and frame.f_back) and id(frame) != entry:
        package = frame.f_globals.get("__name__", "")
        if not package.startswith(_MODELS_OWN):
            return False
        # A module around the head would show the result to its hooks.
        if package == nn.Module.__module__:
            module = frame.f_locals["self"]
            if _is_observed(module, (FSDP, *ZERO_3, "rocm_accel.") if module in head else FSDP):
                return False
    return frame is not None


def _is_observed(module: nn.Module, harmless: str | tuple[str, ...]) -> bool:
    """Hooks from the ``harmless`` modules only gather weights."""
    return not (has_own_forward(module) and all(module_of(x).startswith(harmless) for x in hooks_of(module)))

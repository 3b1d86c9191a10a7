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
from rocm_accel.adapters.probing.definitions import hooks_of

FSDP = "torch.distributed.fsdp."
#: The report names these by the module that their hooks come from.
_FRAMEWORKS = {
    "deepspeed.runtime.zero.": "DeepSpeed ZeRO-3",
    "accelerate.hooks": "accelerate's device_map",
    "torch.distributed.tensor.": "tensor parallelism",
}
#: A handler gets the head's input, and returns the head's output or else None.
Handler = Callable[[Tensor], Tensor | None]
#: A call that passes through any other code is somebody else's, as in a hook or a checkpoint.
_MODELS_OWN = ("transformers.", "kernels.", "torch.nn.modules.", "contextlib", "rocm_accel.")


class _Takeover(NamedTuple):
    head: nn.Module
    handler: Handler
    #: This is the id of the frame that called the model.
    entry: int


#: The innermost takeover comes first.
_takeovers: ContextVar[tuple[_Takeover, ...]] = ContextVar("takeovers", default=())
_lock = threading.Lock()
_passes = 0
_linear_forward = nn.Linear.forward


def head_of(model: Any) -> nn.Module | None:
    try:
        head = model.get_output_embeddings()
    except (AttributeError, NotImplementedError):
        return None
    return head if isinstance(head, nn.Module) else None


def why_not_plain(head: nn.Module) -> str | None:
    if type(head).forward is not nn.Linear.forward or nn.utils.parametrize.is_parametrized(head):
        return f"its head is {owner_of(type(head))}'s {type(head).__name__}, not a plain linear layer"
    if _is_observed(head):
        if framework := framework_hooking(head):
            return f"{framework} hooks its head"
        return "its head has a hook, or a forward of its own"
    is_torchs = nn.Linear.forward in (_linear_forward, _forward) and owner_of(_linear_forward) == "torch"
    if not is_torchs or not isinstance(F.linear, BuiltinFunctionType):
        return "torch's linear layer has been replaced"
    return None


def framework_hooking(module: nn.Module) -> str | None:
    sources = [module_of(hook) for hook in (*hooks_of(module), module.forward)]
    return next(
        (name for path, name in _FRAMEWORKS.items() if any(x.startswith(path) for x in sources)), None
    )


def handlers_of(head: nn.Module) -> list[Handler]:
    return [takeover.handler for takeover in _takeovers.get() if takeover.head is head]


def run_with_head(head: nn.Module, handler: Handler, run_model: Callable[[], Any]) -> Any:
    """The head must be plain."""
    # A removed accelerate hook leaves torch's own function bound to the head, where it would hide ours.
    vars(head).pop("forward", None)
    token = _takeovers.set((_Takeover(head, handler, id(inspect.currentframe())), *_takeovers.get()))
    _count_pass(1)
    try:
        return run_model()
    finally:
        _count_pass(-1)
        _takeovers.reset(token)


def module_of(hook: Any) -> str:
    return str(getattr(getattr(hook, "func", hook), "__module__", ""))


def _count_pass(change: int) -> None:
    """torch's linear layer is patched only while some thread is inside such a pass."""
    global _passes
    with _lock:
        _passes += change
        if nn.Linear.forward in (_linear_forward, _forward):
            nn.Linear.forward = _forward if _passes else _linear_forward  # type: ignore[method-assign]


@functools.wraps(_linear_forward)
def _forward(self: nn.Linear, input: Tensor) -> Tensor:
    if not torch.compiler.is_compiling():
        for head, handler, entry in _takeovers.get():
            if head is self and _is_models_own_call(entry) and (output := handler(input)) is not None:
                return output
    return _linear_forward(self, input)


def _is_models_own_call(entry: int) -> bool:
    frame = inspect.currentframe()
    while (frame := frame and frame.f_back) and id(frame) != entry:
        package = frame.f_globals.get("__name__", "")
        if not package.startswith(_MODELS_OWN):
            return False
        # A module around the head would show the result to its hooks.
        if package == nn.Module.__module__ and _is_observed(frame.f_locals["self"]):
            return False
    return frame is not None


def _is_observed(module: nn.Module) -> bool:
    forward = vars(module).get("forward")
    is_its_class_s = getattr(forward, "__self__", None) is module and (
        getattr(forward, "__func__", None) in (type(module).forward, _linear_forward)
    )
    return not (forward is None or is_its_class_s) or not all(
        module_of(hook).startswith(FSDP) for hook in hooks_of(module)
    )

"""Deferring a model's head for the length of one forward pass, and reporting why a loss was not fused."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.loss.loss_utils import LOSS_MAPPING

from rocm_accel.adapters import stand_in
from rocm_accel.adapters.base import owner_of
from rocm_accel.adapters.forwards import is_lora_linear
from rocm_accel.adapters.probing.definitions import WatchedFunction
from rocm_accel.adapters.probing.hooks import hooks_of
from rocm_accel.adapters.transformers import HOST
from rocm_accel.adapters.transformers.head import Head, handlers_of, head_of, run_with_head, why_not_plain
from rocm_accel.adapters.transformers.loss import outputs
from rocm_accel.adapters.transformers.loss.deferred_logits import DeferredLogits
from rocm_accel.adapters.transformers.loss.head_call import HeadCall
from rocm_accel.adapters.transformers.loss.label_preview import LabelPreview
from rocm_accel.adapters.transformers.loss.nodes import Gathered
from rocm_accel.ops.lora.call import LoraCall
from rocm_accel.ops.lora.reference import reference_low
from rocm_accel.ops.loss.call import LossCall
from rocm_accel.ops.loss.runner import baseline_of
from rocm_accel.ops.shared.precision import autocast
from rocm_accel.routing import counts, router
from rocm_accel.running.interception import why_intercepted
from rocm_accel.system import devices

_watched = functools.lru_cache(maxsize=64)(WatchedFunction)


def run_deferred(
    model: Any, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], labels: Tensor
) -> Any:
    run_model, head = functools.partial(forward, model, *args, **kwargs), head_of(model)
    # A model that is part of another may find the head deferred already.
    if head is None or any(isinstance(handler, _Deferrer) for handler in handlers_of(head)):
        return run_model()
    if obstacle := why_not_plain(head) or _obstacle(model, forward, kwargs):
        _report(model, labels.device, obstacle)
        return run_model()
    deferrer = _Deferrer(type(model).__name__, head, LabelPreview(labels))
    try:
        with deferrer.after_hooks():
            output = run_with_head(head, deferrer, run_model)
        is_fused = any(call.is_fused for call in deferrer.calls)
        if deferrer.calls:
            output = outputs.hand_over(output, is_fused)
    finally:
        for call in deferrer.calls:
            call.close()
    if not is_fused:
        _report(model, labels.device, *deferrer.why_not_fused())
    return output


class _Deferrer:
    def __init__(self, model_name: str, head: Head, labels: LabelPreview) -> None:
        self._model_name, self._head, self._labels = model_name, head, labels
        self.calls: list[HeadCall] = []
        self._gathered: list[Tensor] = []
        self._outcome = (
            "it does not call its head itself, or a hook on a layer around the head would see the logits",
            False,
        )

    def __call__(self, input: Tensor) -> Any:
        layer, device = self._head.layer, input.device
        given = input, layer.weight, layer.bias
        if unrouted := router.why_unrouted(device):
            self._outcome = str(unrouted), True
        elif reason := why_intercepted(given):
            self._outcome = reason, False
        elif devices.is_capturing(device):
            self._outcome = "a CUDA graph is being captured, and its replays have to fill the logits", False
        elif not _fit_together(*(operands := autocast(*given))):
            self._outcome = "its head's input is empty, or does not fit its weight and bias", True
        elif isinstance(adapter := _adapter_of(layer, input), str):
            self._outcome = f"its head's LoRA layer {adapter}", False
        else:
            hidden, weight, bias = operands
            # The labels are not known yet, and play no part in the route.
            call = LossCall(hidden.flatten(0, -2), weight, bias, None, hidden)
            route = router.find(HOST, "loss", (call,), baseline_of(call))
            if route.backend is None:
                self._outcome = "; ".join(counts.as_texts(route.reasons)), True
            elif self._head.is_partitioned():
                hooked, *self._gathered = Gathered.apply(*(x for x in given if x is not None))
                return hooked
            elif adapter is None:
                return self._defer((*given, None), (*operands, None))
            else:
                return self._defer((*given, adapter.b), _with_adapter(hidden, weight, bias, adapter))
        return None

    def _defer(self, given: tuple[Any, ...], operands: tuple[Any, ...]) -> Tensor:
        layer = getattr(self._head.layer, "base_layer", self._head.layer)
        self.calls.append(HeadCall(self._model_name, self._labels, layer, given, operands))
        if any(map(hooks_of, self._head)) and not self._head.is_partitioned():
            # They are FSDP's, which may free the weight as soon as the head returns.
            self.calls[-1].copy_operands()
        return DeferredLogits.of(self.calls[-1])

    def after_hooks(self) -> contextlib.AbstractContextManager[Any]:
        """Under ZeRO-3 the head returns its input, which becomes logits once the hooks have seen it."""

        def defer(module: nn.Module, inputs: Any, output: Any) -> Tensor | None:
            if not self._gathered:
                return None
            given, self._gathered = (output, *self._gathered, None, None)[:4], []
            return self._defer(given, autocast(*given))

        if self._head.is_partitioned():
            return self._head.called.register_forward_hook(defer)
        return contextlib.nullcontext()

    def why_not_fused(self) -> tuple[str, bool]:
        """Return the reason, and whether the call is the host's by design."""
        if not self.calls:
            return self._outcome
        return self.calls[-1].obstacle or "its loss is not a cross-entropy of its head's output", False


def _adapter_of(layer: nn.Module, input: Tensor) -> LoraCall | str | None:
    if not is_lora_linear(layer):
        return None
    try:
        # Reading an adapter needs private names of torch's that a plain head can do without.
        from rocm_accel.adapters.peft.layers import read_call
    except ImportError as error:
        return f"cannot be read, because {error}"
    call = read_call(layer, input)
    # Without a loss scale, the gradients of such an adapter would underflow in the head's dtype.
    if not isinstance(call, str) and call.form.result is torch.float16 is not call.form.precision:
        return "has a wider dtype than the head's fp16, with no autocast"
    return call


def _with_adapter(hidden: Tensor, weight: Tensor, bias: Tensor | None, adapter: LoraCall) -> tuple[Any, ...]:
    low = adapter.scale * reference_low(adapter.with_mask())
    if adapter.bias is not None:
        bias = (adapter.scale * adapter.bias + (0 if bias is None else bias)).to(hidden.dtype)
    return torch.cat((hidden, low.to(hidden.dtype)), -1), weight, bias, adapter.b.to(hidden.dtype)


def _fit_together(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    if hidden.ndim < 2 or not hidden.numel() or hidden.shape[-1:] != weight.shape[1:]:
        return False
    if weight.layout != torch.strided or (bias is not None and bias.shape != weight.shape[:1]):
        return False
    return all(x is None or (x.dtype, x.device) == (hidden.dtype, hidden.device) for x in (weight, bias))


def _obstacle(model: Any, forward: Callable[..., Any], kwargs: dict[str, Any]) -> str | None:
    """Only the host's own code may be handed deferred logits."""
    if not stand_in.HAS_STAND_INS:
        return "this version of torch lacks an internal function that the fused loss needs"
    if (wants_names := kwargs.get("return_dict")) is None:
        wants_names = getattr(model.config, "return_dict", True)
    if not wants_names:
        return "with return_dict=False it returns a tuple, which has to hold the logits"
    for function in (inspect.unwrap(forward), nn.functional.cross_entropy, _loss_function_of(model)):
        if (owner := owner_of(function)) not in ("torch", HOST):
            return f"its loss function is owned by {owner}"
        if owner == HOST and (obstacle := _watched(function).obstacle()):
            return f"its forward or its loss function is not the stock one: {obstacle}"
    return None


def _loss_function_of(model: Any) -> Any:
    """The host's property warns of a model that has no loss type, even if that model never asks for it."""
    member = inspect.getattr_static(model, "loss_function", None)
    if not isinstance(member, property) or owner_of(member.fget) != HOST:
        return getattr(model, "loss_function", nn.functional.cross_entropy)
    default = LOSS_MAPPING.get(getattr(model, "loss_type", None) or "", LOSS_MAPPING["ForCausalLM"])
    return getattr(model, "_loss_function", default)


def _report(model: Any, device: torch.device, reason: str, is_by_design: bool = False) -> None:
    if is_by_design or router.why_unrouted(device):
        router.leave(HOST, "loss", f"{type(model).__name__}: {reason}")
    else:
        router.leave_or_raise(HOST, "loss", f"{type(model).__name__}: {reason}")

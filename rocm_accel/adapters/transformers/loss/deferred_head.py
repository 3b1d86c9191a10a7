"""Deferring a model's head for the length of one forward pass, and reporting why a loss was not fused."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from types import BuiltinFunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rocm_accel import devices
from rocm_accel.adapters.base import owner_of
from rocm_accel.adapters.probing.definitions import hooks_of
from rocm_accel.adapters.transformers import HOST
from rocm_accel.adapters.transformers.loss.deferred_logits import FSDP, DeferredLogits, module_of
from rocm_accel.adapters.transformers.loss.head_call import HeadCall
from rocm_accel.adapters.transformers.loss.label_preview import LabelPreview
from rocm_accel.ops import stand_in
from rocm_accel.ops.interception import foreign_mode, why_intercepted
from rocm_accel.ops.loss.api import autocast_operands
from rocm_accel.ops.loss.call import LossCall
from rocm_accel.ops.loss.runner import baseline_of
from rocm_accel.routing import counts, router


@contextlib.contextmanager
def deferring_head(model: Any, labels: Tensor) -> Iterator[None]:
    head, device = _head_of(model), labels.device
    # A model that is part of another may find the head deferred already.
    if head is None or isinstance(vars(head).get("forward"), _DeferringForward):
        yield
    elif obstacle := _obstacle(model, head):
        _report(model, device, obstacle)
        yield
    else:
        forward = vars(head)["forward"] = _DeferringForward(type(model).__name__, head, LabelPreview(labels))
        try:
            yield
        finally:
            if vars(head).get("forward") is forward:
                del vars(head)["forward"]
        for call in forward.calls:
            call.close()
        if not any(call.is_fused for call in forward.calls):
            _report(model, device, *forward.why_not_fused())


class _DeferringForward:
    def __init__(self, model_name: str, head: nn.Module, labels: LabelPreview) -> None:
        self._labels = labels
        self._model_name, self._head, self._thread = model_name, head, threading.get_ident()
        self.calls: list[HeadCall] = []
        self._outcome = "it computes its logits without calling its head", False

    def __call__(self, input: Tensor) -> Tensor:
        weight: Any = self._head.weight
        bias: Any = self._head.bias
        if torch.compiler.is_compiling() or threading.get_ident() != self._thread:
            return F.linear(input, weight, bias)
        if (call := self._defer((input, weight, bias))) is None:
            return F.linear(input, weight, bias)
        self.calls.append(call)
        return DeferredLogits.of(call)

    def why_not_fused(self) -> tuple[str, bool]:
        """The reason, and whether the call is the host's by design."""
        if not self.calls:
            return self._outcome
        return self.calls[-1].obstacle or "its loss is not a cross-entropy of its head's output", False

    def _defer(self, given: tuple[Tensor, Tensor, Tensor | None]) -> HeadCall | None:
        device = given[0].device
        if unrouted := router.why_unrouted(device):
            self._outcome = str(unrouted), True
        elif reason := why_intercepted(given):
            self._outcome = reason, False
        elif devices.is_capturing(device):
            self._outcome = "a replayed graph would not refresh deferred logits", False
        elif not _fit_together(*(operands := autocast_operands(*given))):
            self._outcome = "its head's input is empty, or does not fit its weight", True
        else:
            hidden, weight, bias = operands
            # The labels are not known yet, and play no part in the route.
            call = LossCall(hidden.flatten(0, -2), weight, bias, hidden)
            route = router.find(HOST, "loss", (call,), baseline_of(call))
            if route.backend is not None:
                is_private = tuple(x is not original for x, original in zip(operands, given, strict=True))
                head_call = HeadCall(self._model_name, self._labels, operands, is_private)
                if hooks_of(self._head):
                    # They are FSDP's, which may free the weight as soon as the head returns.
                    head_call.copy_operands()
                return head_call
            self._outcome = "; ".join(counts.as_texts(route.reasons)), True
        return None


def _fit_together(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    if hidden.ndim < 2 or not hidden.numel() or hidden.shape[-1:] != weight.shape[1:]:
        return False
    return all(x is None or (x.dtype, x.device) == (hidden.dtype, hidden.device) for x in (weight, bias))


def _head_of(model: Any) -> nn.Module | None:
    try:
        head = model.get_output_embeddings()
    except (AttributeError, NotImplementedError):
        return None
    return head if isinstance(head, nn.Module) else None


def _obstacle(model: nn.Module, head: nn.Module) -> str | None:
    if not stand_in.IS_SUPPORTED:
        return "this torch lacks a private name that deferred logits need"
    if mode := foreign_mode():
        return f"{mode} is active, and may redefine any torch function"
    if type(head).forward is not nn.Linear.forward or nn.utils.parametrize.is_parametrized(head):
        return f"its head is {owner_of(type(head))}'s {type(head).__name__}, not a plain linear layer"
    if "forward" in vars(head) or not all(module_of(hook).startswith(FSDP) for hook in hooks_of(head)):
        return "its head has a hook, or a forward of its own"
    if owner_of(nn.Linear.forward) != "torch" or not isinstance(F.linear, BuiltinFunctionType):
        return "torch's linear layer has been replaced"
    # Another library's kernel would take the logits' memory, and gain nothing from our deferring them.
    for function in (F.cross_entropy, vars(model).get("_loss_function")):
        if function is not None and owner_of(function) not in ("torch", HOST):
            return f"its loss function is owned by {owner_of(function)}"
    return None


def _report(model: Any, device: torch.device, reason: str, is_by_design: bool = False) -> None:
    if is_by_design or router.why_unrouted(device):
        router.leave(HOST, "loss", f"{type(model).__name__}: {reason}")
    else:
        router.decline(HOST, "loss", f"{type(model).__name__}: {reason}")

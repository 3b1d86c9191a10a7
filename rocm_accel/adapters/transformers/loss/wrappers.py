"""Patching the forward of each model that takes labels, and noticing forwards that belong to others."""

from __future__ import annotations

import functools
import inspect
from types import ModuleType
from typing import Any

import torch
from torch import nn

from rocm_accel.adapters.base import classes_of, owner_of
from rocm_accel.adapters.guards import count_trace
from rocm_accel.adapters.patching import Method, Patches, Slot
from rocm_accel.adapters.transformers import HOST
from rocm_accel.adapters.transformers.head import head_of
from rocm_accel.adapters.transformers.loss.deferred_head import run_deferred
from rocm_accel.routing import router

#: What these put around a model's forward does not replace its loss.
_NEUTRAL_OWNERS = (HOST, "torch", "accelerate", "kernels", "contextlib", "rocm_accel")
_NO_LABELS = (
    "it was given no labels, and trained on a loss that was computed from all of its logits. Trainer does "
    "that for label_smoothing_factor and compute_loss_func"
)


def patch_core(modeling_utils: ModuleType, patches: Patches) -> None:
    """TRL and Liger replace the forward of one instance, whose calls then never reach us.

    Trainers call ``train`` before each step, and a fused head has to ask for the output embeddings.
    """
    for name in ("train", "get_output_embeddings"):
        owner = next(base for base in modeling_utils.PreTrainedModel.__mro__ if name in vars(base))
        if owner is not nn.Module:
            patches.wrap(Slot(owner, name), functools.partial(_watching, patches))


def patch_model(module: ModuleType, patches: Patches) -> None:
    for model_class in classes_of(module):
        forward = vars(model_class).get("forward")
        if not inspect.isfunction(forward) or not hasattr(model_class, "get_output_embeddings"):
            continue
        parameters = list(inspect.signature(forward).parameters)
        if "labels" in parameters and not _note_foreign_forward(model_class.__name__, forward, patches):
            position = parameters.index("labels") - 1
            patches.wrap(Slot(model_class, "forward"), functools.partial(_fusing, patches, position))


def _fusing(patches: Patches, position: int, original: Method) -> Method:
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        labels = args[position] if len(args) > position else kwargs.get("labels")
        if not isinstance(labels, torch.Tensor) or not patches.active:
            output = original(self, *args, **kwargs)
            if torch.is_grad_enabled() and patches.active and not torch.compiler.is_compiling():
                _count_if_trained_on(self, output)
            return output
        if torch.compiler.is_compiling():
            # The logits are an output of the graph, so it has to compute them.
            count_trace(HOST, "loss", type(self).__name__)
            return original(self, *args, **kwargs)
        shifted = kwargs.get("shift_labels")
        scored = shifted if isinstance(shifted, torch.Tensor) else labels
        return run_deferred(self, original, args, kwargs, scored)

    return forward


def _count_if_trained_on(model: nn.Module, output: Any) -> None:
    """Only a gradient shows that the caller has computed a loss of its own."""
    logits = output[0] if isinstance(output, tuple) and output else getattr(output, "logits", None)
    if type(logits) is not torch.Tensor or logits.grad_fn is None or head_of(model) is None:
        return
    reason = f"{type(model).__name__}: {_NO_LABELS}"

    def count(gradients: object) -> None:
        if not torch.compiler.is_compiling():
            router.leave(HOST, "loss", reason)

    logits.grad_fn.register_prehook(count)


def _watching(patches: Patches, original: Method) -> Method:
    def method(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and patches.active and hasattr(self, "generate"):
            _note_foreign_forward(type(self).__name__, self.forward, patches)
        return original(self, *args, **kwargs)

    return method


def _note_foreign_forward(model: str, forward: Method, patches: Patches) -> bool:
    def is_foreign(function: Method) -> bool:
        return owner_of(getattr(function, "func", function)) not in _NEUTRAL_OWNERS

    if not is_foreign(forward := inspect.unwrap(forward, stop=is_foreign)):
        return False
    owner = owner_of(getattr(forward, "func", forward))
    patches.note(f"{model}.forward is owned by {owner}, and a loss that it computes itself is left alone")
    return True

"""Which kinds of layer in a transformers model none of our ops serves. The model needs no weights."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from rocm_accel.adapters.base import code_of, names_used_by
from rocm_accel.adapters.patching import without_replacements
from rocm_accel.adapters.transformers import HOST
from rocm_accel.adapters.transformers.conv.wrappers import has_convolution
from rocm_accel.adapters.transformers.experts.dense_blocks import DenseBlockRouter
from rocm_accel.adapters.transformers.experts.wrappers import why_never_served
from rocm_accel.adapters.transformers.glu.wrappers import GluRouter
from rocm_accel.adapters.transformers.norm.wrappers import GatedNormRouter, NormRouter

#: Plain products and look-ups leave nothing to fuse, and the rest only hold other layers.
_NOTHING_TO_GAIN = (
    *(nn.Linear, Conv1D, nn.Embedding, nn.Dropout, nn.Identity),
    *(nn.ModuleList, nn.ModuleDict, nn.Sequential, PreTrainedModel, GradientCheckpointingLayer),
)
_ACTIVATIONS = ("transformers.activations", "torch.nn.modules.activation")
_NO_OP = "we have no op for it"
_WIDTH = 64


def unserved_in(model: nn.Module) -> list[dict[str, Any]]:
    """Lists each kind of layer with its number and a reason. The norms are moved to the CPU."""
    counts = Counter(_walk(model))
    return [{"layer": name, "count": count, "reason": reason} for (name, reason), count in counts.items()]


def _walk(module: nn.Module) -> Iterator[tuple[str, str]]:
    """Each layer is asked, since two of one class may differ, as Gemma 3n's MLPs do."""
    if reason := _why_unserved(module):
        yield type(module).__name__, reason
    children = [*module.children()]
    if not reason and DenseBlockRouter.is_candidate(type(module)):
        children = [module.get_submodule("shared_expert")]
    elif has_convolution(module):
        children = [child for child in children if not isinstance(child, nn.Conv1d)]
    for child in children:
        yield from _walk(child)


def _why_unserved(module: nn.Module) -> str:
    kind = type(module)
    is_a_table = "Rotary" in kind.__name__
    if is_a_table or isinstance(module, _NOTHING_TO_GAIN) or kind.__module__ in _ACTIVATIONS:
        return ""
    # Such a layer's convolution has rows of its own, and so has a recurrence that is slow.
    if has_convolution(module):
        return ""
    if _uses_a_registry(module):
        return (reason := why_never_served(module)) and f"experts: {reason}"
    for router in (NormRouter, GatedNormRouter, GluRouter, DenseBlockRouter):
        if kind.__module__.startswith(f"{HOST}.") and router.is_candidate(kind):
            return _why_declined(router, module)
    return "" if any(map(_is_a_main_part, [*module.modules()][1:])) else _NO_OP


def _why_declined(router: Any, module: nn.Module) -> str:
    forward = without_replacements(type(module).forward)
    if getattr(code_of(forward), "co_argcount", 2) > 2 and router is not GatedNormRouter:
        return f"{router.op}: it {router.further_arguments}"
    if issubclass(router, NormRouter):
        module.to_empty(device="cpu", recurse=False)
    shape = getattr(getattr(module, "weight", None), "shape", ()) or (_WIDTH,)
    x, asked = torch.zeros(1, 2, *shape, dtype=torch.bfloat16), router(HOST, forward)
    found = (
        asked.behaviour(module, x, x) if router is GatedNormRouter else asked.probe.behaviour(module, x, None)
    )
    return f"{router.op}: it {found}" if isinstance(found, str) else ""


def _uses_a_registry(module: nn.Module) -> bool:
    """The calls of such attention and experts have rows of their own."""
    names = names_used_by(type(module).forward)
    # The decorator that puts experts into their registry gives them this attribute.
    return "ALL_ATTENTION_FUNCTIONS" in names or hasattr(module, "is_transposed")


def _is_a_main_part(module: nn.Module) -> bool:
    return isinstance(module, (PreTrainedModel, GradientCheckpointingLayer)) or _uses_a_registry(module)

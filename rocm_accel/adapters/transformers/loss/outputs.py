"""A model's output whose logits are computed when somebody asks for them.

Until then its class is a subclass of the host's. Frameworks that only pass it along get the deferred logits,
and any other reader turns it back into the host's class, with plain tensors.
"""

from __future__ import annotations

import functools
import inspect
import threading
from collections import OrderedDict
from types import FrameType
from typing import Any

import torch
from transformers.utils import ModelOutput

from rocm_accel.adapters.transformers.loss.deferred_logits import DeferredLogits
from rocm_accel.system.torch_internals import tree_map_only

#: These cast outputs, or hook them to learn that the backward pass has begun.
_PASS_ALONG = (
    *("accelerate.utils.operations", "torch.distributed.fsdp", "torch.distributed.utils"),
    *("torch.nn.parallel.distributed", "deepspeed.", __name__),
)
#: These read on behalf of their caller.
_GO_BETWEENS = (
    "transformers.utils.generic",
    "dataclasses",
    "torch.utils._pytree",
    "torch._dynamo.eval_frame",
)
#: These hand out every field.
_ALL_FIELDS = frozenset(("__dict__", "items", "values", "to_tuple", "copy", "popitem"))
_revealing = threading.RLock()


def hand_over(output: Any, is_fused: bool) -> Any:
    if not isinstance(output, ModelOutput):
        return tree_map_only(DeferredLogits, DeferredLogits.materialize, output)
    for name, value in list(output.items()):
        if isinstance(value, (ModelOutput, tuple)) and _holds_deferred(value):
            output[name] = hand_over(value, is_fused=False)
        elif isinstance(value, DeferredLogits) and value.formula is not None:
            value.head.readings.offered.append(value.formula)
    if is_fused and any(isinstance(x, DeferredLogits) and not x.is_materialized for x in output.values()):
        object.__setattr__(output, "__class__", _guarded(output.__class__))
    else:
        _reveal(output)
    return output


def _holds_deferred(value: Any) -> bool:
    if isinstance(value, (ModelOutput, tuple)):
        return any(map(_holds_deferred, value.values() if isinstance(value, ModelOutput) else value))
    return isinstance(value, DeferredLogits)


@torch.compiler.disable
def _reveal(output: ModelOutput) -> None:
    with _revealing:
        for name, value in list(OrderedDict.items(output)):
            if isinstance(value, DeferredLogits):
                output[name] = value.materialize()
        if isinstance(output, _Guarded):
            object.__setattr__(output, "__class__", type(output).__bases__[-1])


@functools.cache
def _guarded(host_class: type) -> type:
    names = {"__module__": __name__, "__qualname__": host_class.__qualname__}
    return type(host_class.__name__, (_Guarded, host_class), names)


class _Guarded:
    __slots__ = ()

    def __getattribute__(self: Any, name: str) -> Any:
        value = object.__getattribute__(self, name)
        is_asked_for = isinstance(value, DeferredLogits) or name in _ALL_FIELDS
        if name.startswith("__reduce") or (is_asked_for and not _is_passed_along(inspect.currentframe())):
            _reveal(self)
            return getattr(self, name)
        return value

    # It may change the output's class, which torch 2.6's compiler cannot trace.
    @torch.compiler.disable
    def __getitem__(self: Any, k: Any) -> Any:
        value = super().__getitem__(k)  # type: ignore[misc]
        if _holds_deferred(value) and not _is_passed_along(inspect.currentframe()):
            _reveal(self)
            return self[k]
        return value

    def get(self: Any, key: str, default: Any = None) -> Any:
        value = super().get(key, default)  # type: ignore[misc]
        if _holds_deferred(value) and not _is_passed_along(inspect.currentframe()):
            _reveal(self)
            return self[key]
        return value


def _is_passed_along(frame: FrameType | None) -> bool:
    """Whether the caller of ``frame`` will leave the logits unread."""
    while frame := frame and frame.f_back:
        package, function = frame.f_globals.get("__name__", ""), frame.f_code.co_name
        if (package, function) == ("transformers.trainer", "prediction_step"):
            return bool(frame.f_locals.get("prediction_loss_only"))
        is_constructor = function == "__init__" and isinstance(frame.f_locals.get("self"), _Guarded)
        if not (package.startswith(_GO_BETWEENS) or is_constructor or function == "recursively_apply"):
            return bool(package.startswith(_PASS_ALONG))
    return False

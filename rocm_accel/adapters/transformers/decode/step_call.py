"""One call of the model by the loop, and what of it a graph depends on."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import Cache

from rocm_accel.ops.attention.runner import switches as attention_switches
from rocm_accel.ops.decode.call import NotReplayed
from rocm_accel.routing import router
from rocm_accel.running.contexts import foreign_mode
from rocm_accel.running.interception import why_intercepted
from rocm_accel.system import devices

MASK = "attention_mask"
#: These may have an entry for every token so far. For a token to come, a zero is right in both.
_GROWING = (MASK, "mm_token_type_ids")
_OPTIONS = (type(None), bool, int, float, str)


class StepCall(NamedTuple):
    inputs: dict[str, Any]
    cache_name: str
    #: This holds the options and the tensors' shapes, without the lengths that grow.
    form: Hashable
    growing: list[str]

    @classmethod
    def of(cls, inputs: dict[str, Any]) -> StepCall:
        """The GPU waits while this runs, so whatever can be checked later is."""
        form: list[Any] = []
        cache_name, growing = None, []
        for name, value in inputs.items():
            if (kind := type(value)) is Tensor:
                shape = value.shape
                if name in _GROWING and len(shape) == 2 and shape[1] > 1:
                    growing.append(name)
                    shape = shape[:1]
                form += name, shape, value.dtype, value.device
            elif kind in _OPTIONS:
                form += name, value
            elif isinstance(value, Cache) and cache_name is None:
                cache_name = name
            else:
                raise NotReplayed(f"its step is given {name}, which is a {kind.__name__}")
        if cache_name is None:
            raise NotReplayed("it generates without a cache")
        return cls(inputs, cache_name, tuple(form), growing)

    @property
    def cache(self) -> Any:
        return self.inputs[self.cache_name]

    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in self.inputs.items() if type(value) is Tensor}

    def position(self) -> int:
        """This is for a cache without a length. If no input grows either, all positions are alike."""
        return next((self.inputs[name].shape[1] - 1 for name in self.growing), 0)

    def is_at(self, position: int) -> bool:
        return all(self.inputs[name].shape[1] == position + 1 for name in self.growing)

    def check(self, device: torch.device, position: int) -> None:
        tokens, mask = self.inputs.get("input_ids"), self.inputs.get(MASK)
        if tokens is None or tokens.shape[1:] != (1,):
            raise NotReplayed("its step takes more than one token for each row")
        if not self.is_at(position) or (mask is not None and MASK not in self.growing):
            raise NotReplayed("its attention_mask does not have one entry for each token")
        if any(tensor.device != device for tensor in self.tensors().values()):
            raise NotReplayed("an input of its step is on another device than its weights")


class Switches(NamedTuple):
    """Our settings and torch's, which choose a step's kernels."""

    settings: str
    of_torch: Hashable


def switches(device: torch.device) -> Switches:
    """Raises in a mode that has to see each op."""
    if reason := why_intercepted() or foreign_mode():
        raise NotReplayed(reason)
    if torch.is_grad_enabled():
        raise NotReplayed("gradients are on")
    matmul = torch.backends.cuda.matmul
    of_torch = (
        devices.current_stream(device),
        torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type),
        devices.allows_tf32(device, torch.float32),
        matmul.allow_bf16_reduced_precision_reduction,
        matmul.allow_fp16_reduced_precision_reduction,
        torch.backends.cuda.cudnn_sdp_enabled(),
        attention_switches(),
    )
    return Switches(router.settings_token, of_torch)

"""A copy of a model for a trial to run on, so that nothing of the user's is called or changed."""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig

from rocm_accel.adapters.forwards import is_four_bit
from rocm_accel.adapters.transformers.known_model import CHECKPOINTS, is_hosts_hook, is_sharded
from rocm_accel.adapters.transformers.unpad.packed_batch import PaddingStays
from rocm_accel.system.torch_internals import MODULE_HOOKS, TorchDispatchMode

#: Larger buffers are tables, and copying them all could exhaust the memory.
_MAX_COPIED = 2**20


class _Unpacked(nn.Linear):
    """It stands for a 4-bit layer, which takes any dtype and returns it."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.to(self.weight.dtype)).to(input.dtype)


class Twin(TorchDispatchMode):  # type: ignore[misc]
    """Run ``model`` inside this mode, which refuses to write to the weights that it shares with the original.

    Sharded and quantised weights are replaced by random ones, so a trial needs no other rank.
    """

    def __init__(self, original: nn.Module, device: torch.device) -> None:
        super().__init__()
        self._device, self._generator = device, torch.Generator(device).manual_seed(0)
        # FSDP has gathered the outermost weights by now, in the dtype that it will give the others.
        gathered = (x for x in original.parameters() if type(x) is nn.Parameter and x.is_floating_point())
        self._dtype = next((x.dtype for x in gathered), None)
        self._copies: dict[int, Any] = {}
        self._random: dict[tuple[Any, ...], Tensor] = {}
        self._shared: set[int] = set()
        self._buffers: list[tuple[Tensor, Tensor]] = []
        self.model: nn.Module = self._copy(original)

    def check_buffers(self) -> None:
        if not all(torch.equal(buffer, ours) for buffer, ours in self._buffers):
            raise PaddingStays("its forward pass updates a buffer, which the padding could affect")

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        is_in_place = op.overloadpacket.__name__.endswith("_")
        target: Any = args[0] if is_in_place else (kwargs or {}).get("out")
        if type(target) in (Tensor, nn.Parameter) and target.untyped_storage().data_ptr() in self._shared:
            raise PaddingStays("its forward pass changes its weights")
        return op(*args, **(kwargs or {}))

    def _copy(self, value: Any) -> Any:
        if id(value) in self._copies:
            return self._copies[id(value)]
        if isinstance(value, nn.Module):
            return self._copy_module(value)
        if isinstance(value, Tensor):
            return self._copies.setdefault(id(value), self._copy_tensor(value))
        if isinstance(value, PretrainedConfig):
            return self._copies.setdefault(id(value), copy.copy(value))
        if isinstance(value, MethodType):
            return MethodType(value.__func__, self._copy(value.__self__))
        if type(value) in (dict, OrderedDict):
            return type(value)((key, self._copy(item)) for key, item in value.items())
        return type(value)(map(self._copy, value)) if type(value) in (list, tuple, set) else value

    def _copy_module(self, module: Any) -> nn.Module:
        if is_four_bit(module):
            twin: Any = _Unpacked(module.in_features, module.out_features, bias=False, device="meta")
            twin.weight = nn.Parameter(self._random_like(twin.weight), requires_grad=False)
            return self._copies.setdefault(id(module), twin)
        twin = self._copies[id(module)] = object.__new__(type(module))
        for name, value in vars(module).items():
            if name in MODULE_HOOKS:
                vars(twin)[name] = OrderedDict(item for item in value.items() if is_hosts_hook(item[1]))
            elif name != "forward":
                vars(twin)[name] = _call if name in CHECKPOINTS else self._copy(value)
        return twin

    def _copy_tensor(self, tensor: Tensor) -> Tensor:
        is_parameter = isinstance(tensor, nn.Parameter)
        if is_sharded(tensor):
            values = self._random_like(tensor)
        elif not is_parameter and tensor.numel() <= _MAX_COPIED and not tensor.is_meta:
            self._buffers.append((tensor, values := tensor.detach().clone()))
        else:
            values = tensor.detach()
            self._shared.add(values.untyped_storage().data_ptr() or -1)
        learns = tensor.requires_grad and torch.is_grad_enabled()
        return nn.Parameter(values, learns) if is_parameter else values

    def _random_like(self, weight: Tensor) -> Tensor:
        """All weights of one shape are the same tensor, so they take the memory of one layer."""
        if (key := (weight.shape, self._dtype or weight.dtype)) not in self._random:
            values = self._random[key] = torch.empty(weight.shape, dtype=key[1], device=self._device)
            mean, deviation = (0.0, weight.shape[-1] ** -0.5) if weight.ndim > 1 else (0.5, 0.1)
            values.normal_(mean, deviation, generator=self._generator)
        return self._random[key]


def _call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)

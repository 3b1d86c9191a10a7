"""All of a model that a graph has built in: its code, its options and the addresses of its tensors."""

from __future__ import annotations

import operator
from collections.abc import Collection
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig

from rocm_accel.adapters.probing.hooks import GLOBAL_HOOKS
from rocm_accel.adapters.transformers.decode import obstacles
from rocm_accel.adapters.transformers.decode.known_code import KnownCode
from rocm_accel.system.torch_internals import (
    MODULE_BUFFERS,
    MODULE_CHILDREN,
    MODULE_HOOKS,
    MODULE_PARAMETERS,
    version_of,
)

_VALUES = frozenset((type(None), bool, int, float, str, torch.dtype, torch.device, torch.Size))
#: The fingerprint leaves out a module's tables of hooks. Only harmless hooks get past ``check_model``, and
#: transformers adds one more whenever checkpointing is switched on.
_HOOK_TABLES = vars(nn.Module()).keys() - {"training", MODULE_PARAMETERS, MODULE_BUFFERS, MODULE_CHILDREN}


class ModelState:
    """It keeps the model's tensors alive, so only ``fingerprint`` may outlast a call of ``generate``."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        """Raises ``NotReplayed`` unless all of the model is known code, on this device."""
        self._modules: list[nn.Module] = []
        self._tensors: list[Tensor] = []
        self._containers: list[Collection[Any]] = [hooks.values() for hooks in GLOBAL_HOOKS]
        self._values: list[Any] = []
        self._seen: set[int] = set()
        #: A prompt may leave new tensors of positions on a module, as Qwen2-VL's does, which few steps read.
        #: So their addresses are here, and not in the fingerprint.
        self.loose_addresses: set[int] = set()
        self._add(model)
        obstacles.check_model(self._modules, self._tensors, device)
        self.code = KnownCode.of(self._modules)
        #: Where two are equal, one graph serves both. It holds nothing of the model.
        self.fingerprint = self.code, tuple(self._values)
        self._filled = [*filter(None, self._containers)]
        self._lengths, self._items = [*map(len, self._containers)], [*chain.from_iterable(self._filled)]
        self._places = self._current_places()
        #: A step is replayed before ``holds`` is asked, so the memory of a replaced weight has to stay.
        self.storages = [*map(Tensor.untyped_storage, self._tensors)]

    def holds(self) -> bool:
        """User code runs between any two steps. This check is quick enough to hide behind a replay."""
        return (
            [*map(len, self._containers)] == self._lengths
            and all(map(operator.is_, chain.from_iterable(self._filled), self._items))
            and self._current_places() == self._places
            and self.code.definition.holds()
        )

    def _current_places(self) -> list[Any]:
        return [
            *map(Tensor.data_ptr, self._tensors),
            *map(Tensor.stride, self._tensors),
            *map(type, self._modules),
        ]

    def is_like(self, other: ModelState) -> bool:
        return self.fingerprint == other.fingerprint and self._places == other._places

    def versions(self) -> list[int]:
        """These change when a tensor is written to."""
        return [version_of(tensor) for tensor in self._tensors if not tensor.is_inference()]

    def _add(self, value: Any) -> None:
        if isinstance(value, Tensor):
            self._add_tensor(value)
        elif isinstance(value, dict):
            self._values += [key for key in value if type(key) in _VALUES]
            self._add_items(value.values())
        elif isinstance(value, (list, tuple, set)):
            self._add_items(value)
        elif isinstance(value, (nn.Module, PretrainedConfig)) or type(value).__name__ == "QuantState":
            self._values += id(value), id(type(value))
            if id(value) not in self._seen:
                self._seen.add(id(value))
                self._modules += [value] if isinstance(value, nn.Module) else []
                self._add_attributes(vars(value))
        else:
            # The definition watches whatever the model's code calls, or reads from other objects.
            self._values.append(type(value))

    def _add_attributes(self, state: dict[str, Any]) -> None:
        self._containers += state.values(), *(state[name].values() for name in MODULE_HOOKS if name in state)
        self._values += state
        for name, value in [*state.items()]:
            if type(value) in _VALUES:
                self._values.append(value)
            elif type(value) is Tensor and value.dtype == torch.int64:
                self._tensors.append(value)
                self._values.append(value.shape)
                self.loose_addresses.add(value.untyped_storage().data_ptr())
            elif name not in _HOOK_TABLES:
                self._add(value)

    def _add_items(self, items: Collection[Any]) -> None:
        self._containers.append(items)
        self._values.append(len(items))
        for item in [*items]:
            if type(item) in _VALUES:
                self._values.append(item)
            else:
                self._add(item)

    def _add_tensor(self, tensor: Tensor) -> None:
        obstacles.check_tensor(tensor)
        self._tensors.append(tensor)
        self._values += tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
        if type(tensor).__name__ == "Params4bit":
            self._add(vars(tensor))

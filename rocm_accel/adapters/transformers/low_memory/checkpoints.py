"""Keeping the input of each checkpointed layer in host memory until its backward pass comes."""

from __future__ import annotations

import functools
import sys
import threading
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from rocm_accel.adapters.guards import is_compiling
from rocm_accel.adapters.patching import Method, Patches
from rocm_accel.adapters.transformers import HOST
from rocm_accel.adapters.transformers.known_model import CHECKPOINTS
from rocm_accel.adapters.transformers.low_memory.saving import (
    Restore,
    can_add_hooks,
    saving_with,
    unless_edited,
)
from rocm_accel.libraries import host_memory
from rocm_accel.libraries.host_memory import NoRoom, Parked, Pool
from rocm_accel.routing import counts, router
from rocm_accel.running.contexts import foreign_mode
from rocm_accel.running.interception import why_intercepted
from rocm_accel.system import devices, torch_internals

OP = "low_memory"
#: A smaller input would leave most of its page empty, and frees too little to be worth a copy.
LEAST_BYTES = 2**21


class _Thread(threading.local):
    #: This thread runs a checkpointed layer, for the first time or again.
    is_in_checkpoint = False
    #: This is the input that was parked last.
    latest: Callable[[], Parked | None] | None = None


this_thread = _Thread()
_pools: weakref.WeakValueDictionary[torch.device, Pool] = weakref.WeakValueDictionary()
#: A pool lives for as long as a layer that has used it.
_users: weakref.WeakKeyDictionary[nn.Module, Pool] = weakref.WeakKeyDictionary()


def patch_core(modeling_utils: ModuleType, patches: Patches) -> None:
    patches.on_restore(_users.clear)
    # Trainer's FSDP options put torch's wrapper around each layer in the place of transformers' own switch.
    if torch.distributed.is_available() and (wrapper := torch_internals.find("CheckpointWrapper")):
        _intercept(wrapper, CHECKPOINTS[1], patches)


def patch_model(modeling: ModuleType, patches: Patches) -> None:
    """Importing the layers' base class ourselves could find it half loaded."""
    base = getattr(sys.modules.get("transformers.modeling_layers"), "GradientCheckpointingLayer", None)
    if base is not None and CHECKPOINTS[0] not in vars(base):
        _intercept(base, CHECKPOINTS[0], patches)


def _intercept(layer_class: type, name: str, patches: Patches) -> None:
    """The instance keeps its own checkpoint function, so a copy or a pickle of it holds nothing of ours."""

    def load(layer: nn.Module) -> Method:
        if name not in layer.__dict__:
            raise AttributeError(name)
        checkpoint = layer.__dict__[name]
        return checkpoint if is_compiling(HOST, OP) else _Offloading(layer, checkpoint)

    def store(layer: nn.Module, checkpoint: Method) -> None:
        vars(layer)[name] = checkpoint.checkpoint if isinstance(checkpoint, _Offloading) else checkpoint

    setattr(layer_class, name, property(load, store, lambda layer: vars(layer).pop(name)))
    patches.on_restore(functools.partial(delattr, layer_class, name))


class _Offloading:
    def __init__(self, layer: nn.Module, checkpoint: Method) -> None:
        self._layer, self.checkpoint = layer, checkpoint

    def __getattr__(self, name: str) -> Any:
        """Libraries read the options of a checkpoint function from its ``keywords``."""
        return getattr(object.__getattribute__(self, "checkpoint"), name)

    def __call__(self, function: Method, *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(self.checkpoint, _Marked(function), *args, **kwargs)
        if not torch.is_grad_enabled():
            return run()
        if reason := _why_it_stays(hidden := next(iter(args), None)):
            router.leave(HOST, OP, f"checkpointed inputs stay on the GPU: {reason}")
            return run()
        assert isinstance(hidden, Tensor)
        pool = _users[self._layer] = _pools.get(hidden.device) or Pool(hidden.device)
        _pools[hidden.device] = pool
        place, is_saved = (hidden.data_ptr(), hidden.shape), False

        def park_hidden(x: Tensor) -> Restore | None:
            """Other arguments, such as masks, are shared by all layers and would stay on the GPU anyway."""
            nonlocal is_saved
            is_plain = type(x) is Tensor and x.layout is torch.strided and x.is_contiguous()
            if not is_plain or (x.data_ptr(), x.shape) != place:
                return None
            is_saved = True
            return _park(pool, x)

        with saving_with(park_hidden):
            result = run()
        if not is_saved:
            router.leave(HOST, OP, "the checkpoint keeps its inputs in its own way, as with offload=True")
        return result


class _Marked:
    def __init__(self, function: Method) -> None:
        self._function = function

    def __getattr__(self, name: str) -> Any:
        """A checkpoint may ask which module a function belongs to."""
        return getattr(object.__getattribute__(self, "_function"), name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        outer, this_thread.is_in_checkpoint = this_thread.is_in_checkpoint, True
        try:
            return self._function(*args, **kwargs)
        finally:
            this_thread.is_in_checkpoint = outer


def _why_it_stays(hidden: Any) -> str | None:
    if not isinstance(hidden, Tensor):
        return "the layer's first argument is no tensor"
    if reason := router.why_unrouted(hidden.device) or why_intercepted((hidden,)) or foreign_mode():
        return str(reason)
    if host_memory.shares_host_memory(hidden.device):
        return "the device's memory is the host's own"
    if devices.is_capturing(hidden.device):
        return "a graph is being captured"
    if not can_add_hooks():
        return "saved-tensor hooks are disabled, or others are in force, such as TRL's activation_offloading"
    if hidden.is_nested or not hidden.is_contiguous():
        return "they are not contiguous"
    return "they are too small to gain" if hidden.nbytes < LEAST_BYTES else None


def _park(pool: Pool, tensor: Tensor) -> Restore | None:
    # The layer before has had the time of its own forward pass for its copy.
    earlier = this_thread.latest
    if previous := earlier and earlier():
        previous.evict()
    try:
        parked = Parked(pool, tensor)
    except NoRoom as reason:
        router.leave(HOST, OP, f"checkpointed inputs stay on the GPU: {reason}")
        return None
    this_thread.latest = weakref.ref(parked)
    counts.counter(HOST, OP, "offloaded", ()).calls += 1

    def restore() -> Tensor:
        fetched = parked.fetch()
        if previous := earlier and earlier():
            previous.prefetch()
        return fetched

    return unless_edited(tensor, restore)

"""Keeping a trial pass from being noticed by the model, its hooks, the random generators or the report."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from rocm_accel.adapters.base import owner_of
from rocm_accel.adapters.transformers.unpad.obstacles import foreign_hooks
from rocm_accel.adapters.transformers.unpad.packed_batch import PaddingStays
from rocm_accel.routing import counts

#: Larger buffers are quantised weights or tables, and copying them all could exhaust the memory.
_MAX_COPIED = 2**20
#: Their hooks gather or move weights, so a module cannot run without them.
_NEEDED_HOOKS = ("torch", "accelerate", "deepspeed")


@contextlib.contextmanager
def leaving_no_trace(model: nn.Module, device: torch.device, evaluate: bool) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        undo.enter_context(counts.paused())
        undo.enter_context(torch.random.fork_rng([] if device.type == "cpu" else [device]))
        copies = []
        for module in model.modules():
            state = vars(module)
            undo.callback(state.update, {k: v for k, v in state.items() if _is_state(k, v)})
            module.training &= not evaluate
            # The model's own hooks are running around us.
            if module is not model:
                _hide_hooks(module, undo)
            undo.callback(module._buffers.update, dict(module._buffers))
            for name, buffer in module._buffers.items():
                if buffer is not None and buffer.numel() <= _MAX_COPIED and not buffer.is_meta:
                    module._buffers[name] = copy = buffer.clone()
                    copies.append((buffer, copy))
        yield
        if not all(torch.equal(buffer, copy) for buffer, copy in copies):
            raise PaddingStays("it keeps statistics of the tokens that it sees")


def _is_state(name: str, value: Any) -> bool:
    """Such as the longest row so far, in dynamic RoPE. Flags stay, since they record what was set up."""
    return name == "training" or type(value) in (int, float, Tensor)


def _hide_hooks(module: nn.Module, undo: contextlib.ExitStack) -> None:
    if hidden := [hook for hook in foreign_hooks(module) if owner_of(hook) not in _NEEDED_HOOKS]:
        for table in (module._forward_pre_hooks, module._forward_hooks):
            for key, hook in table.items():
                if hook in hidden:
                    table[key] = _no_hook
                    undo.callback(table.__setitem__, key, hook)


def _no_hook(*args: Any) -> None:
    return None

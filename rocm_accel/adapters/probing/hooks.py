"""Whether calling a module does more than run its class's ``forward``."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.modules import module as torch_module

from rocm_accel.adapters.probing.reflection import module_of
from rocm_accel.system.torch_internals import GLOBAL_MODULE_HOOKS, MODULE_HOOKS

#: Its hooks come from the first module, and some are wrapped by the second for profiling.
ZERO_3 = ("deepspeed.runtime.zero.", "deepspeed.utils.nvtx")
GLOBAL_HOOKS = [getattr(torch_module, name) for name in GLOBAL_MODULE_HOOKS]
#: Calling a module goes through these.
CALL_PATH = ("__call__", "_call_impl")
_OWN_CALLS = frozenset(("forward", "_call_impl", "_compiled_call_impl"))
_own_hooks = operator.itemgetter(*MODULE_HOOKS)


def hooks_of(module: nn.Module) -> list[Callable[..., Any]]:
    """Lists the hooks that a call of the module runs, the global ones included."""
    return [hook for hooks in (*_own_hooks(module.__dict__), *GLOBAL_HOOKS) for hook in hooks.values()]


def is_intercepted(module: nn.Module) -> bool:
    """Says whether calling the module does more than run its class's ``forward``."""
    state = module.__dict__
    return any(map(state.get, _OWN_CALLS)) or any(_own_hooks(state)) or any(GLOBAL_HOOKS)


def is_intercepted_beside(module: nn.Module, is_harmless: Callable[[Any], bool]) -> bool:
    if not is_intercepted(module):
        return False
    is_only_hooked = not any(map(vars(module).get, _OWN_CALLS))
    return not (is_only_hooked and all(map(is_harmless, hooks_of(module))))


def is_intercepted_beside_zero_3(module: nn.Module) -> bool:
    return is_intercepted_beside(module, _is_zero_3s)


def _is_zero_3s(hook: Callable[..., Any]) -> bool:
    return module_of(hook).startswith(ZERO_3)

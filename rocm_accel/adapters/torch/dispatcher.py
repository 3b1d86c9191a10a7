"""Standing in front of one of torch's composite ops. Its Python names stay the objects that they are.

This is loaded with torch itself, so whatever is slow to import waits for the first call.
"""

from __future__ import annotations

import functools
import operator
import pkgutil
from typing import Any

import torch
from torch import Tensor

from rocm_accel.adapters.patching import Method, Patches
from rocm_accel.running import overrides
from rocm_accel.system import torch_internals

#: A torch without these must fail while it is patched, and not in the user's call.
_INTERNALS = ("disable_compiler", "DispatchKey", "sdpa_choice", "sdpa_priorities", "math_sdpa")
_WITH_AUTOGRAD = ("AutogradCPU", "AutogradCUDA", "AutogradNestedTensor")
#: Calls without autograd, as in inference mode, pass this key. A kernel for the device itself would make
#: torch's tracers keep the op whole, where they now take it apart.
_WITHOUT_AUTOGRAD = "BackendSelect"


def intercept(op: Any, router_name: str, patches: Patches) -> None:
    """Offer each call to the function in ``calls`` of this name. If that gives None, torch runs the call."""
    disable_compiler, DispatchKey, *_ = operator.attrgetter(*_INTERNALS)(torch_internals)

    @disable_compiler
    def with_autograd(keys: Any, query: Tensor, *args: Any, **kwargs: Any) -> Any:
        # Autograd's lazy zeros look like plain tensors, and have no memory to hand to a kernel.
        has_memory = not keys.has(DispatchKey.ZeroTensor)
        if has_memory and (result := router_named(router_name)(query, *args, **kwargs)) is not None:
            return result
        if op.has_kernel_for_dispatch_key(DispatchKey.CUDA if query.is_cuda else DispatchKey.CPU):
            # Another library has registered a kernel for the device.
            return op.redispatch(keys.remove(keys.highestPriorityTypeId()), query, *args, **kwargs)
        return op.decompose(query, *args, **kwargs)

    @disable_compiler
    def without_autograd(keys: Any, *args: Any, **kwargs: Any) -> Any:
        with torch.no_grad():
            result = router_named(router_name)(*args, **kwargs)
        if result is not None:
            return result
        return op.redispatch(keys.remove(DispatchKey.BackendSelect), *args, **kwargs)

    kernels = {**dict.fromkeys(_WITH_AUTOGRAD, with_autograd), _WITHOUT_AUTOGRAD: without_autograd}
    entries = {f"{op.name().replace('::', '/')}/{key}" for key in kernels}
    overrides.own_entries.update(entries)
    patches.on_restore(lambda: overrides.own_entries.difference_update(entries))
    # A library's kernels go when the last reference to it does.
    held = [torch.library.Library("aten", "IMPL")]
    patches.on_restore(held.clear)
    for key, kernel in kernels.items():
        held[0].impl(op, kernel, key, with_keyset=True)


@functools.cache
def router_named(name: str) -> Method:
    return pkgutil.resolve_name(f"{__package__}.calls:{name}")

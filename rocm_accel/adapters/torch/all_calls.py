"""Where the user has named a back end, SDPA itself is patched."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

from rocm_accel.adapters.base import require_parameters
from rocm_accel.adapters.patching import Method, Patches, Slot
from rocm_accel.adapters.torch.dispatcher import intercept, router_named
from rocm_accel.system.torch_internals import disable_compiler, jagged_ops


def patch(torch: ModuleType, patches: Patches) -> None:
    intercept(torch.ops.aten.scaled_dot_product_attention.default, "any_call", patches)
    # Jagged tensors never reach the dispatcher's SDPA.
    jagged = Slot(jagged_ops, "jagged_scaled_dot_product_attention")
    require_parameters(jagged.get(), jagged.name, "query", "key", "value", "attn_mask", "dropout_p")
    patches.wrap(jagged, functools.partial(_routed_jagged, torch.compiler.is_compiling, patches))


def _routed_jagged(is_compiling: Method, patches: Patches, original: Method) -> Method:
    route = disable_compiler(lambda *args, **kwargs: router_named("jagged_call")(*args, **kwargs))

    def routed(*args: Any, **kwargs: Any) -> Any:
        out = route(*args, **kwargs) if patches.active and not is_compiling() else None
        return original(*args, **kwargs) if out is None else out

    return routed

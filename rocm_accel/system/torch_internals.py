"""Every private name of torch's that we use, with the feature that needs it.

Any release of torch may move one. ``from rocm_accel.system.torch_internals import name`` then raises
``ImportError``, and ``find("name")`` gives None. Either way the report says which feature was lost.
"""

from __future__ import annotations

import operator
import pkgutil
from typing import Any

_ROUTING = "routing"
_STAND_INS = "lazy attention masks and logits"
_LAZY_MASKS = "lazy attention masks"
_CHECKPOINTS = "keeping a recomputation on its forward's route"
_SELECTIVE = "keeping attention's output in a selective checkpoint"
_OVERRIDES = "noticing kernels that are registered over torch's"
_COMPILED = "routing attention under torch.compile"

#: By our name: where torch keeps it, and the feature. A path that ends in ``!attribute`` gives a function
#: that reads this attribute from any object like the one at the path.
NAMES = {
    "are_functorch_transforms_active": ("torch._C:_are_functorch_transforms_active", _ROUTING),
    "forward_ad_level": ("torch.autograd.forward_ad:!_current_level", _ROUTING),
    "dispatch_stack_length": ("torch._C:_len_torch_dispatch_stack", _ROUTING),
    "dispatch_stack_at": ("torch._C:_get_dispatch_stack_at", _ROUTING),
    "get_dispatch_mode": ("torch._C:_get_dispatch_mode", _ROUTING),
    "DispatchModeKey": ("torch._C:_TorchDispatchModeKey", _ROUTING),
    "is_legacy_batched_tensor": ("torch._C:_functorch.is_legacy_batchedtensor", _ROUTING),
    "is_jit_tracing": ("torch._C:_is_tracing", _ROUTING),
    "native_sdpa": ("torch._C:_nn.scaled_dot_product_attention", "routing attention in transformers"),
    "version_of": ("torch:Tensor!_version", "noticing edits of masks and lengths"),
    "schema_of": ("torch:ops.aten.add.Tensor!_schema", "reading the signatures of torch ops"),
    "function_stack_length": ("torch._C:_len_torch_function_stack", _ROUTING),
    "function_stack_at": ("torch._C:_get_function_stack_at", _ROUTING),
    "python_kernels": ("torch.library:_impls", _OVERRIDES),
    "dispatch_dump": ("torch._C:_dispatch_dump", _OVERRIDES),
    "CheckpointFrame": ("torch.utils.checkpoint:_CheckpointFrame", _CHECKPOINTS),
    "SelectiveForward": ("torch.utils.checkpoint:_CachingTorchDispatchMode", _SELECTIVE),
    "SelectiveReplay": ("torch.utils.checkpoint:_CachedTorchDispatchMode", _SELECTIVE),
    "top_mode": ("torch.utils._python_dispatch:_get_current_dispatch_mode", _SELECTIVE),
    "without_top_mode": ("torch.utils._python_dispatch:_pop_mode_temporarily", _SELECTIVE),
    "make_wrapper_subclass": ("torch:Tensor._make_wrapper_subclass", _STAND_INS),
    "forbid_data_pointer": ("torch._C:_set_throw_on_mutable_data_ptr", _STAND_INS),
    "DisableTorchFunction": ("torch._C:DisableTorchFunctionSubclass", _STAND_INS),
    "tree_map_only": ("torch.utils._pytree:tree_map_only", _STAND_INS),
    "is_view": ("torch:Tensor._is_view", _STAND_INS),
    "base_of": ("torch:Tensor._base.__get__", _STAND_INS),
    "no_torch_function": ("torch._C:_disabled_torch_function_impl", _LAZY_MASKS),
    "tracing_context": ("torch._guards:TracingContext.try_get", _LAZY_MASKS),
    "UnsupportedOperator": ("torch._subclasses.fake_tensor:UnsupportedOperatorException", _LAZY_MASKS),
    "DispatchKey": ("torch._C:DispatchKey", _COMPILED),
    "ExcludeDispatchKeyGuard": ("torch._C:_SetExcludeDispatchKeyGuard", _COMPILED),
    "FunctionalTensor": ("torch._subclasses.functional_tensor:FunctionalTensor", _COMPILED),
    "has_data_mutation": ("torch._functorch._aot_autograd.functional_utils:has_data_mutation", _COMPILED),
    "function_modes": ("torch.overrides:_get_current_function_mode_stack", _COMPILED),
    "TorchDispatchMode": (
        "torch.utils._python_dispatch:TorchDispatchMode",
        "probing a host's code, warmup and --model",
    ),
    "default_store": ("torch.distributed.distributed_c10d:_get_default_store", "comparing ranks' routes"),
    "current_raw_stream": ("torch._C:_cuda_getCurrentRawStream", "the quickest Triton launch"),
    "current_device": ("torch._C:_cuda_getDevice", "the quickest Triton launch"),
    "gpu_sleep": ("torch.cuda:_sleep", "timing kernels in bench"),
}
#: Where a module keeps its hooks, and where ``torch.nn.modules.module`` keeps those for all modules.
MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
GLOBAL_MODULE_HOOKS = tuple(f"_global{name}" for name in MODULE_HOOKS)
MODULE_CHILDREN = "_modules"
MODULE_PARAMETERS, MODULE_BUFFERS, MODULE_IS_REPLICA = "_parameters", "_buffers", "_is_replica"

_missing: dict[str, None] = {}


def find(name: str) -> Any:
    """None if this torch lacks it."""
    where, feature = NAMES[name]
    path, _, attribute = where.partition("!")
    try:
        found = pkgutil.resolve_name(path)
        if not attribute:
            return found
        getattr(found, attribute)
    except (ImportError, AttributeError):
        dotted = ".".join(filter(None, (*path.split(":"), attribute)))
        _missing[f"this torch has no {dotted}, so this is off: {feature}"] = None
        return None
    return operator.attrgetter(attribute)


def notes() -> list[str]:
    return list(_missing)


def __getattr__(name: str) -> Any:
    if name not in NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if (found := find(name)) is None:
        raise ImportError(f"this torch lacks a private name that is needed for {NAMES[name][1]}")
    globals()[name] = found
    return found

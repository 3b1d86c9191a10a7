"""Every private name of torch's that we use, with exactly what it would cost to lose it.

Any release of torch may move one. Unless ``public_equivalents`` has that name, importing it from here then
raises ``ImportError``, and ``find("name")`` gives None. The report says what was lost.
"""

from __future__ import annotations

import operator
import pkgutil
from collections.abc import Callable
from typing import Any

#: Without these checks, a kernel could be handed tensors that have no memory.
_EVERY_OP = "every op"
_COMPILED = "attention under torch.compile"
_LAZY_MASKS = "unpad, and attention with a mask that is made outside torch.compile"
_STAND_INS = f"loss, {_LAZY_MASKS}"
_FUNCTION_MODES = f"routing inside torch's own function modes, and the experts and {_COMPILED}"
_SELECTIVE = "keeping attention's output in a selective checkpoint"
_OVERRIDES = "noticing kernels that are registered over torch's"
_SDPA = "the host torch"
_LAUNCH = "the quickest Triton launch"

#: Each of our names has the place where torch keeps it, and its cost. A place that ends in ``!attribute``
#: gives a function that reads this attribute from any object like the one at that place. A name that
#: torch has changed has two places, joined by ``or``.
NAMES = {
    "are_functorch_transforms_active": ("torch._C:_are_functorch_transforms_active", _EVERY_OP),
    "forward_ad_level": ("torch.autograd.forward_ad:!_current_level", _EVERY_OP),
    "is_jit_tracing": ("torch._C:_is_tracing", _EVERY_OP),
    "dispatch_stack_length": ("torch._C:_len_torch_dispatch_stack", _EVERY_OP),
    "dispatch_stack_at": (
        "torch._C:_get_dispatch_stack_at",
        "routing inside torch's own dispatch modes, such as a selective checkpoint",
    ),
    "function_stack_length": ("torch._C:_len_torch_function_stack", _FUNCTION_MODES),
    "function_stack_at": ("torch._C:_get_function_stack_at", _FUNCTION_MODES),
    "TorchDispatchMode": (
        "torch.utils._python_dispatch:TorchDispatchMode",
        "rope, norm, glu, experts and conv in transformers, lora in PEFT, rope in Megatron, decode, unpad, "
        "warmup and --model",
    ),
    "native_sdpa": ("torch._C:_nn.scaled_dot_product_attention", "attention in transformers"),
    "math_sdpa": ("torch:ops.aten._scaled_dot_product_attention_math.default", _SDPA),
    "sdpa_choice": ("torch:_fused_sdp_choice", _SDPA),
    "sdpa_priorities": ("torch._C:_get_sdp_priority_order", _SDPA),
    "jagged_ops": ("torch.nested._internal.ops", f"{_SDPA} with a named back end"),
    "disable_compiler": ("torch:_disable_dynamo", _SDPA),
    "version_of": (
        "torch:Tensor!_version",
        f"sparing copies and recomputations, attention in Transformer Engine, and {_COMPILED}",
    ),
    "schema_of": ("torch:ops.aten.add.Tensor!_schema", f"AITER's HIP kernels, decode, {_LAZY_MASKS}"),
    "saving_hooks": ("torch._C:_autograd._top_saved_tensors_default_hooks", "the quickest check for edits"),
    "bare_apply": ("torch._C:_FunctionBase.apply", "the quickest call of an autograd function"),
    "python_kernels": ("torch.library:_impls", _OVERRIDES),
    "dispatch_dump": ("torch._C:_dispatch_dump", _OVERRIDES),
    "CheckpointFrame": (
        "torch.utils.checkpoint:_CheckpointFrame",
        "keeping a recomputation on its forward's route",
    ),
    "SelectiveForward": ("torch.utils.checkpoint:_CachingTorchDispatchMode", _SELECTIVE),
    "SelectiveReplay": ("torch.utils.checkpoint:_CachedTorchDispatchMode", _SELECTIVE),
    "top_mode": ("torch.utils._python_dispatch:_get_current_dispatch_mode", _SELECTIVE),
    "without_top_mode": ("torch.utils._python_dispatch:_pop_mode_temporarily", _SELECTIVE),
    "make_wrapper_subclass": ("torch:Tensor._make_wrapper_subclass", f"{_SELECTIVE}, {_STAND_INS}"),
    "forbid_data_pointer": ("torch._C:_set_throw_on_mutable_data_ptr", _STAND_INS),
    "DisableTorchFunction": ("torch._C:DisableTorchFunctionSubclass", _STAND_INS),
    "tree_map_only": ("torch.utils._pytree:tree_map_only", _STAND_INS),
    "is_view": ("torch:Tensor._is_view", "telling whether a lazy tensor is a view without computing it"),
    "base_of": ("torch:Tensor._base.__get__", "loss"),
    "no_torch_function": ("torch._C:_disabled_torch_function_impl", f"{_SELECTIVE}, {_LAZY_MASKS}"),
    "tracing_context": ("torch._guards:TracingContext.try_get", _LAZY_MASKS),
    "UnsupportedOperator": ("torch._subclasses.fake_tensor:UnsupportedOperatorException", _LAZY_MASKS),
    "DispatchKey": ("torch._C:DispatchKey", f"{_COMPILED}, and {_SDPA}"),
    "ExcludeDispatchKeyGuard": ("torch._C:_SetExcludeDispatchKeyGuard", _COMPILED),
    "FunctionalTensor": ("torch._subclasses.functional_tensor:FunctionalTensor", _COMPILED),
    "has_data_mutation": ("torch._functorch._aot_autograd.functional_utils:has_data_mutation", _COMPILED),
    "default_store": ("torch.distributed.distributed_c10d:_get_default_store", "comparing ranks' routes"),
    "current_raw_stream": ("torch._C:_cuda_getCurrentRawStream", _LAUNCH),
    "current_device": ("torch._C:_cuda_getDevice", _LAUNCH),
    "storage_users": ("torch._C:_storage_Use_Count", "decode"),
    "storage_handle": ("torch:UntypedStorage!_cdata", "decode"),
    "copy_each": ("torch:_foreach_copy_", "decode"),
    "end_pool_allocation": (
        "torch._C:_cuda_endAllocateToPool or torch._C:_cuda_endAllocateCurrentStreamToPool",
        "freeing memory after a failed capture",
    ),
    "empty_host_cache": (
        "torch._C:_host_emptyCache or torch.accelerator:empty_host_cache",
        "handing low_memory's host memory back to the system",
    ),
    "CheckpointWrapper": (
        "torch.distributed.algorithms._checkpoint.checkpoint_wrapper:CheckpointWrapper",
        "low_memory in the checkpoints of Trainer's FSDP options",
    ),
    "gpu_sleep": ("torch.cuda:_sleep", "timing kernels in bench"),
}
#: A module keeps its hooks under these names, and ``torch.nn.modules.module`` keeps those for all modules.
MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
GLOBAL_MODULE_HOOKS = tuple(f"_global{name}" for name in MODULE_HOOKS)
MODULE_CHILDREN = "_modules"
MODULE_PARAMETERS, MODULE_BUFFERS, MODULE_IS_REPLICA = "_parameters", "_buffers", "_is_replica"

_EQUIVALENTS = "rocm_accel.system.public_equivalents"
_notes: dict[str, str] = {}


def find(name: str) -> Any:
    """Returns None if this torch has neither the name nor a public equivalent."""
    where, feature = NAMES[name]
    places = (_resolve(place) for place in where.split(" or "))
    if (found := next((x for x in places if x is not None), None)) is None:
        found = _resolve(f"{_EQUIVALENTS}:{name}")
        dotted = where.replace(":!", ".").replace(":", ".").replace("!", ".")
        outcome = "this is off" if found is None else "a public equivalent keeps this on"
        _notes[name] = f"this torch has no {dotted}, so {outcome}: {feature}"
    return found


def _resolve(where: str) -> Any:
    path, _, attribute = where.partition("!")
    try:
        found = pkgutil.resolve_name(path)
        if attribute:
            getattr(found, attribute)
    except (ImportError, AttributeError):
        return None
    return operator.attrgetter(attribute) if attribute else found


def direct_apply(function_class: Any) -> Callable[..., Any]:
    """Gives an autograd function's ``apply`` without its Python part, which only serves ``torch.func``."""
    import torch

    bare = super(torch.autograd.Function, function_class) if find("bare_apply") else None
    return getattr(bare, "apply", function_class.apply)


def notes() -> list[str]:
    return list(_notes.values())


def __getattr__(name: str) -> Any:
    if name not in NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if (found := find(name)) is None:
        raise ImportError(f"this torch lacks a private name that is needed for {NAMES[name][1]}")
    globals()[name] = found
    return found

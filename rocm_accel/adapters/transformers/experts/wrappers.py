"""Our entries in transformers' registry of expert functions."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, Literal

import torch
from torch import Tensor

from rocm_accel.adapters import guards
from rocm_accel.adapters.base import owner_of
from rocm_accel.adapters.patching import Patches, Slot
from rocm_accel.adapters.probing import gates
from rocm_accel.adapters.probing.definitions import Definition
from rocm_accel.adapters.probing.observation import isolated
from rocm_accel.adapters.probing.probe import Probe, Require
from rocm_accel.adapters.probing.traced import TracedWatch
from rocm_accel.adapters.transformers import HOST, HOST_PACKAGES, unserved
from rocm_accel.ops.experts import compiled, runner
from rocm_accel.ops.experts.activation import Activation
from rocm_accel.ops.experts.call import ExpertsCall
from rocm_accel.ops.shared.precision import UP_TO_DOUBLE
from rocm_accel.routing import router
from rocm_accel.system.torch_internals import MODULE_CHILDREN

OP = "experts"
#: "auto" calls the other two directly, and generate() switches to "batched_mm" by itself.
_SERVED = ("auto", "grouped_mm", "batched_mm")
_CHANGED = "the experts function is not the stock one"
_MALFORMED = "its tensors do not fit together in shape, dtype or device"
_INPUTS = ("hidden_states", "top_k_index", "top_k_weights")
_PLAIN = (Tensor, torch.nn.Parameter)


def patch_core(modeling_utils: ModuleType, patches: Patches) -> None:
    _watch_remote_code(modeling_utils, patches)
    if (moe := _registry_module()) is None:
        return
    registry = moe.ALL_EXPERTS_FUNCTIONS
    # The first releases of version 5 do not say whether a module has a gate.
    is_described = "has_gate" in inspect.signature(moe.use_experts_implementation).parameters
    served = tuple(name for name in _SERVED if is_described and owner_of(registry.get(name)) == HOST)
    for name in served:
        # An entry on the instance would outlive disable(), and hide a later register().
        entries = registry._local_mapping if name in registry._local_mapping else registry._global_mapping
        patches.wrap(Slot(entries, name), lambda original: _replacement(original, patches))
    if hasattr(registry, "get_interface"):
        unserved.count_expert_functions(registry, served, patches)


def patch_model(module: ModuleType, patches: Patches) -> None:
    unserved.count_expert_layers(module, _registry_module() is not None, patches)


def _registry_module() -> ModuleType | None:
    """Version 5 imports it along with its model code."""
    return sys.modules.get("transformers.integrations.moe")


def _watch_remote_code(modeling_utils: ModuleType, patches: Patches) -> None:
    """A model that is defined outside transformers first shows itself when it is built."""

    def replace(original: Callable[..., None]) -> Callable[..., None]:
        def post_init(self: Any) -> None:
            original(self)
            if patches.active and (module := sys.modules.get(type(self).__module__)):
                patch_model(module, patches)

        return post_init

    patches.wrap(Slot(modeling_utils.PreTrainedModel, "post_init"), replace)


def _replacement(original: Callable[..., Tensor], patches: Patches) -> Callable[..., Tensor]:
    watched = TracedWatch(original)

    def experts_forward(module: Any, *args: Any, **kwargs: Any) -> Tensor:
        out = _serve(watched, module, args, kwargs) if patches.active else None
        return original(module, *args, **kwargs) if out is None else out

    return experts_forward


def _serve(watched: TracedWatch, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """None where the host's function has to run."""
    if isinstance(call := _translate(module, args, kwargs), str):
        unserved.decline_experts(call, "", (module, *args))
        return None
    is_traced = torch.compiler.is_compiling()
    if (
        call.up_weight.ndim != 3
        or call.up_weight.shape[0] != module.num_experts
        or (is_traced and call.why_malformed())
    ):
        unserved.decline_experts(_MALFORMED, "", (module, *args))
        return None
    dtype = call.x.dtype
    if dtype != call.up_weight.dtype:
        # As in the host, whose grouped product ignores autocast.
        x, *others = call
        call = ExpertsCall(x.to(call.up_weight.dtype), *others)  # type: ignore[arg-type]
    out: Any = None
    if is_traced:
        if watched.is_stock():
            out = compiled.run(HOST, call)
        else:
            guards.count_trace(HOST, OP, _CHANGED)
    elif guards.route_to_host(HOST, OP, call[:-1]):
        return None
    elif obstacle := watched.obstacle():
        router.leave(HOST, OP, f"{type(module).__name__}: {_CHANGED}: {obstacle}")
    else:
        usage = _gate_name(module), call.up_weight.shape[1]
        if isinstance(activation := _gates.behaviour(module, call.x, usage), str):
            # It may depend on the order of its rows, which differs between the host's functions and ours.
            router.leave(HOST, OP, f"{type(module).__name__}: its gate {activation}")
            return None
        # A gate that our kernels do not compute runs between our products.
        if activation:
            call = ExpertsCall(*call[:-1], activation)
        if isinstance(out := runner.run(HOST, call), str):
            unserved.decline_experts(_MALFORMED, "", (module, *args))
            return None
    return out if out is None or out.dtype == dtype else out.to(dtype)


def _translate(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ExpertsCall | str:
    """The call, or why there is none."""
    if len(args) + len(kwargs) != len(_INPUTS):
        return "it is called with other arguments"
    if module.__dict__.get("has_post_expert_norm"):
        return "it normalises each expert's output"
    # Reading a weight runs its parametrizations, which may draw numbers or keep state.
    for steps in (getattr(module, MODULE_CHILDREN).get("parametrizations") or {}).values():
        if not all(type(step).__module__.startswith("peft.") for step in steps):
            return "its weights have a parametrization that is not PEFT's"
    inputs = (*args, *[kwargs.get(name) for name in _INPUTS[len(args) :]])
    up = "gate_up_proj" if module.has_gate else "up_proj"
    up_weight, down_weight = getattr(module, up), module.down_proj
    biases = (getattr(module, f"{up}_bias"), module.down_proj_bias) if module.has_bias else ()
    for tensor in (*inputs, up_weight, down_weight, *biases):
        if type(tensor) not in _PLAIN:
            return f"it has a {type(tensor).__name__} in place of a plain tensor"
    if up_weight.dtype not in UP_TO_DOUBLE:
        return f"its weights are {up_weight.dtype}"
    if module.is_transposed:
        up_weight, down_weight = up_weight.mT, down_weight.mT
    fields: Any = *inputs, up_weight, down_weight, *(biases or (None, None))
    return ExpertsCall._make((*fields, getattr(module, _gate_name(module))))


def _gate_name(module: Any) -> str:
    return "_apply_gate" if module.has_gate else "act_fn"


def _recognise_gate(
    module: Any, x: Tensor, usage: tuple[str, int], require: Require
) -> Activation | Literal[False]:
    name, width = usage
    require(Definition(HOST_PACKAGES, name, module))
    members = {"act_fn": getattr(module, "act_fn", None)}
    own = functools.partial(isolated, lambda copy, rows: getattr(copy, name)(rows), module, members)
    return gates.recognise(own, module.has_gate, x, width)


_gates = Probe(_recognise_gate)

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
from rocm_accel.adapters.base import classes_of, owner_of
from rocm_accel.adapters.patching import Patches, Slot
from rocm_accel.adapters.probing import gates
from rocm_accel.adapters.probing.definitions import Definition
from rocm_accel.adapters.probing.observation import isolated
from rocm_accel.adapters.probing.probe import Probe, Require
from rocm_accel.adapters.probing.traced import TracedWatch
from rocm_accel.adapters.transformers import HOST, HOST_PACKAGES, unserved
from rocm_accel.adapters.transformers.experts.dense_blocks import DenseBlockRouter
from rocm_accel.ops.experts import compiled, runner
from rocm_accel.ops.experts.activation import Activation
from rocm_accel.ops.experts.call import ExpertsCall
from rocm_accel.ops.shared.precision import UP_TO_DOUBLE
from rocm_accel.routing import router
from rocm_accel.system.torch_internals import MODULE_CHILDREN

#: "auto" calls the other two directly, and generate() switches to "batched_mm" by itself.
_SERVED = ("auto", "grouped_mm", "batched_mm")
_CHANGED = "the experts function is not the stock one"
_SWITCH = "call model.set_experts_implementation('grouped_mm'), in a multimodal model on its language model"
_MALFORMED = "its tensors do not fit together in shape, dtype or device"
_INPUTS = ("hidden_states", "top_k_index", "top_k_weights")
_PLAIN = (Tensor, torch.nn.Parameter)


def patch_core(modeling_utils: ModuleType, patches: Patches) -> None:
    _watch_remote_code(modeling_utils, patches)
    # Version 5 imports it along with its model code.
    if (moe := sys.modules.get("transformers.integrations.moe")) is None:
        return
    registry = moe.ALL_EXPERTS_FUNCTIONS
    # The first releases of version 5 do not say whether a module has a gate.
    is_described = "has_gate" in inspect.signature(moe.use_experts_implementation).parameters
    served = tuple(name for name in _SERVED if is_described and _is_as_known(registry.get(name)))
    for name in served:
        # An entry on the instance would outlive disable(), and hide a later register().
        entries = registry._local_mapping if name in registry._local_mapping else registry._global_mapping
        patches.wrap(Slot(entries, name), lambda original: _replacement(original, patches))
    if hasattr(registry, "get_interface"):
        _count_other_implementations(registry, served, patches)


def patch_model(module: ModuleType, patches: Patches) -> None:
    if any(map(DenseBlockRouter.is_candidate, classes_of(module))):
        DenseBlockRouter.patch(HOST, module, patches)
    else:
        unserved.count_in(module, "experts", patches)


def _is_as_known(function: Any) -> bool:
    return owner_of(function) == HOST and tuple(inspect.signature(function).parameters)[1:4] == _INPUTS


def _count_other_implementations(registry: Any, served: tuple[str, ...], patches: Patches) -> None:
    def replace(original: Callable[..., Any]) -> Callable[..., Any]:
        def get_interface(self: Any, experts_implementation: str, default: Any) -> Callable[..., Any]:
            function = original(self, experts_implementation, default)
            if self is not registry:
                why = "it has expert functions of its own, as for fp8 weights", ""
            elif experts_implementation in served:
                return function
            else:
                remedy = _SWITCH if "grouped_mm" in served else ""
                why = f"its experts_implementation is '{experts_implementation}'", remedy
            return unserved.count_only("experts", lambda *_: why, patches, function)

        return get_interface

    patches.wrap(Slot(type(registry), "get_interface"), replace)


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

    def experts_forward(
        module: Any, hidden_states: Any, top_k_index: Any, top_k_weights: Any, *args: Any, **kwargs: Any
    ) -> Tensor:
        inputs = hidden_states, top_k_index, top_k_weights
        if patches.active:
            if args or kwargs:
                _decline(module, hidden_states, "it takes more than tokens, their experts and their weights")
            elif (out := _serve(watched, module, inputs)) is not None:
                return out
        return original(module, *inputs, *args, **kwargs)

    return experts_forward


def _decline(module: Any, x: object, why: str) -> None:
    if torch.compiler.is_compiling():
        guards.count_trace(HOST, "experts", f"{type(module).__name__}: {why}")
    elif isinstance(x, Tensor) and (unrouted := router.why_unrouted(x.device)):
        router.leave(HOST, "experts", unrouted)
    else:
        router.leave_or_raise(HOST, "experts", f"{type(module).__name__}: {why}")


def _serve(watched: TracedWatch, module: Any, inputs: tuple[Any, ...]) -> Tensor | None:
    """Return None where the host's function has to run."""
    if isinstance(call := _translate(module, inputs), str):
        _decline(module, inputs[0], call)
        return None
    is_traced = torch.compiler.is_compiling()
    if (
        call.up_weight.ndim != 3
        or call.up_weight.shape[0] != module.num_experts
        or (is_traced and call.why_malformed())
    ):
        _decline(module, call.x, _MALFORMED)
        return None
    dtype = call.x.dtype
    if dtype != call.up_weight.dtype:
        # The host's grouped product ignores autocast, so we do too.
        x, *others = call
        call = ExpertsCall(x.to(call.up_weight.dtype), *others)  # type: ignore[arg-type]
    out: Any = None
    if is_traced:
        if watched.is_stock():
            out = compiled.run(HOST, call)
        else:
            guards.count_trace(HOST, "experts", _CHANGED)
    elif guards.route_to_host(HOST, "experts", call[:-1]):
        return None
    elif obstacle := watched.obstacle():
        _decline(module, call.x, f"{_CHANGED}: {obstacle}")
    else:
        usage = _gate_name(module), call.up_weight.shape[1]
        if isinstance(activation := _gates.behaviour(module, call.x, usage), str):
            # It may depend on the order of its rows, which differs between the host's functions and ours.
            _decline(module, call.x, f"its gate {activation}")
            return None
        # A gate that our kernels do not compute runs between our products.
        if activation:
            call = ExpertsCall(*call[:-1], activation)
        if isinstance(out := runner.run(HOST, call), str):
            _decline(module, call.x, _MALFORMED)
            return None
    return out if out is None or out.dtype == dtype else out.to(dtype)


def why_never_served(module: Any) -> str:
    return "it normalises each expert's output" if module.__dict__.get("has_post_expert_norm") else ""


def _translate(module: Any, inputs: tuple[Any, ...]) -> ExpertsCall | str:
    """Return the op's call, or why there is none."""
    if reason := why_never_served(module):
        return reason
    # Reading a weight runs its parametrizations, which may draw numbers or keep state.
    for steps in (getattr(module, MODULE_CHILDREN).get("parametrizations") or {}).values():
        if not all(type(step).__module__.startswith("peft.") for step in steps):
            return "its weights have a parametrization that is not PEFT's"
    up = "gate_up_proj" if module.has_gate else "up_proj"
    up_weight, down_weight = getattr(module, up), module.down_proj
    biases = (getattr(module, f"{up}_bias"), module.down_proj_bias) if module.has_bias else ()
    for tensor in (*inputs, up_weight, down_weight, *biases):
        if type(tensor) not in _PLAIN:
            return f"a weight or an input is a {type(tensor).__name__}, as in a quantised or sharded model"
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

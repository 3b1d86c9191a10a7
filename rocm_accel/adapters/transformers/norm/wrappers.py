"""Routing the RMSNorm modules of a modeling module."""

from __future__ import annotations

import inspect
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from rocm_accel.adapters.base import code_of
from rocm_accel.adapters.class_router import ProbingRouter
from rocm_accel.adapters.patching import Patches
from rocm_accel.adapters.probing import norms
from rocm_accel.adapters.probing.layer_tables import DefinitionWithTables
from rocm_accel.adapters.probing.norms import Behaviour
from rocm_accel.adapters.probing.probe import Require
from rocm_accel.adapters.transformers import HOST, HOST_PACKAGES
from rocm_accel.adapters.transformers.hub_requests import keep_from_the_hub
from rocm_accel.ops.norm.call import GatedNormCall, NormCall
from rocm_accel.ops.shared.rowwise import bind_rows
from rocm_accel.routing import router
from rocm_accel.running.interception import why_intercepted
from rocm_accel.running.runner import Runner
from rocm_accel.system.torch_internals import MODULE_PARAMETERS

_runner = Runner(HOST, "norm", NormCall, bind_rows)
_gated_runner = Runner(HOST, "norm", GatedNormCall, bind_rows)


class NormRouter(ProbingRouter[Behaviour]):
    op = "norm"
    usual_name = "RMSNorm"

    @classmethod
    def is_candidate(cls, module_class: type[nn.Module]) -> bool:
        if GatedNormRouter.is_candidate(module_class):
            return False
        names = {name for code in map(code_of, vars(module_class).values()) if code for name in code.co_names}
        has_a_root_mean = "mean" in names and not names.isdisjoint(("rsqrt", "sqrt", "pow"))
        forward = code_of(module_class.forward)
        return cls.usual_name in module_class.__name__ or bool(
            has_a_root_mean and forward and forward.co_argcount == 2
        )

    def run(self, module: nn.Module, x: Tensor) -> Tensor | None:
        weight = _weight_of(module)
        if reason := why_intercepted((x, weight)):
            self.decline(module, f"cannot be routed: {reason}")
            return None
        shape, of_weight = x.shape, weight is None or (weight.shape, weight.dtype, weight.device)
        behaviour = self.probe.behaviour(module, x, (len(shape), shape and shape[-1], of_weight))
        if isinstance(behaviour, str):
            self.decline(module, behaviour)
            return None
        return _runner.run((x, weight if behaviour.uses_weight else None, behaviour.form))

    def recognise(self, module: nn.Module, x: Tensor, usage: Any, require: Require) -> Behaviour:
        require(DefinitionWithTables(HOST_PACKAGES, self.original, module))
        return norms.recognise(self.original, module, x, _weight_of(module))


class GatedNormRouter(NormRouter):
    """Routes the classes whose ``forward`` takes a gate, which may be None."""

    @classmethod
    def is_candidate(cls, module_class: type[nn.Module]) -> bool:
        if cls.usual_name not in module_class.__name__ or not code_of(module_class.forward):
            return False
        further = [*inspect.signature(module_class.forward).parameters.values()][2:]
        return any(x.name == "gate" and x.default in (None, x.empty) for x in further) and len(further) == 1

    def run_with_more(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = args
        if kwargs:
            names = (self._input_name or "", "gate")[len(args) :]
            given = (*args, *(kwargs[name] for name in names)) if kwargs.keys() == {*names} else ()
        if len(given) != 2 or not isinstance(given[0], Tensor) or not isinstance(given[1], Tensor | None):
            return super().run_with_more(module, args, kwargs)
        if reason := router.why_unrouted(given[0].device):
            router.leave(self.host, self.op, reason)
            return None
        return self.run(module, *given)

    def run(self, module: nn.Module, x: Tensor, gate: Tensor | None = None) -> Tensor | None:
        weight = _weight_of(module)
        reason = why_intercepted((x, weight, gate))
        if not reason and gate is not None and (gate.shape != x.shape or gate.device != x.device):
            reason = "its gate differs from its input in shape or device"
        behaviour = f"cannot be routed: {reason}" if reason else self.behaviour(module, x, gate)
        if isinstance(behaviour, str):
            self.decline(module, behaviour)
            return None
        weight = weight if behaviour.uses_weight else None
        if gate is None:
            return _runner.run((x, weight, behaviour.form))
        return _gated_runner.run((x, weight, gate, behaviour.form))

    def behaviour(self, module: nn.Module, x: Tensor, gate: Tensor | None) -> Behaviour | str:
        shape, weight = x.shape, _weight_of(module)
        of_weight = weight is None or (weight.shape, weight.dtype, weight.device)
        # In some releases Falcon-H1's norm drops the axis of a single token, so that case has its own probe.
        is_one_token = len(shape) == 3 and shape[1] == 1
        options = None if gate is None else gate.dtype, is_one_token
        return self.probe.behaviour(module, x, (len(shape), shape and shape[-1], of_weight, options))

    def recognise(self, module: nn.Module, x: Tensor, usage: Any, require: Require) -> Behaviour:
        require(DefinitionWithTables(HOST_PACKAGES, self.original, module))
        return norms.recognise(self.original, module, x, _weight_of(module), *usage[-1])


def patch_model(modeling: ModuleType, patches: Patches) -> None:
    for kind in (NormRouter, GatedNormRouter):
        keep_from_the_hub(kind.patch(HOST, modeling, patches), patches)


def _weight_of(module: nn.Module) -> Tensor | None:
    """Read the weight without running a parametrisation. FSDP1 holds it as a plain attribute."""
    state = module.__dict__
    return state["weight"] if "weight" in state else state[MODULE_PARAMETERS].get("weight")

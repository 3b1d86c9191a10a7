"""Routing the RMSNorm modules of a modeling module."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from torch import Tensor, nn

from rocm_accel.adapters.base import code_of
from rocm_accel.adapters.class_router import ProbingRouter
from rocm_accel.adapters.patching import Patches
from rocm_accel.adapters.probing import norms
from rocm_accel.adapters.probing.definitions import Definition
from rocm_accel.adapters.probing.norms import Behaviour
from rocm_accel.adapters.probing.probe import Require
from rocm_accel.adapters.transformers import HOST, HOST_PACKAGES
from rocm_accel.adapters.transformers.hub_requests import keep_from_the_hub
from rocm_accel.ops.norm.call import NormCall
from rocm_accel.ops.shared.rowwise import bind_rows
from rocm_accel.running.interception import why_intercepted
from rocm_accel.running.runner import Runner
from rocm_accel.system.torch_internals import MODULE_PARAMETERS

_runner = Runner(HOST, "norm", NormCall, bind_rows)


class NormRouter(ProbingRouter[Behaviour]):
    op = "norm"
    usual_name = "RMSNorm"

    @classmethod
    def is_candidate(cls, module_class: type[nn.Module]) -> bool:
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
        require(Definition(HOST_PACKAGES, self.original, module))
        return norms.recognise(self.original, module, x, _weight_of(module))


def patch_model(modeling: ModuleType, patches: Patches) -> None:
    keep_from_the_hub(NormRouter.patch(HOST, modeling, patches), patches)


def _weight_of(module: nn.Module) -> Tensor | None:
    """Read the weight without running a parametrisation. FSDP1 holds it as a plain attribute."""
    state = module.__dict__
    return state["weight"] if "weight" in state else state[MODULE_PARAMETERS].get("weight")

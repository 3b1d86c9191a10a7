"""Replacing the ``forward`` of a modeling module's classes."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from types import ModuleType
from typing import Any, ClassVar, Generic

import torch
from torch import Tensor, nn

from rocm_accel.adapters.base import foreign_note, owner_of
from rocm_accel.adapters.guards import is_compiling
from rocm_accel.adapters.patching import Patches, Slot
from rocm_accel.adapters.probing.probe import Behaviour, Probe, Require
from rocm_accel.adapters.transformers import HOST
from rocm_accel.routing import router


class ClassRouter(ABC, Generic[Behaviour]):
    """Routes the instances of one class. Each is probed by itself, since attributes change what it does."""

    op: ClassVar[str]
    #: A class with this in its name is one that a user would look for in the report.
    usual_name: ClassVar[str]

    def __init__(self, original: Callable[..., Any]) -> None:
        self.original = original
        self._input_name = [*inspect.signature(original).parameters, None, None][1]
        self.probe = Probe(self.recognise)

    @classmethod
    @abstractmethod
    def is_candidate(cls, module_class: type[nn.Module]) -> bool:
        """Whether it is worth a probe, or a line in the report. Only the probe decides what is routed."""

    @abstractmethod
    def run(self, module: nn.Module, x: Tensor) -> Tensor | None:
        """None, after counting why, where the host's ``forward`` has to run."""

    @abstractmethod
    def recognise(self, module: nn.Module, x: Tensor, usage: Any, require: Require) -> Behaviour:
        """As ``Probe`` describes it."""

    @classmethod
    def patch(cls, modeling: ModuleType, patches: Patches) -> None:
        for name, value in list(vars(modeling).items()):
            if not (isinstance(value, type) and issubclass(value, nn.Module) and "forward" in vars(value)):
                continue
            owner = owner_of(value.forward)
            if owner not in (HOST, "torch", "rocm_accel") and cls.usual_name in name:
                patches.note(foreign_note(Slot(modeling, name).describe(), value.forward))
            elif owner == HOST and value.__module__ == modeling.__name__ and cls.is_candidate(value):
                patches.wrap(Slot(value, "forward"), lambda original: cls(original)._wrap(patches))
                patches.rely_on(Slot(modeling, name))
                if getattr(value, "kernel_layer_name", None) == cls.usual_name:
                    keep_from_the_hub(value, patches)

    def _wrap(self, patches: Patches) -> Callable[..., Any]:
        original, op, run = self.original, self.op, self.run

        def routed_forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if patches.active and not is_compiling(HOST, op):
                x = args[0] if len(args) == 1 and not kwargs else self._sole_input(args, kwargs)
                if not isinstance(x, Tensor):
                    self.decline(module, "was given something other than one tensor")
                elif reason := router.why_unrouted(x.device):
                    router.leave(HOST, op, reason)
                elif (result := run(module, x)) is not None:
                    return result
            return original(module, *args, **kwargs)

        return routed_forward

    def _sole_input(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return kwargs.get(self._input_name or "") if len(kwargs) == 1 and not args else None

    def decline(self, module: nn.Module, what: str) -> None:
        router.leave_or_raise(HOST, self.op, f"{type(module).__name__} {what}")


def keep_from_the_hub(module_class: Any, patches: Patches) -> None:
    """On a GPU, transformers 5 sets each instance's ``forward`` to a Hub kernel, which would hide ours."""
    if (condition := vars(module_class).get("kernel_condition")) is None:
        return

    def wants_the_hub(module: nn.Module) -> bool:
        return not (torch.version.hip or router.settings().anywhere) and condition(module)

    module_class.kernel_condition = staticmethod(wants_the_hub)
    patches.on_restore(lambda: setattr(module_class, "kernel_condition", condition))

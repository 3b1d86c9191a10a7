"""Replacing the ``forward`` of a host's layers that take one tensor, or say what to do with more."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from types import ModuleType
from typing import Any, ClassVar, Generic

from torch import Tensor, nn

from rocm_accel.adapters.base import foreign_note, owner_of
from rocm_accel.adapters.guards import is_compiling
from rocm_accel.adapters.patching import Patches, Slot
from rocm_accel.adapters.probing.probe import Behaviour, NotTheOp, Probe, Require
from rocm_accel.routing import router


class ClassRouter(ABC):
    """Routes the instances of one class."""

    op: ClassVar[str]
    #: A class with this in its name is one that a user would look for in the report.
    usual_name: ClassVar[str]
    further_arguments = NotTheOp("takes more than its hidden states, such as a gate or a residual")

    def __init__(self, host: str, original: Callable[..., Any]) -> None:
        self.host, self.original = host, original
        self._input_name = [*inspect.signature(original).parameters, None, None][1]

    @classmethod
    @abstractmethod
    def is_candidate(cls, module_class: type[nn.Module]) -> bool:
        """Whether it is worth a probe, or a line in the report. Only the probe decides what is routed."""

    @abstractmethod
    def run(self, module: nn.Module, x: Tensor) -> Any:
        """Return None, after counting why, where the host's ``forward`` has to run."""

    def run_with_more(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Stands in for ``run`` where the arguments are not one tensor. Their device is not checked yet."""
        self.decline(module, self.further_arguments)

    @classmethod
    def patch(cls, host: str, modeling: ModuleType, patches: Patches) -> list[type]:
        """Route the candidates among a Python module's classes, and return them."""
        routed = []
        for name, value in list(vars(modeling).items()):
            if not (isinstance(value, type) and issubclass(value, nn.Module) and "forward" in vars(value)):
                continue
            owner = owner_of(value.forward)
            if owner not in (host, "torch", "rocm_accel") and cls.usual_name in name:
                patches.note(foreign_note(Slot(modeling, name).describe(), value.forward))
            elif owner == host and value.__module__ == modeling.__name__ and cls.is_candidate(value):
                patches.wrap(Slot(value, "forward"), lambda original: cls(host, original)._wrap(patches))
                patches.rely_on(Slot(modeling, name))
                routed.append(value)
        return routed

    def _wrap(self, patches: Patches) -> Callable[..., Any]:
        original, host, op, run = self.original, self.host, self.op, self.run

        def routed_forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if patches.active and not is_compiling(host, op):
                x = args[0] if len(args) == 1 and not kwargs else self._sole_input(args, kwargs)
                if not isinstance(x, Tensor):
                    if (result := self.run_with_more(module, args, kwargs)) is not None:
                        return result
                elif reason := router.why_unrouted(x.device):
                    router.leave(host, op, reason)
                elif (result := run(module, x)) is not None:
                    return result
            return original(module, *args, **kwargs)

        return routed_forward

    def _sole_input(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return kwargs.get(self._input_name or "") if len(kwargs) == 1 and not args else None

    def decline(self, module: nn.Module, what: str) -> None:
        count: Any = router.leave if isinstance(what, NotTheOp) else router.leave_or_raise
        count(self.host, self.op, f"{type(module).__name__} {what}")


class ProbingRouter(ClassRouter, Generic[Behaviour]):
    """Each instance is probed by itself, since attributes change what it does."""

    def __init__(self, host: str, original: Callable[..., Any]) -> None:
        super().__init__(host, original)
        self.probe: Probe[Behaviour] = Probe(self.recognise)

    @abstractmethod
    def recognise(self, module: nn.Module, x: Tensor, usage: Any, require: Require) -> Behaviour:
        """Find what the module computes, on the terms that ``Probe`` states."""

"""Replacing the ``forward`` of a modeling module's classes, and remembering what each instance does."""

from __future__ import annotations

import dis
import inspect
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable
from types import CodeType, ModuleType
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor, nn

from rocm_accel import devices
from rocm_accel.adapters.base import foreign_note, owner_of
from rocm_accel.adapters.definitions import Definition, foreign_mode
from rocm_accel.adapters.guards import is_compiling
from rocm_accel.adapters.module_probing import Unrecognized
from rocm_accel.adapters.patching import Patches, Slot
from rocm_accel.adapters.transformers import HOST
from rocm_accel.ops.interception import why_intercepted
from rocm_accel.routing import router
from rocm_accel.threads import on_fresh_thread
from rocm_accel.torch_internals import MODULE_IS_REPLICA

Behaviour = TypeVar("Behaviour")
#: Takes the ``ignore`` of a ``Definition`` of the module's forward.
Define = Callable[..., None]
#: A module that is called in ever new ways must not grow its record.
_MAX_USAGES = 32


class ClassRouter(ABC, Generic[Behaviour]):
    """Routes the instances of one class. Each is probed by itself, since attributes change what it does."""

    op: ClassVar[str]
    #: A class with this in its name is one that a user would look for in the report.
    usual_name: ClassVar[str]

    def __init__(self, original: Callable[..., Any]) -> None:
        self.original = original
        self._input_name = [*inspect.signature(original).parameters, None, None][1]
        #: By module and usage: what was probed, and its behaviour or the reason why it is the host's.
        self._known: weakref.WeakKeyDictionary[nn.Module, dict[Hashable, tuple[Definition, Behaviour | str]]]
        self._known = weakref.WeakKeyDictionary()

    @classmethod
    @abstractmethod
    def is_candidate(cls, module_class: type[nn.Module]) -> bool:
        """Whether it is worth a probe, or a line in the report. Only the probe decides what is routed."""

    @abstractmethod
    def run(self, module: nn.Module, x: Tensor) -> Tensor | None:
        """None, after counting why, where the host's ``forward`` has to run."""

    @abstractmethod
    def probe(self, module: nn.Module, x: Tensor, define: Define) -> Behaviour:
        """Runs under the call's autocast and no other mode, and may raise ``Unrecognized``.

        It calls ``define`` before it runs the host's code. Its result stands while the last definition holds.
        """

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
        router.decline(HOST, self.op, f"{type(module).__name__} {what}")

    def behaviour(self, module: nn.Module, x: Tensor, usage: Hashable) -> Behaviour | None:
        """``usage`` holds all that ``probe`` reads from the call. None has been counted as the host's."""
        try:
            definition, behaviour = self._known[module][usage]
        except KeyError:
            behaviour = self._learn(module, x, usage)
        else:
            if not definition.holds():
                behaviour = self._learn(module, x, usage)
        if isinstance(behaviour, str):
            self.decline(module, behaviour)
            return None
        return behaviour

    def _learn(self, module: nn.Module, x: Tensor, usage: Hashable) -> Behaviour | str:
        if reason := why_intercepted((x,)):
            return f"cannot be routed: {reason}"
        if not (x.ndim and x.shape[-1] and x.is_floating_point()):
            return "was given no rows of floats"
        if devices.is_capturing(x.device):
            return "has not been probed yet, and a probe cannot run during graph capture"
        if getattr(module, MODULE_IS_REPLICA, False):
            return "is a replica, which DataParallel makes anew at each step: use DistributedDataParallel"
        device_type = x.device.type
        autocast = torch.get_autocast_dtype(device_type), torch.is_autocast_enabled(device_type)
        mode = foreign_mode()
        definitions: list[Definition] = []

        def define(ignore: Collection[str] = ()) -> None:
            definitions.append(Definition(self.original, module, ignore, mode))
            if obstacle := definitions[-1].obstacle:
                raise Unrecognized(f"cannot be probed: {obstacle}")

        def probe() -> Behaviour | str:
            # A probe can begin inside a backward pass, whose own thread is then waiting for it.
            with torch.autocast(device_type, *autocast), torch.autograd.set_multithreading_enabled(False):
                try:
                    return self.probe(module, x, define)
                except Unrecognized as error:
                    return str(error)

        behaviour = on_fresh_thread(probe)
        usages = self._known.setdefault(module, {})
        if len(usages) >= _MAX_USAGES:
            usages.clear()
        usages[usage] = definitions[-1], behaviour
        return behaviour


def keep_from_the_hub(module_class: Any, patches: Patches) -> None:
    """On a GPU, transformers 5 sets each instance's ``forward`` to a Hub kernel, which would hide ours."""
    if (condition := vars(module_class).get("kernel_condition")) is None:
        return

    def wants_the_hub(module: nn.Module) -> bool:
        return not (torch.version.hip or router.settings().anywhere) and condition(module)

    module_class.kernel_condition = staticmethod(wants_the_hub)
    patches.on_restore(lambda: setattr(module_class, "kernel_condition", condition))


def code_of(function: object) -> CodeType | None:
    return getattr(inspect.unwrap(function), "__code__", None) if inspect.isfunction(function) else None


def multiplies(code: CodeType) -> bool:
    return any(step.argrepr == "*" or step.opname == "BINARY_MULTIPLY" for step in dis.get_instructions(code))

"""The code that a model's step runs, and what has been learned about capturing it."""

from __future__ import annotations

import copy
import inspect
import weakref
from collections import deque
from collections.abc import Collection, Sequence
from types import FunctionType
from typing import Any

from torch import nn

from rocm_accel.adapters.probing.reflection import cells_of, package_of
from rocm_accel.adapters.transformers.known_model import ModelDefinition
from rocm_accel.ops.decode.call import NotReplayed
from rocm_accel.system.bounded_cache import BoundedCache

#: Each adapter that is switched on gives a model another definition.
_MOST_DEFINITIONS = 8
_CHOOSER = "transformers.integrations.hub_kernels"
#: That module takes a hybrid's kernels from these packages. Their one-token functions only launch kernels.
_KERNEL_PACKAGES = ("fla", "mamba_ssm", "causal_conv1d")


class _StepDefinition(ModelDefinition):
    """A replay also skips the code that all models share, where users put their own attention or masks."""

    followed = (
        *ModelDefinition.followed,
        *("transformers.masking_utils", "transformers.modeling_rope_utils", "transformers.pytorch_utils"),
        *("transformers.integrations.sdpa_attention", "transformers.integrations.moe", "peft.tuners."),
    )

    def _entries(self, named: str | None) -> list[str]:
        """A replayed step takes SDPA's functions in the place of flash attention's."""
        return [*super()._entries(named), *(["sdpa"] if "flash" in str(named) else [])]

    def _add_value(self, value: Any, names: Collection[str]) -> None:
        """A package's kernel is known only in the closure where transformers keeps its own choice."""
        is_shared = type(value) is FunctionType and value.__globals__.get("__name__") == _CHOOSER
        if is_shared and (cell := cells_of(value).get("implementation")):
            chosen = self._add_attribute(cell, "cell_contents")
            self._add_inside(x.cell_contents for x in value.__closure__ if x is not cell)
            if not _is_kernel(chosen):
                self._add_inside([chosen])
        else:
            super()._add_value(value, names)

    def without_modules(self) -> _StepDefinition:
        code = copy.copy(self)
        code._modules = []
        return code


def _is_kernel(function: Any) -> bool:
    """fla's functions may lie beneath torch's decorators, but beneath nobody else's."""
    inner = inspect.unwrap(function, stop=lambda outer: package_of(outer) != "torch")
    return package_of(inner) in _KERNEL_PACKAGES


class KnownCode:
    """One stands for a model for as long as the model runs the same code."""

    def __init__(self, model: nn.Module, addresses: list[int]) -> None:
        #: The definition knows whether the modules at these addresses still live.
        self._addresses, self._whole = addresses, _StepDefinition(model, type(model).forward)
        #: This is quicker to check, for a caller that watches the modules itself.
        self.definition = self._whole.without_modules()
        #: For each step that could not be captured, this holds how often it was tried, and the reason.
        self.failures = BoundedCache(64)

    @classmethod
    def of(cls, modules: Sequence[nn.Module]) -> KnownCode:
        """The first of ``modules`` is the model. Raises ``NotReplayed`` if any code is not known."""
        known = _known.setdefault(modules[0], deque(maxlen=_MOST_DEFINITIONS))
        addresses = [*map(id, modules)]
        code = next((x for x in tuple(known) if x._addresses == addresses and x._whole.holds()), None)
        if code is None:
            known.appendleft(code := cls(modules[0], addresses))
        if obstacle := code.definition.obstacle:
            raise NotReplayed(f"it runs code that is not stock: {obstacle}")
        return code


_known: weakref.WeakKeyDictionary[nn.Module, deque[KnownCode]] = weakref.WeakKeyDictionary()

"""The code that a model's step runs, and what has been learned about capturing it."""

from __future__ import annotations

import copy
import weakref
from collections import deque
from collections.abc import Sequence

from torch import nn

from rocm_accel.adapters.transformers.known_model import ModelDefinition
from rocm_accel.ops.decode.call import NotReplayed
from rocm_accel.system.bounded_cache import BoundedCache

#: Each adapter that is switched on gives a model another definition.
_MOST_DEFINITIONS = 8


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

    def without_modules(self) -> _StepDefinition:
        code = copy.copy(self)
        code._modules = []
        return code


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

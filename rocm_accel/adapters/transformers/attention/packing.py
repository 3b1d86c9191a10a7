"""Warning about packed batches whose documents can see each other."""

from __future__ import annotations

import inspect
import threading
import warnings
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeGuard

import torch
from torch import Tensor

from rocm_accel import devices
from rocm_accel.adapters.patching import Patches, Slot
from rocm_accel.adapters.transformers.attention.lazy_mask import LazyMask
from rocm_accel.adapters.transformers.attention.loading import is_eager_by_default
from rocm_accel.ops.interception import why_intercepted
from rocm_accel.ops.readback import Readback
from rocm_accel.routing import router

_MESSAGE = (
    "rocm_accel: this batch looks packed (its positions restart), but the mask that transformers built lets "
    "its documents attend to each other, with or without rocm_accel. transformers separates them only when "
    "it is given position_ids, no attention_mask, and use_cache=False."
)


class _Pending(threading.local):
    leaks: Readback | None = None


class LeakCheck:
    """Some models give their positions only to the mask, and others only to attention. Both are watched."""

    def __init__(self) -> None:
        self.warned = False
        self._last_seen: weakref.ref[Tensor] | None = None
        #: Each thread's answer is read in attention, where one wait serves the masks too.
        self._pending = _Pending()

    def patch_masks(self, masking_utils: ModuleType, patches: Patches) -> None:
        def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
            names = tuple(inspect.signature(original).parameters)

            def preprocess(*args: Any, **kwargs: Any) -> Any:
                result = original(*args, **kwargs)
                if patches.active and not torch.compiler.is_compiling():
                    is_ready_made, padding, documents = result[:3]
                    if not is_ready_made and documents is None:
                        self._in_mask(dict(zip(names, args, strict=False), **kwargs), padding)
                return result

            return preprocess

        slot = Slot(masking_utils, "_preprocess_mask_arguments")
        if slot.get() is not None:
            patches.wrap(slot, wrap)

    def in_attention(self, query: Tensor, key: Tensor, mask: Tensor | None, options: dict[str, Any]) -> None:
        if self._is_new(positions := options.get("position_ids")):
            batch, _, length, _ = query.shape
            if key.shape[2] == length and positions.shape in ((1, length), (batch, length)):
                self._check(positions, _sees_previous(mask, length))
        if self._pending.leaks:
            self._warn_if_leaking()

    def _in_mask(self, arguments: dict[str, Any], padding: Tensor | None) -> None:
        positions = arguments.get("position_ids")
        if (
            not self._is_new(positions)
            or router.why_unrouted(positions.device)
            or why_intercepted((padding,))
        ):
            return
        # Flash attention finds the documents by itself.
        if (name := getattr(arguments.get("config"), "_attn_implementation", None)) not in ("sdpa", "eager"):
            return
        if padding is None or (
            padding.shape[1:] == positions.shape[1:] and len(positions) in (1, len(padding))
        ):
            self._check(positions, True if padding is None else padding[:, :-2])
        if name == "eager" and not is_eager_by_default(arguments["config"]):
            self._warn_if_leaking()

    def _is_new(self, positions: object) -> TypeGuard[Tensor]:
        """Every layer is given the same tensor, and reading it waits for the device."""
        if (
            type(positions) is not Tensor
            or self.warned
            or (self._last_seen and self._last_seen() is positions)
        ):
            return False
        is_readable = not (devices.is_capturing(positions.device) or why_intercepted((positions,)))
        return is_readable and positions.ndim == 2 and positions.shape[1] >= 3

    def _check(self, positions: Tensor, sees_previous: Tensor | bool) -> None:
        self._last_seen = weakref.ref(positions)
        if sees_previous is False:
            return
        # A 0 followed by a 1, because padding is often numbered with zeros.
        restarts = (positions[:, :-2] > 0) & (positions[:, 1:-1] == 0) & (positions[:, 2:] == 1)
        if isinstance(sees_previous, Tensor):
            restarts = restarts.to(sees_previous.device) & sees_previous
        # An answer is still waiting where the layers were compiled.
        self._warn_if_leaking()
        self._pending.leaks = Readback(restarts.any())

    def _warn_if_leaking(self) -> None:
        leaks = self._pending.leaks
        if leaks is None or devices.is_capturing(leaks.device):
            return
        self._pending.leaks = None
        if leaks.values()[0] and not self.warned:
            self.warned = True
            warnings.warn(_MESSAGE, RuntimeWarning, stacklevel=2)


leak_check = LeakCheck()


def _sees_previous(mask: Tensor | None, length: int) -> Tensor | bool:
    """For each token but the first and the last, whether the mask shows it the one before."""
    if mask is None:
        return True
    if isinstance(mask, LazyMask):
        if mask.documents is not None or mask.is_edited() or mask.shape[2:] != (length, length):
            return False
        return True if mask.keep is None else mask.keep[:, :-2]
    if type(mask) is not Tensor or mask.shape[2:] != (length, length):
        return False
    previous = mask[:, 0].diagonal(-1, -2, -1)[:, :-1]
    return previous if mask.dtype == torch.bool else previous == 0

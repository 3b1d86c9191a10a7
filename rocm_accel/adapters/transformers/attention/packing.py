"""Warning about packed batches whose documents can see each other."""

from __future__ import annotations

import inspect
import threading
import warnings
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rocm_accel.adapters.patching import Patches, Slot
from rocm_accel.adapters.transformers.attention.lazy_mask import LazyMask
from rocm_accel.adapters.transformers.attention.loading import is_eager_by_default
from rocm_accel.adapters.transformers.attention.mask_builder import unpadded_mask
from rocm_accel.ops.attention.readback import Readback
from rocm_accel.ops.attention.selective import unseen
from rocm_accel.routing import router
from rocm_accel.running.interception import why_intercepted
from rocm_accel.system import devices

_MESSAGE = (
    "rocm_accel: this batch looks packed (by its {}), but the mask that transformers built lets its "
    "documents attend to each other, with or without rocm_accel. transformers separates them only when it "
    "is given position_ids that restart, no attention_mask, and use_cache=False."
)
_HYBRID_MESSAGE = (
    "rocm_accel: this batch is packed (by its position_ids), but only attention reads those. The model's "
    "convolutions and recurrent layers carry each document into the next, with or without rocm_accel. Pass "
    "seq_idx too, as DataCollatorWithFlattening(return_seq_idx=True) does. If you have, this model does not "
    "hand it on to them, and needs padding instead."
)
#: The options of an attention function that can tell where documents begin.
_STATEMENTS = ("position_ids", "seq_idx", "cu_seq_lens_q")


class _Unread(threading.local):
    def __init__(self) -> None:
        #: For each statement of packing: its values, the batch's shape, and which tokens see the one before.
        self.checks: list[tuple[str, tuple[int, int], Readback]] = []
        #: If the last mask has documents, these are the package of its model and the shape of its batch.
        self.packed: tuple[str, torch.Size] | None = None
        #: If it has none and is for eager attention, which we may not see, this is that package.
        self.unpacked: str | None = None


class LeakCheck:
    """Some models give their positions only to the mask, and others only to attention. Both are watched."""

    def __init__(self) -> None:
        self.warned = False
        self._last_seen: dict[str, weakref.ref[Tensor]] = {}
        #: The values are read in attention, where the same transfer brings those of the masks.
        self._unread = _Unread()

    def patch_masks(self, masking_utils: ModuleType, patches: Patches) -> None:
        def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
            names = tuple(inspect.signature(original).parameters)

            def preprocess(*args: Any, **kwargs: Any) -> Any:
                result = original(*args, **kwargs)
                if patches.active and not self.warned and not torch.compiler.is_compiling():
                    is_ready_made, padding, documents = result[:3]
                    arguments = dict(zip(names, args, strict=False), **kwargs)
                    folder = type(arguments.get("config")).__module__.rpartition(".")[0]
                    self._unread.packed = None if documents is None else (folder, documents.shape)
                    self._unread.unpacked = None
                    if not is_ready_made and documents is None and unpadded_mask.get() is None:
                        if getattr(arguments.get("config"), "_attn_implementation", None) == "eager":
                            self._unread.unpacked = folder
                        self._in_mask(arguments, padding)
                return result

            return preprocess

        slot = Slot(masking_utils, "_preprocess_mask_arguments")
        if slot.get() is not None:
            patches.wrap(slot, wrap)

    def in_attention(self, query: Tensor, key: Tensor, mask: Tensor | None, options: dict[str, Any]) -> None:
        for name in _STATEMENTS:
            if name in options and self._is_new(name, values := options[name]):
                self._ask_in_attention(name, values, query, key, mask)
        if self._unread.checks:
            self._warn_if_leaking()

    def in_convolution(self, folder: str, x: Tensor) -> None:
        """A convolution of the model in this package has no boundaries for its [batch, channels, length]."""
        if self._unread.packed == (folder, x.shape[::2]) and not self.warned:
            self.warned = True
            warnings.warn(_HYBRID_MESSAGE, RuntimeWarning, stacklevel=2)

    def in_packed_convolution(self, folder: str, numbers: Tensor) -> None:
        """One that has them shows that the batch is packed, where stock may have raised an error."""
        if self._unread.unpacked == folder and not self.warned:
            self._unread.unpacked = None
            self._ask("seq_idx", numbers, (numbers.shape[0], numbers.shape[1]), True)
            self._warn_if_leaking()

    @unseen
    def _ask_in_attention(self, name: str, values: Tensor, query: Tensor, key: Tensor, mask: Any) -> None:
        batch, _, length, _ = query.shape
        if key.shape[2] == length > 1:
            self._ask(name, values, (batch, length), _sees_previous(mask, length))

    def _in_mask(self, arguments: dict[str, Any], padding: Tensor | None) -> None:
        embeddings = arguments.get("inputs_embeds", arguments.get("input_embeds"))
        if embeddings is None or embeddings.shape[1] < 2 or router.why_unrouted(embeddings.device):
            return
        shape, config = (embeddings.shape[0], embeddings.shape[1]), arguments["config"]
        if why_intercepted((padding,)) or (padding is not None and padding.shape != shape):
            return
        names = [
            name for name in ("position_ids", "attention_mask") if self._is_new(name, arguments.get(name))
        ]
        if not names:
            return
        # Where the layers were compiled, the previous pass's values have not been read yet.
        self._warn_if_leaking()
        sees_previous: Tensor | bool = True if padding is None else _both_kept(padding)
        implementation = str(config._attn_implementation)
        if "flash" in implementation:
            # It finds the documents by itself, unless it has padding to remove.
            sees_previous = padding is not None and sees_previous & ~padding.all()
        elif implementation not in ("sdpa", "eager", "flex_attention"):
            return
        for name in names:
            self._ask(name, arguments[name], shape, sees_previous)
        if implementation != "sdpa" and not (implementation == "eager" and is_eager_by_default(config)):
            self._warn_if_leaking()

    def _is_new(self, name: str, values: object) -> bool:
        """Every layer is given the same tensor, and reading it waits for the device."""
        if type(values) is not Tensor or self.warned:
            return False
        if (last := self._last_seen.get(name)) and last() is values:
            return False
        return not (devices.is_capturing(values.device) or why_intercepted((values,)))

    def _ask(self, name: str, values: Tensor, shape: tuple[int, int], sees_previous: Tensor | bool) -> None:
        self._last_seen[name] = weakref.ref(values)
        fits = values.ndim == 1 if name == "cu_seq_lens_q" else values.shape in (shape, (1, shape[1]))
        if sees_previous is not False and fits and values.dtype != torch.bool and not values.is_meta:
            seen = None if sees_previous is True else sees_previous.to(values.device)
            self._unread.checks.append((name, shape, Readback(values.long(), seen)))

    @unseen
    def _warn_if_leaking(self) -> None:
        checks = self._unread.checks
        while checks and not devices.is_capturing(checks[0][2].device):
            name, shape, readback = checks.pop(0)
            values, sees_previous = readback.values()
            assert values is not None
            starts = _document_starts(name, values, shape)
            if not self.warned and (starts if sees_previous is None else starts & sees_previous).any():
                self.warned = True
                warnings.warn(_MESSAGE.format(name), RuntimeWarning, stacklevel=2)


leak_check = LeakCheck()


def _document_starts(name: str, values: NDArray[Any], shape: tuple[int, int]) -> NDArray[np.bool_]:
    """Says for each token but a row's first whether it begins a new document."""
    if name == "cu_seq_lens_q":
        tokens = shape[0] * shape[1]
        # Bounds for another number of tokens were meant for another part of the model.
        bounds = values if tokens in values[-1:] else ()
        return np.isin(np.arange(tokens), bounds).reshape(shape)[:, 1:]
    steps = np.diff(values)
    if name != "position_ids":
        # seq_idx numbers the documents, and so do the attention masks of some trainers.
        return np.asarray(steps != 0)
    if not (restarts := steps < 0).any():
        return restarts
    # Padding repeats one number, so a document's end has counting both before and after it.
    counted = np.cumsum(steps == 1, axis=1)
    return np.asarray(restarts & (counted > 0) & (counted < counted[:, -1:]))


def _both_kept(keep: Tensor) -> Tensor:
    keep = keep.bool()
    return keep[:, :-1] & keep[:, 1:]


def _sees_previous(mask: Tensor | None, length: int) -> Tensor | bool:
    """Says for each token but a row's first whether the mask shows it the one before."""
    if mask is None:
        return True
    if isinstance(mask, LazyMask) and mask.built is None:
        if mask.shape[2:] != (length, length):
            return False
        kept = True if mask.keep is None else _both_kept(mask.keep)
        return kept if mask.documents is None else (mask.documents.diff() == 0) & kept
    dense = mask.built if isinstance(mask, LazyMask) else mask
    if type(dense) is not Tensor or dense.shape[2:] != (length, length):
        return False
    previous = dense[:, 0].diagonal(-1, -2, -1)
    return previous if dense.dtype == torch.bool else previous == 0

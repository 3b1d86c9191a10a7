"""Where the documents of a packed batch begin, as a call's ``seq_idx`` or ``cu_seq_lens_q`` states it."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from rocm_accel.ops.attention.readback import Readback
from rocm_accel.ops.attention.selective import unseen
from rocm_accel.running.edit_watch import is_edited, watch
from rocm_accel.running.interception import why_intercepted
from rocm_accel.system import devices

#: A layer renames the second to the third for its delta rule.
STATEMENTS = ("seq_idx", "cu_seq_lens_q", "cu_seqlens")
#: Every layer is given the same tensor, and reading it waits for the device.
_known = WeakIdKeyDictionary()
#: For each such tensor, this is the address of the first convolution's weight that came with it.
_first_readers = WeakIdKeyDictionary()


class Groups(NamedTuple):
    """A few batches whose rows are documents of a similar length, padded on the left."""

    #: For each batch, this says which token of the flat input lies where. Padding has the number of tokens.
    tokens: list[Tensor]
    #: This says where each token lies once the batches are flattened and joined.
    places: Tensor
    #: For each row of the input, this gives its last document's place among the batches' rows.
    last_rows: Tensor


class Documents:
    """Offsets count tokens through all rows. Each row begins a document, and no document is empty."""

    def __init__(self, numbers: Tensor, values: NDArray[Any] | None = None, ends: Any = None) -> None:
        """``unpad`` knows the ``values`` of ``numbers``, and the ``ends`` of the rows that it has joined."""
        #: These [batch, length] integers change wherever a document begins.
        self.numbers = numbers
        self._values, (batch, length) = values, numbers.shape
        self.is_unpadded = ends is not None
        self._ends = np.arange(1, batch + 1) * length - 1 if ends is None else ends

    def stated(self) -> Tensor:
        """Gives a ``seq_idx`` that layers take for these very documents, with no wait for the device."""
        _known[statement := self.numbers.detach()] = None, self
        return statement

    @functools.cached_property
    def bounds(self) -> NDArray[np.int64]:
        values: Any = _read(self.numbers) if self._values is None else self._values
        begins = np.diff(values, prepend=values[:, :1] - 1) != 0
        return np.append(np.flatnonzero(begins), values.size)

    @functools.cached_property
    @unseen
    def for_fla(self) -> dict[str, Tensor]:
        on_cpu = _tensor(self.bounds, torch.device("cpu"))
        return {"cu_seqlens": self._on_device(self.bounds), "cu_seqlens_cpu": on_cpu}

    @functools.cached_property
    @unseen
    def last_documents(self) -> Tensor:
        return self._on_device(self._last())

    @functools.cached_property
    @unseen
    def groups(self) -> Groups:
        starts, stops = self.bounds[:-1], self.bounds[1:]
        # With lengths within a factor of two, less than half of a batch is padding.
        sizes = np.ceil(np.log2(stops - starts))
        members = [np.flatnonzero(sizes == size) for size in np.unique(sizes)]
        batches = []
        for chosen in members:
            tokens = stops[chosen, None] + np.arange(-(stops - starts)[chosen].max(), 0)
            batches.append(np.where(tokens < starts[chosen, None], stops[-1], tokens))
        places = np.argsort(np.concatenate([x.ravel() for x in batches]))[: stops[-1]]
        last_rows = np.argsort(np.concatenate(members))[self._last()]
        return Groups([*map(self._on_device, batches)], *map(self._on_device, (places, last_rows)))

    def _last(self) -> NDArray[np.int64]:
        return np.searchsorted(self.bounds, self._ends, "right") - 1

    def _on_device(self, values: NDArray[Any]) -> Tensor:
        return _tensor(values, self.numbers.device)


@torch.inference_mode(False)
def _tensor(values: NDArray[Any], device: torch.device) -> Tensor:
    """A pass with gradients may reuse what was made without them."""
    return torch.from_numpy(values).to(device, non_blocking=True)


def is_stated(options: Mapping[str, Any]) -> bool:
    return any(options.get(name) is not None for name in STATEMENTS)


def forget_at_new_pass(options: Mapping[str, Any], weight: Tensor) -> None:
    """A collective can refill a tensor unnoticed, so it is read again once its first layer's turn is back."""
    for given in (options[name] for name in STATEMENTS if isinstance(options.get(name), Tensor)):
        is_first = _first_readers.setdefault(given, weight.data_ptr()) == weight.data_ptr()
        if is_first and _known.get(given, (None,))[0]:
            del _known[given]


def documents_in(
    options: Mapping[str, Any], shape: tuple[int, int], device: torch.device
) -> Documents | None:
    """Gives None unless the options state the documents of a batch with this shape."""
    for name in STATEMENTS:
        given = options.get(name)
        if not isinstance(given, Tensor) or given.dtype not in (torch.int32, torch.int64):
            continue
        edits, documents = _known.get(given, (None, None))
        if documents is None or (edits and is_edited(*edits)):
            documents = _learn(name, given, shape, device)
        if documents and documents.numbers.shape == shape and documents.numbers.device == device:
            return documents
    return None


@unseen
@torch.inference_mode(False)
def _learn(name: str, given: Tensor, shape: tuple[int, int], device: torch.device) -> Documents | None:
    if why_intercepted((given,)) or given.is_meta or not given.numel() or devices.is_capturing(device):
        return None
    if name == "seq_idx":
        if given.shape != shape:
            return None
        documents = Documents(given.detach().to(device))
    else:
        tokens, bounds = shape[0] * shape[1], _read(given)
        if bounds.ndim != 1 or bounds[0] != 0 or bounds[-1] != tokens or (np.diff(bounds) < 0).any():
            return None
        values = np.repeat(np.arange(len(bounds) - 1), np.diff(bounds)).reshape(shape)
        documents = Documents(_tensor(values, device), values)
    # An edit of an inference tensor cannot be noticed.
    if not given.is_inference():
        _known[given] = watch(given), documents
    return documents


@unseen
def _read(tensor: Tensor) -> Any:
    return Readback(tensor.long()).values()[0]

"""Keeping documents apart in the functions that mix tokens outside attention.

fla's kernels take the boundaries. Any other implementation gets the documents as rows of their own, padded
on the left with zeros, which leave every such function's state at zero.
"""

from __future__ import annotations

import contextlib
import inspect
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rocm_accel.adapters.base import owner_of
from rocm_accel.adapters.patching import Method
from rocm_accel.adapters.transformers import HOST
from rocm_accel.adapters.transformers.conv.documents import STATEMENTS, Documents, documents_in, is_stated
from rocm_accel.adapters.transformers.functions import implementation_of
from rocm_accel.routing import router


class Layout(NamedTuple):
    #: These arguments have an axis of tokens. The state stays zero for as long as the first one is.
    inputs: Mapping[str, int]
    #: The result has its tokens on this axis.
    axis: int


CONVOLUTION = Layout({"hidden_states": 2}, 2)
_DELTA_RULE = Layout(dict.fromkeys(("value", "query", "key", "g", "beta"), 1), 1)
#: By its name: each function that follows a convolution.
RECURRENCES = {
    "torch_chunk_gated_delta_rule": _DELTA_RULE,
    "chunk_kimi_delta_attention": _DELTA_RULE,
    "mamba2_chunk_scan": Layout(dict.fromkeys(("hidden_states", "dt", "B", "C"), 1), 1),
    "mamba_selective_scan": Layout(dict.fromkeys(("hidden_states", "dt", "B", "C", "z"), 2), 2),
    "dynamic_causal_conv1d_fn": Layout({"hidden_states": 2, "dynamic_weights": 1}, 1),
}
#: This runs a whole layer in mamba-ssm. Where it gives None, the layer runs its steps one by one.
WHOLE_LAYER = "mamba2_split_conv1d_scan_combined"
_INITIAL_STATES = ("initial_state", "initial_states")


class _Layer(threading.local):
    #: Mamba 1 tells only its convolution about the documents, and the scan comes right after that.
    documents: Documents | None = None
    #: A trial sets this to see the first input of each call, as [batch, tokens, ...].
    observer: Callable[[Tensor], None] | None = None


layer = _Layer()


@contextlib.contextmanager
def observed(observer: Callable[[Tensor], None]) -> Iterator[None]:
    layer.observer = observer
    try:
        yield
    finally:
        layer.observer = None


class Mixer:
    def __init__(self, function: Method, layout: Layout) -> None:
        self._function, self._layout = function, layout
        self._names = tuple(inspect.signature(function).parameters)
        self._follows_convolution = function.__name__ == "mamba_selective_scan"

    def around(self, host: Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_stated(kwargs) or layer.observer or (self._follows_convolution and layer.documents):
            return self._with_documents(host, args, kwargs)
        return host(*args, **kwargs)

    @torch.compiler.disable
    def _with_documents(self, host: Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        documents = self.documents_of(args, kwargs)
        return self.run(documents, host, args, kwargs) if documents else host(*args, **kwargs)

    def documents_of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Documents | None:
        given = dict(zip(self._names, args, strict=False), **kwargs)
        name, axis = next(iter(self._layout.inputs.items()))
        if not isinstance(x := given.get(name), Tensor) or x.ndim <= axis or router.why_unrouted(x.device):
            return None
        if layer.observer:
            layer.observer(x.movedim(axis, 1))
        if any(given.get(name) is not None for name in _INITIAL_STATES) or not x.numel():
            return None
        shape = x.shape[0], x.shape[axis]
        if self._follows_convolution and (earlier := layer.documents) and earlier.numbers.shape == shape:
            return earlier
        return documents_in(kwargs, shape, x.device)

    def run(self, documents: Documents, host: Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        package = _package_behind(self._function, documents)
        if _is_served_as_it_is(package, documents, kwargs):
            return host(*args, **kwargs)
        options = {name: value for name, value in kwargs.items() if name not in STATEMENTS}

        def call(change: Callable[[Tensor], Tensor], **more: Any) -> tuple[Any, ...]:
            """``change`` takes and gives an input as [batch, tokens, ...]."""

            def changed(name: str, value: Any) -> Any:
                if value is None or (axis := self._layout.inputs.get(name)) is None:
                    return value
                return change(value.movedim(axis, 1)).movedim(1, axis)

            keywords = {name: changed(name, value) for name, value in options.items()}
            result = host(*map(changed, self._names, args), **keywords, **more)
            return result if isinstance(result, tuple) else (result,)

        run = self._in_one_row if package == "fla" else self._in_groups
        out, *states = run(documents, call)
        out = out.reshape(*documents.numbers.shape, *out.shape[1:]).movedim(1, self._layout.axis)
        return (out, *states) if states else out

    def _in_one_row(self, documents: Documents, call: Any) -> tuple[Any, ...]:
        out, state = call(lambda x: x.flatten(0, 1)[None], **documents.for_fla)
        return out.flatten(0, 1), None if state is None else state[documents.last_documents]

    def _in_groups(self, documents: Documents, call: Any) -> tuple[Any, ...]:
        batches, places, last_rows = documents.groups
        outs, *states = zip(*(call(_gathering(tokens)) for tokens in batches), strict=True)
        out = torch.cat([x.movedim(self._layout.axis, 1).flatten(0, 1) for x in outs]).index_select(0, places)
        return out, *(None if state[0] is None else torch.cat(state)[last_rows] for state in states)


def around_whole_layer(function: Method, host: Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if is_stated(kwargs) and args and _must_run_in_steps(function, args[0], kwargs):
        return None
    return host(*args, **kwargs)


@torch.compiler.disable
def _must_run_in_steps(function: Method, x: Any, kwargs: dict[str, Any]) -> bool:
    if not isinstance(x, Tensor) or x.ndim != 3 or router.why_unrouted(x.device):
        return False
    documents = documents_in(kwargs, (x.shape[0], x.shape[1]), x.device)
    if documents is None:
        return False
    return not _is_served_as_it_is(_package_behind(function, documents), documents, kwargs)


def _package_behind(function: Method, documents: Documents) -> str:
    cell = implementation_of(function) if documents.numbers.is_cuda else None
    return owner_of(inspect.unwrap(cell.cell_contents)) if cell else HOST


def _is_served_as_it_is(package: str, documents: Documents, kwargs: dict[str, Any]) -> bool:
    """Whether the caller has told a package's kernel the boundaries in that kernel's own way."""
    if package == HOST or documents.is_unpadded:
        return False
    return kwargs.get("cu_seqlens" if package == "fla" else "seq_idx") is not None


def _gathering(tokens: Tensor) -> Callable[[Tensor], Tensor]:
    def gather(x: Tensor) -> Tensor:
        with_zeros = F.pad(x.flatten(0, 1), (0, 0) * (x.ndim - 2) + (0, 1))
        return with_zeros.index_select(0, tokens.flatten()).unflatten(0, tokens.shape)

    return gather

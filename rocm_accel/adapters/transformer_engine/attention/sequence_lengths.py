"""Reading ``cu_seqlens`` on the host: once for a forward pass, and not in every layer.

A tensor's version cannot be trusted for longer, since a collective refills a buffer without changing it.
TE does not say where a forward pass begins, so we take it to last while the layers' numbers count up by
one. The device checks each layer's bounds against those that were read, which waits for nothing.
"""

from __future__ import annotations

import threading
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from rocm_accel.adapters.signature import Arguments
from rocm_accel.adapters.transformer_engine.attention.layer_inputs import LayerInputs
from rocm_accel.ops.arguments import check_index_vector
from rocm_accel.ops.readback import Readback

#: By the argument's name.
Bounds = dict[str, tuple[int, ...]]
_PLAIN = ("cu_seqlens_q", "cu_seqlens_kv")
_OUTSIDE_A_BACKWARD = -1
_REFILLED = "rocm_accel: cu_seqlens was refilled between two consecutive layers. Pass a new tensor."


class _Read(NamedTuple):
    bounds: Bounds
    on_device: Tensor
    #: Held so that their ids stay theirs.
    sources: Sequence[Tensor]


class _Pass(threading.local):
    def __init__(self) -> None:
        self.last_number = 0
        #: None outside a layer.
        self.inputs: LayerInputs | None = None
        #: The backward pass in which checkpointed layers run again.
        self.task = _OUTSIDE_A_BACKWARD
        self.known: dict[Hashable, _Read] = {}


_pass = _Pass()
#: By ``cu_seqlens_q``, what the last forward with it found, for its backward.
_found: WeakTensorKeyDictionary = WeakTensorKeyDictionary()


def enter_layer(layer: object, inputs: LayerInputs) -> None:
    number = getattr(layer, "layer_number", 0)
    is_recomputed = torch._C._current_graph_task_id() != _OUTSIDE_A_BACKWARD
    if not is_recomputed and number != _pass.last_number + 1:
        _pass.known = {}
    _pass.last_number, _pass.inputs = number, inputs


def leave_layer() -> None:
    _pass.inputs = None


def forget(arguments: Arguments) -> None:
    """This forward was not ours, so what an earlier one found may no longer hold."""
    if isinstance(bounds := arguments["cu_seqlens_q"], Tensor):
        _found.pop(bounds, None)


def read(arguments: Arguments, layout: str) -> Bounds:
    padded = [f"{name}_padded" for name in _PLAIN if layout == "thd"]
    given = {name: arguments[name] for name in (*_PLAIN, *(n for n in padded if arguments[n] is not None))}
    for name, tensor in given.items():
        check_index_vector(name, tensor, 2)
    first, state = arguments["cu_seqlens_q"], _state(given, [*given.values()])
    if state is None:
        return _transfer(given)
    its_state, bounds = _found.get(first, (None, None))
    if its_state != state or "d_o" not in arguments:
        bounds = _shared(given, layout)
        _found[first] = state, bounds
    return bounds


def _shared(given: dict[str, Tensor], layout: str) -> Bounds:
    if (task := torch._C._current_graph_task_id()) != _pass.task:
        _pass.task, _pass.known = task, {}
    inputs, sources = _pass.inputs, [*given.values()]
    if inputs is None and task == _OUTSIDE_A_BACKWARD:
        return _transfer(given)
    if (
        inputs
        and layout != "thd"
        and inputs.cu_seqlens_q is inputs.cu_seqlens_kv is inputs.inference_params is None
    ):
        # Each layer works out tensors of its own from the mask.
        sources = inputs.masks() or sources
    if (key := _state(given, sources)) is None:
        return _transfer(given)
    joined = torch.cat([tensor.to(given["cu_seqlens_q"].device) for tensor in given.values()])
    if (known := _pass.known.get(key)) is None or known.on_device.shape != joined.shape:
        known = _pass.known[key] = _Read(_transfer(given), joined, sources)
    else:
        torch._assert_async((joined == known.on_device).all(), _REFILLED)
    return known.bounds


def _state(given: dict[str, Tensor], tensors: Sequence[Tensor]) -> Hashable:
    """None for inference mode's tensors, whose edits leave no mark."""
    if any(tensor.is_inference() for tensor in tensors):
        return None
    return *given, *((id(tensor), tensor._version) for tensor in tensors)


def _transfer(given: dict[str, Tensor]) -> Bounds:
    device = given["cu_seqlens_q"].device
    values: Any = Readback(*(tensor.to(device) for tensor in given.values())).values()
    return {name: tuple(array.tolist()) for name, array in zip(given, values, strict=True)}

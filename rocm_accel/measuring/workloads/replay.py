"""Making a model's recorded calls again, with real tensors of any length."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Sequence
from itertools import product, takewhile
from typing import Any

import torch
from torch import Tensor

from rocm_accel.adapters.probing.reflection import function_of
from rocm_accel.adapters.transformers import HOST
from rocm_accel.measuring.timing import Work
from rocm_accel.measuring.workloads import tracing
from rocm_accel.measuring.workloads.description import BATCH, DOCUMENTS, Workload, with_backward
from rocm_accel.measuring.workloads.tracing import Recorded, Trace
from rocm_accel.routing.samples import Inputs

_DECODED_ROWS = 8
_TABLES = ("cos", "sin")


def workloads(trace: Trace, lengths: Sequence[int]) -> list[Workload]:
    found = []
    for call, title in _titled(trace.rope):
        forms = ("shared positions", "positions by row")[: 1 + (call.arguments["cos"].shape[0] == 1)]
        for form in forms:
            for length in (1, *lengths):
                label = f"{title}{form}, {'one token' if length == 1 else f'{BATCH * length} tokens'}"
                make = functools.partial(_rope, call, length, by_row=form != forms[0])
                found.append(Workload(HOST, "rope", label, make))
    for call, title in _titled(trace.attention):
        takes_positions = call.mask is not None and "position_ids" in call.mask.arguments
        for form in ("plain", "padded", "packed")[: 2 + takes_positions]:
            for dropout, length in product(
                dict.fromkeys((0.0, call.arguments.get("dropout") or 0.0)), lengths
            ):
                label = f"{title}{form}{', dropout' * bool(dropout)}, {BATCH * length} tokens"
                variant = call._replace(arguments={**call.arguments, "dropout": dropout})
                make = functools.partial(_attention, variant, form, length)
                found.append(Workload(HOST, "attention", label, make, is_random=bool(dropout)))
    return found


def _titled(calls: Sequence[Recorded]) -> list[tuple[Recorded, str]]:
    windows = [call.arguments.get("sliding_window") for call in calls]
    titles = [f"window of {window}, " if window else "" for window in windows]
    if len(set(titles)) < len(titles):
        titles = [f"call {number}, {title}" for number, title in enumerate(titles, 1)]
    return list(zip(calls, titles, strict=True))


def _resized(arguments: dict[str, Any], inputs: Inputs, batch: int, length: int) -> dict[str, Any]:
    sizes = {tracing.TRACED_BATCH: batch, tracing.TRACED_LENGTH: length}

    def resize(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        order = sorted(range(value.ndim), key=value.stride().__getitem__, reverse=True)
        random = inputs.random(*(sizes.get(value.shape[axis], value.shape[axis]) for axis in order))
        if not value.is_floating_point():
            random = torch.ones_like(random, dtype=value.dtype)
        elif value.dtype == torch.float32:
            random = random.float()
        return random.permute([order.index(axis) for axis in range(value.ndim)])

    return {name: resize(value) for name, value in arguments.items()}


def _rope(call: Recorded, length: int, inputs: Inputs, by_row: bool) -> Work:
    batch = _DECODED_ROWS if length == 1 else BATCH
    arguments = _resized(call.arguments, inputs, batch, length)
    if by_row:
        arguments |= {name: torch.cat([arguments[name]] * batch) for name in _TABLES}
    function = call.find()
    leaves = [x for name, x in arguments.items() if name not in _TABLES and torch.is_tensor(x) and x.ndim > 2]
    # The tensors go by position, as in models, since only such calls take the adapter's shortcut.
    names = inspect.signature(function_of(function) or function).parameters
    leading = [arguments.pop(name) for name in takewhile(lambda n: torch.is_tensor(arguments.get(n)), names)]

    def forward() -> Sequence[Tensor]:
        result = function(*leading, **arguments)
        return [result] if isinstance(result, Tensor) else result

    return forward if length == 1 else with_backward(forward, leaves, inputs)


def _attention(call: Recorded, form: str, length: int, inputs: Inputs) -> Work:
    batch, length = (1, BATCH * length) if form == "packed" else (BATCH, length)
    index = torch.arange(length, device=inputs.device)
    positions = {
        "position_ids": (index % (length // DOCUMENTS) if form == "packed" else index)[None],
        "cache_position": index,
    }

    def arguments_of(recorded: Recorded) -> dict[str, Any]:
        arguments = _resized(recorded.arguments, inputs, batch, length)
        return arguments | {name: value for name, value in positions.items() if name in arguments}

    arguments = arguments_of(call)
    if call.mask is not None:
        real = torch.stack([index >= 0, index < length * 5 // 8]) if form == "padded" else None
        mask = call.mask.find()(**arguments_of(call.mask) | {"attention_mask": real})
        arguments["attention_mask"] = mask if call.mask.entry is None else mask[call.mask.entry]
    if arguments.get("s_aux") is not None:
        # Eager attention reads the sinks from the module.
        module = arguments["module"] = copy.copy(arguments["module"])
        module._parameters = {**module._parameters, "sinks": arguments["s_aux"]}
    function = call.find()
    leading = [arguments.pop(name) for name in ("module", "query", "key", "value", "attention_mask")]
    return with_backward(lambda: function(*leading, **arguments)[:1], leading[1:4], inputs)

"""Attention as custom ops, which ``torch.compile`` keeps in its graphs without looking inside.

Schedules depend on tensor values, so they are made, and the back end is chosen, each time that an op runs.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rocm_accel.ops.attention import cu_seqlens, launches, lse_only, runner
from rocm_accel.ops.attention.bias import why_degenerate
from rocm_accel.ops.attention.call import AttentionCall, Window
from rocm_accel.ops.attention.mask import UNREADABLE, Mask, schedule_of
from rocm_accel.ops.attention.readback import Readback
from rocm_accel.ops.attention.reference import reference_attention
from rocm_accel.ops.attention.schedules import Schedule, cached
from rocm_accel.ops.shared.precision import working_dtype
from rocm_accel.routing.backend import Wanted
from rocm_accel.routing.op import Baseline
from rocm_accel.running import custom_op
from rocm_accel.system import devices

#: This stands for all values of a mask that could not be read, as during graph capture.
_NOT_READ = -(2**62)


class BoundedCall(NamedTuple):
    """A call that is dense, or has the bounds of packed sequences."""

    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None
    sinks: Tensor | None
    cu_seqlens_q: Tensor | None
    cu_seqlens_k: Tensor | None
    scale: float
    left: int | None
    right: int | None
    top_left: bool
    host: str
    baseline: int = int(Baseline.UNFUSED)

    def schedule(self) -> Schedule | str:
        whole = _whole(self)
        bounds = cu_seqlens.read_both(whole, self.cu_seqlens_q, self.cu_seqlens_k)
        reason = None if self.bias is None else why_degenerate(self.bias, whole.window, self.top_left)
        return reason or cu_seqlens.schedule_for(whole, bounds, self.top_left)

    def unfused(self) -> Tensor:
        bounds = cu_seqlens.read_both(_whole(self), self.cu_seqlens_q, self.cu_seqlens_k)
        return cu_seqlens.unfused(_whole(self), self.sinks, bounds, self.top_left)


class MaskedCall(NamedTuple):
    """A call with a ``Mask``, whose values ``read_mask`` has brought to the CPU."""

    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None
    sinks: Tensor | None
    positions: Tensor
    keep: Tensor | None
    documents: Tensor | None
    on_cpu: Tensor
    scale: float
    left: int | None
    right: int | None
    host: str
    baseline: int

    def schedule(self) -> Schedule | str:
        device, values = self.positions.device, self.on_cpu.numpy()
        if values[0] == _NOT_READ or devices.is_capturing(device):
            return UNREADABLE
        shapes = tuple(None if part is None else part.shape for part in self[5:8])
        window = Window(self.left, self.right)
        return cached(_schedule_of_bytes, device, values.tobytes(), shapes, self.key.shape[1], window)

    def unfused(self) -> Tensor:
        """Runs what the host would have, for a mask that turns out to have no schedule or no back end."""
        mask = Mask(Window(self.left, self.right), *self[5:8]).visible(self.key.shape[1])
        if self.sinks is not None:
            mask = torch.zeros_like(mask, dtype=self.query.dtype).masked_fill(~mask, -torch.inf)
        return with_dense_mask(*self[:3], self.sinks, self.scale, mask)


def with_dense_mask(
    query: Tensor, key: Tensor, value: Tensor, sinks: Any, scale: float, mask: Tensor
) -> Tensor:
    """With sinks, the mask must be additive."""
    if sinks is not None:
        whole = AttentionCall(query, key, value, scale, bias=mask)
        return reference_attention(whole, sinks, dtype=working_dtype(query.dtype))[0].to(query.dtype)
    key, value = (x.repeat_interleave(query.shape[2] // x.shape[2], dim=2) for x in (key, value))
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    return torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, scale=scale).transpose(
        1, 2
    )


_Call = BoundedCall | MaskedCall


def _whole(call: _Call) -> AttentionCall:
    return AttentionCall(*call[:3], call.scale, Window(call.left, call.right), bias=call.bias)


def _schedule_of_bytes(
    values: bytes, shapes: tuple[torch.Size | None, ...], keys: int, window: Window, device: torch.device
) -> Schedule | str:
    ends = np.cumsum([shape.numel() if shape else 0 for shape in shapes[:-1]])
    pieces = np.split(np.frombuffer(values, np.int64), ends)
    parts = [None if shape is None else x.reshape(shape) for x, shape in zip(pieces, shapes, strict=True)]
    return schedule_of(parts, keys, window, device)


class _AttentionOp(custom_op.CustomOp):
    """It keeps the output, its log-sum-exp, and the number of the route, which the backward has to follow."""

    waits = reads_result = True

    def empty_results(self, call: _Call, wanted: Wanted) -> list[Tensor]:
        query, (*batch, queries, heads, _) = call.query, call.query.shape
        return [
            query.new_empty((*batch, queries, heads, call.value.shape[-1])),
            query.new_empty((*batch, heads, queries), dtype=working_dtype(query.dtype)),
            query.new_empty((), dtype=torch.int64, device="cpu"),
        ]

    def forward(self, call: _Call, route: int, wanted: Wanted) -> list[Tensor]:
        whole, schedule, dtype = _whole(call), call.schedule(), working_dtype(call.query.dtype)
        chosen = runner.choose(call.host, whole, schedule, Baseline(call.baseline))
        if chosen.backend is None or isinstance(schedule, str):
            out = call.unfused()
            lse = out.new_zeros(out.shape[:-1], dtype=dtype).mT
        else:
            flat = launches.for_schedule(whole, schedule)
            out, lse = lse_only.forward(chosen.backend, schedule, flat, call.sinks)
            if flat is not whole:
                rows = call.query.shape[:2]
                out, lse = out.unflatten(0, rows), lse.unflatten(1, rows).transpose(0, 1)
        return [
            out.to(call.query.dtype),
            lse.to(dtype),
            torch.tensor(custom_op.number_of(chosen), device="cpu"),
        ]

    def backward(self, call: _Call, route: int, wanted: Wanted, grad: Tensor, results: list[Tensor]) -> Any:
        (out, lse, number), whole, schedule = results, _whole(call), call.schedule()
        if (backend := self.backend(call, int(number), False)) is None or isinstance(schedule, str):
            return self.plain_backward(call, wanted, grad)
        if (flat := launches.for_schedule(whole, schedule)) is not whole:
            out, lse, grad = out.flatten(0, 1), lse.transpose(0, 1).flatten(1), grad.flatten(0, 1)
        return lse_only.backward(backend, schedule, flat, call.sinks, out, lse, grad)


class _BoundedOp(_AttentionOp):
    """It also keeps a copy of the bounds, since the caller may refill its own before the backward pass."""

    def empty_results(self, call: Any, wanted: Wanted) -> list[Tensor]:
        copies = [x.new_empty(x.shape, device="cpu") for x in call[5:7] if x is not None]
        return super().empty_results(call, wanted) + copies

    def forward(self, call: Any, route: int, wanted: Wanted) -> list[Tensor]:
        copies = [x.to("cpu", copy=True) for x in call[5:7] if x is not None]
        return super().forward(_with_bounds(call, copies), route, wanted) + copies

    def traced_backward(self, call: Any, route: int, wanted: Wanted, grad: Tensor, results: Any) -> Any:
        return super().traced_backward(_with_bounds(call, results[3:]), route, wanted, grad, results[:3])


def _with_bounds(call: BoundedCall, bounds: list[Tensor]) -> BoundedCall:
    return call._replace(cu_seqlens_q=bounds[0], cu_seqlens_k=bounds[-1]) if bounds else call


def _read_mask(positions: Tensor, keep: Tensor | None, documents: Tensor | None) -> Tensor:
    """Gives the values of all three, one after the other, on the CPU."""
    if devices.is_capturing(positions.device):
        return _fake_read_mask(positions, keep, documents).fill_(_NOT_READ)
    # A mask from outside the graph brings its own, which all the layers that are compiled one by one share.
    readback = getattr(positions, "readback", None) or Readback(positions, keep, documents)
    values = [part.ravel() for part in readback.values() if part is not None]
    return torch.from_numpy(np.concatenate(values, dtype=np.int64))


def _fake_read_mask(positions: Tensor, keep: Tensor | None, documents: Tensor | None) -> Tensor:
    size = sum(part.numel() for part in (positions, keep, documents) if part is not None)
    return positions.new_empty(size, dtype=torch.int64, device="cpu")


BOUNDED = _BoundedOp("attention", "attention", BoundedCall, BoundedCall.unfused)
MASKED = _AttentionOp("masked_attention", "attention", MaskedCall, MaskedCall.unfused)
_SCHEMA = "(Tensor positions, Tensor? keep, Tensor? documents) -> Tensor"
read_mask = custom_op.define("read_mask", _SCHEMA, _read_mask, _fake_read_mask, waits=True)

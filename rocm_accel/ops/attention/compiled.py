"""Attention as custom ops, which ``torch.compile`` keeps in its graphs without looking inside.

Schedules depend on tensor values, so they are made, and the back end is chosen, each time that an op runs.
Only the op that takes a table of ranges is known never to wait, and so may be part of a replayed graph.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rocm_accel.ops.attention import cu_seqlens, launches, lse_only, ranges, runner
from rocm_accel.ops.attention.bias import why_degenerate
from rocm_accel.ops.attention.call import AttentionCall, Uncut, Window
from rocm_accel.ops.attention.mask import UNREADABLE, Mask, schedule_of
from rocm_accel.ops.attention.masking import GivenMasking, Masking, uncut_schedule
from rocm_accel.ops.attention.readback import Readback
from rocm_accel.ops.attention.reference import reference_attention
from rocm_accel.ops.attention.schedules import Schedule, cached
from rocm_accel.ops.shared.precision import working_dtype
from rocm_accel.routing.backend import Wanted
from rocm_accel.routing.op import Baseline
from rocm_accel.running import as_stock, custom_op
from rocm_accel.system import devices

#: This stands for all values of a mask that could not be read, as during graph capture.
_NOT_READ = -(2**62)
_COMPILED_FOR_OURS = "the call was compiled for the triton back end, which has since declined it"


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
    softcap: float
    left: int | None
    right: int | None
    top_left: bool
    host: str
    baseline: int = int(Baseline.UNFUSED)

    def masking(self) -> Masking:
        window = Window(self.left, self.right)
        if self.bias is not None and (reason := why_degenerate(self.bias, window, self.top_left)):
            return GivenMasking(None, reason)
        return cu_seqlens.masking_of(_whole(self), self.cu_seqlens_q, self.cu_seqlens_k, self.top_left)

    def unfused(self) -> Tensor:
        masking = None if self.cu_seqlens_q is None else self.masking()
        return cu_seqlens.unfused(_whole(self), self.sinks, masking, self.top_left)


class RangedCall(NamedTuple):
    """A call for a back end that takes it uncut. Its window only names the kind of call."""

    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None
    sinks: Tensor | None
    ranges: Tensor
    scale: float
    softcap: float
    left: int | None
    right: int | None
    is_flat: bool
    host: str
    baseline: int

    def masking(self) -> Masking:
        lengths, window = (self.query.shape[1], self.key.shape[1]), Window(self.left, self.right)
        uncut = uncut_schedule(*lengths, window, Uncut(is_flat=self.is_flat))
        return GivenMasking(uncut, _COMPILED_FOR_OURS, self.ranges)

    def unfused(self) -> Tensor:
        if self.sinks is None and not self.softcap:
            mask = ranges.visible(self.ranges, self.query.shape[1])[:, None]
            return with_dense_mask(*self[:3], None, self.scale, mask)
        whole = _whole(self)._replace(uncut=Uncut(is_flat=self.is_flat), ranges=self.ranges)
        return cu_seqlens.unfused(whole, self.sinks, None, False)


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
    softcap: float
    left: int | None
    right: int | None
    host: str
    baseline: int

    def masking(self) -> Masking:
        return GivenMasking(None, self._schedule())

    def _schedule(self) -> Schedule | str:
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
    query: Tensor, key: Tensor, value: Tensor, sinks: Any, scale: float, mask: Tensor, softcap: float = 0.0
) -> Tensor:
    """With sinks or a soft cap, the mask must be additive."""
    if sinks is not None or softcap:
        whole = AttentionCall(query, key, value, scale, bias=mask, softcap=softcap)
        return reference_attention(whole, sinks, dtype=working_dtype(query.dtype))[0].to(query.dtype)
    key, value = (x.repeat_interleave(query.shape[2] // x.shape[2], dim=2) for x in (key, value))
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    sdpa = torch.nn.functional.scaled_dot_product_attention
    return as_stock.run(sdpa, query, key, value, mask, scale=scale).transpose(1, 2)


_Call = BoundedCall | RangedCall | MaskedCall


def _whole(call: _Call) -> AttentionCall:
    return AttentionCall(
        *call[:3], call.scale, Window(call.left, call.right), bias=call.bias, softcap=call.softcap
    )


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
        whole, masking, dtype = _whole(call), call.masking(), working_dtype(call.query.dtype)
        uncut, baseline = masking.uncut(), Baseline(call.baseline)
        schedule: Schedule | str | None = uncut
        if chosen := runner.find_uncut(call.host, whole, uncut, baseline):
            whole = whole._replace(ranges=masking.ranges())
            # A flat call only completes another, which has been counted.
            chosen.counter.calls += not (isinstance(call, RangedCall) and call.is_flat)
        else:
            chosen = runner.choose(call.host, whole, schedule := masking.cut(), baseline)
        if chosen.backend is None or not isinstance(schedule, Schedule):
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
        (out, lse, *number), whole = results, _whole(call)
        if (backend := self.backend(call, int(number[0]) if number else route, False)) is None:
            return self.plain_backward(call, wanted, grad)
        masking = call.masking()
        schedule: Schedule | str | None = masking.uncut()
        if backend.takes_uncut and schedule:
            whole = whole._replace(ranges=masking.ranges())
        else:
            schedule = masking.cut()
        if not isinstance(schedule, Schedule):
            return self.plain_backward(call, wanted, grad)
        if (flat := launches.for_schedule(whole, schedule)) is not whole:
            out, lse, grad = out.flatten(0, 1), lse.transpose(0, 1).flatten(1), grad.flatten(0, 1)
        return lse_only.backward(backend, schedule, flat, call.sinks, out, lse, grad)


class _BoundedOp(_AttentionOp):
    """It also keeps a copy of the bounds, since the caller may refill its own before the backward pass."""

    def empty_results(self, call: Any, wanted: Wanted) -> list[Tensor]:
        copies = [x.new_empty(x.shape) for x in call[5:7] if x is not None]
        return super().empty_results(call, wanted) + copies

    def forward(self, call: Any, route: int, wanted: Wanted) -> list[Tensor]:
        copies = [x.clone() for x in call[5:7] if x is not None]
        return super().forward(_with_bounds(call, copies), route, wanted) + copies

    def traced_backward(self, call: Any, route: int, wanted: Wanted, grad: Tensor, results: Any) -> Any:
        return super().traced_backward(_with_bounds(call, results[3:]), route, wanted, grad, results[:3])


class _RangedOp(_AttentionOp):
    """It keeps no number of its route, since a replayed graph cannot hand over a tensor on the CPU."""

    waits = False

    def empty_results(self, call: Any, wanted: Wanted) -> list[Tensor]:
        return super().empty_results(call, wanted)[:2]

    def forward(self, call: Any, route: int, wanted: Wanted) -> list[Tensor]:
        return super().forward(call, route, wanted)[:2]

    def backend(self, call: Any, route: int, is_forward: bool) -> Any:
        found = runner.find_uncut(call.host, _whole(call), call.masking().uncut(), Baseline(call.baseline))
        return found and found.backend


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


def _mask_ranges(*parts: Any) -> Tensor:
    *tensors, keys, left, right = parts
    return Mask(Window(left, right), *tensors).ranges(keys)


def _fake_mask_ranges(
    positions: Tensor, keep: Any, documents: Any, blocks: Any, keys: int, *_: Any
) -> Tensor:
    batched = [x for x in (keep, documents, None if blocks is None else blocks[0]) if x is not None]
    return positions.new_empty(
        batched[0].shape[0] if batched else 1, 4, positions.shape[0] + keys, dtype=torch.int32
    )


RANGED = _RangedOp("ranged_attention", "attention", RangedCall, RangedCall.unfused)
BOUNDED = _BoundedOp("attention", "attention", BoundedCall, BoundedCall.unfused)
MASKED = _AttentionOp("masked_attention", "attention", MaskedCall, MaskedCall.unfused)
_PARTS = "Tensor positions, Tensor? keep, Tensor? documents"
read_mask = custom_op.define("read_mask", f"({_PARTS}) -> Tensor", _read_mask, _fake_read_mask, waits=True)
_SCHEMA = f"({_PARTS}, Tensor? blocks, SymInt keys, SymInt? left, SymInt? right) -> Tensor"
mask_ranges = custom_op.define("mask_ranges", _SCHEMA, _mask_ranges, _fake_mask_ranges, waits=False)

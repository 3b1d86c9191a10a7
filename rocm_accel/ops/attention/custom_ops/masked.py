"""``rocm_accel::masked_attention``, and ``rocm_accel::read_mask``, which waits for the device for it."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rocm_accel.ops.attention.call import AttentionCall, Window
from rocm_accel.ops.attention.custom_ops import registration
from rocm_accel.ops.attention.mask import UNREADABLE, Mask, schedule_of
from rocm_accel.ops.attention.readback import Readback
from rocm_accel.ops.attention.reference import reference_attention
from rocm_accel.ops.attention.schedules import Schedule, cached
from rocm_accel.ops.shared.precision import working_dtype
from rocm_accel.routing.op import Baseline
from rocm_accel.system import devices

#: Stands for all values of a mask that could not be read, as during graph capture. No position is so low.
_NOT_READ = -(2**62)


def _read_mask(positions: Tensor, keep: Tensor | None, documents: Tensor | None) -> Tensor:
    """The values of all three, one after the other, on the CPU."""
    if devices.is_capturing(positions.device):
        return _fake_read_mask(positions, keep, documents).fill_(_NOT_READ)
    # A mask from outside the graph brings its own, which all the layers that are compiled one by one share.
    readback = getattr(positions, "readback", None) or Readback(positions, keep, documents)
    values = [part.ravel() for part in readback.values() if part is not None]
    return torch.from_numpy(np.concatenate(values, dtype=np.int64))


def _fake_read_mask(positions: Tensor, keep: Tensor | None, documents: Tensor | None) -> Tensor:
    size = sum(part.numel() for part in (positions, keep, documents) if part is not None)
    return positions.new_empty(size, dtype=torch.int64, device="cpu")


def _scheduler(
    whole: AttentionCall,
    left: int | None,
    right: int | None,
    positions: Tensor,
    keep: Tensor | None,
    documents: Tensor | None,
    on_cpu: Tensor,
    host: str,
    baseline: int,
) -> tuple[str, Baseline, Schedule | str, registration.Fallback]:
    mask = Mask(Window(left, right), positions, keep, documents)
    return (
        host,
        Baseline(baseline),
        _schedule(mask, whole.key.shape[1], on_cpu.numpy()),
        functools.partial(_sdpa, mask),
    )


def _schedule(mask: Mask, keys: int, values: NDArray[Any]) -> Schedule | str:
    device = mask.positions.device
    if values[0] == _NOT_READ or devices.is_capturing(device):
        return UNREADABLE
    shapes = tuple(None if part is None else part.shape for part in mask[1:])
    return cached(_schedule_of_bytes, device, values.tobytes(), shapes, keys, mask.window)


def _schedule_of_bytes(
    values: bytes, shapes: tuple[torch.Size | None, ...], keys: int, window: Window, device: torch.device
) -> Schedule | str:
    ends = np.cumsum([shape.numel() if shape else 0 for shape in shapes[:-1]])
    pieces = np.split(np.frombuffer(values, np.int64), ends)
    parts = [None if shape is None else x.reshape(shape) for x, shape in zip(pieces, shapes, strict=True)]
    return schedule_of(parts, keys, window, device)


def _sdpa(mask: Mask, whole: AttentionCall, sinks: Tensor | None) -> Tensor:
    """What the host would have run, for a mask that turns out to have no schedule or no back end."""
    query, seen = whole.query, mask.visible(whole.key.shape[1])
    if sinks is not None:
        bias = torch.zeros_like(seen, dtype=query.dtype).masked_fill(~seen, -torch.inf)
        dtype = working_dtype(query.dtype)
        return reference_attention(whole._replace(bias=bias), sinks, dtype=dtype)[0].to(query.dtype)
    key, value = (x.repeat_interleave(query.shape[2] // x.shape[2], dim=2) for x in (whole.key, whole.value))
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    out = torch.nn.functional.scaled_dot_product_attention(query, key, value, seen, scale=whole.scale)
    return out.transpose(1, 2)


_PARTS = "Tensor positions, Tensor? keep, Tensor? documents"
registration.LIBRARY.define(f"read_mask({_PARTS}) -> Tensor", tags=registration.TAGS)
registration.LIBRARY.impl("read_mask", _read_mask, "CompositeExplicitAutograd")
torch.library.register_fake("rocm_accel::read_mask", _fake_read_mask, lib=registration.LIBRARY)
registration.define(
    "masked_attention",
    f"SymInt? left, SymInt? right, {_PARTS}, Tensor on_cpu, str host, int baseline",
    _scheduler,
)

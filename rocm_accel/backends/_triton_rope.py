"""Our own RoPE kernel as a back end."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from .. import _device
from .._rope_call import RopeCall, RopeKind
from . import _triton_runtime
from ._base import RopeBackend
from ._limits import UP_TO_SINGLE, RopeLimits
from ._triton_rope_launch import Pointers, describe_launch, pointers_of

#: From here on a compiled kernel is called with the same arguments as its source.
_DIRECT_LAUNCH_TRITON = (3, 3)
_MAX_LAUNCHERS = 512
#: Tokens are counted in 32 bits, with room for a last partial tile. Addresses are not.
_MAX_TOKENS = 2**31 - 2**16


class TritonRope(RopeBackend):
    limits = RopeLimits(UP_TO_SINGLE)

    def __init__(self) -> None:
        self._launchers: dict[Hashable, Callable[[Pointers], None]] = {}

    def refusals(self, kind: RopeKind) -> list[str]:
        dtypes = (kind.dtype, kind.out_dtype, kind.table_dtype)
        return _triton_runtime.refusals(kind.device, dtypes) or self.limits.broken_by(kind)

    def objection(self, call: RopeCall) -> str | None:
        x = call.tensors[0]
        if x.numel() > _MAX_TOKENS and x.numel() // x.shape[-1] // call.kind().heads[0] > _MAX_TOKENS:
            return "2^31 tokens or more"
        return None

    def rotate(self, call: RopeCall) -> tuple[Tensor, ...]:
        results = tuple([call.new_result(tensor) for tensor in call.tensors])
        if call.form.image_width:
            for channels, half in call.image_halves():
                self._launch(
                    half,
                    tuple(y[..., channels] for y in results),
                    (channels.start, *map(Tensor.stride, results)),
                )
        else:
            self._launch(call, results, None)
        return results

    def _launch(self, call: RopeCall, results: tuple[Tensor, ...], placement: Hashable) -> None:
        """``placement`` tells apart results that are not simply ``new_result``'s."""
        x, y, cos, sin = call.tensors[0], call.tensors[-1], call.cos, call.sin
        pointers = pointers_of(call, results)
        device = x.get_device()
        # Triton's own look-up of the compiled kernel costs more than a small call's whole run time.
        key = (
            device,
            call.form,
            call.out_dtype,
            call.out_order,
            len(results),
            placement,
            *[
                None if t is None else (t.shape, t.stride(), t.dtype, t.data_ptr() & 15)
                for t in (x, y, cos, sin, call.cu_seqlens, call.offsets)
            ],
        )
        launcher = self._launchers.get(key)
        if launcher is not None and (device < 0 or device == torch.cuda.current_device()):
            launcher(pointers)
            return
        with torch.cuda.device(device):
            if launcher is None:
                if len(self._launchers) >= _MAX_LAUNCHERS:
                    self._launchers.clear()
                launcher = self._launchers[key] = _make_launcher(call, results, pointers)
            launcher(pointers)


def _make_launcher(
    call: RopeCall, results: tuple[Tensor, ...], example: Pointers
) -> Callable[[Pointers], None]:
    from ._triton_rope_kernel import rope_kernel

    device = results[0].device
    # The interpreter gets AMD's tiles, since nothing else runs them before a user does.
    launch = describe_launch(call, results, _wave_size(device), amd=_device.platform(device) != "cuda")
    grid = (launch.programs, 1, 1)
    arguments = [launch.arguments[name] for name in rope_kernel.arg_names[len(example) :]]
    if _triton_runtime.is_interpreted() or _triton_runtime.release() < _DIRECT_LAUNCH_TRITON:
        return lambda pointers: rope_kernel[grid](*pointers, *arguments, num_warps=launch.warps)
    run = rope_kernel.warmup(*example, *arguments, grid=grid, num_warps=launch.warps)[grid]
    # Given tensors, Triton would ask the driver about each address.
    return lambda pointers: run(*[None if t is None else t.data_ptr() for t in pointers], *arguments)


@functools.cache
def _wave_size(device: torch.device) -> int:
    if device.type != "cuda":
        return 64
    return getattr(torch.cuda.get_device_properties(device), "warp_size", 64)

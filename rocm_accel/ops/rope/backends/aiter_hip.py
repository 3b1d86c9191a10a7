"""AITER's HIP RoPE kernels. They assume much and check little, and a failed check aborts the process."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rocm_accel.libraries.aiter.hip import HipKernels
from rocm_accel.libraries.aiter.installation import Trait
from rocm_accel.libraries.binding import parameters_of
from rocm_accel.libraries.hazard import Hazard
from rocm_accel.ops.rope.backends import aiter_call
from rocm_accel.ops.rope.backends.base import RopeBackend
from rocm_accel.ops.rope.call import LAYOUT_AXES, RopeCall, RopeKind
from rocm_accel.ops.shared.precision import UP_TO_SINGLE
from rocm_accel.reporting.reasons import Reason, Unusable, no_gain, opt_in, unsupported
from rocm_accel.routing.backend import Forward, Limits, Wanted
from rocm_accel.routing.op import Baseline

_FLAGS = ("rotate_style", "reuse_freqs_front_part", "nope_first")
#: Each form has these parameters between the tensors and the flags.
_TABLES = {
    "rope": ("freqs",),
    "rope_2c": ("freqs",),
    "rope_cached": ("cos", "sin"),
    "rope_cached_2c": ("cos", "sin"),
    "rope_thd": ("cu_seqlens", "freqs"),
    "rope_2d": ("cos_h", "sin_h", "cos_w", "sin_w", "img_height", "img_width"),
}
#: These kernels launch a block for each token, so the batch is a 16-bit grid axis.
_GRID_BY_TOKEN = Trait(until=(0, 1, 12))
#: These kernels need a last stride of 1, count their 32-bit offsets in bytes, and widen with the call.
_VECTORISED = Trait(since=(0, 1, 12))
#: A thread takes several pairs only if that leaves this many threads for each compute unit.
_THREADS_TO_FILL = 4 * 64
_MI300X_COMPUTE_UNITS = 304
#: Up to this many heads in the smaller of two tensors, the kernel loads a head ahead.
_MOST_PREFETCHED_HEADS = 32
_MAX_GRID_BATCH = 65535
#: HIP counts a grid axis's threads in 32 bits, and a block has up to 512.
_MAX_GRID_TOKENS = 2**23 - 1


class AiterRope(RopeBackend):
    limits = Limits(UP_TO_SINGLE, aiter_call.LACKS)

    def __init__(self) -> None:
        self.kernels = HipKernels("aiter.ops.rope", built_as=("module_rope*fwd", "module_rope*bwd"))
        self._functions: dict[tuple[str, bool], Callable[..., Any]] = {}

    def refusals(self, kind: RopeKind, baseline: Baseline) -> list[Reason]:
        if reasons := self.kernels.refusals(kind.device) or self.limits.broken_by(kind):
            return reasons
        if kind.form.image_width and (kind.angles or kind.form.per_pair or kind.form.interleaved):
            return [unsupported("its 2D kernel takes only cos and sin for each channel, paired by halves")]
        if kind.packed:
            return [opt_in("checking packed bounds for it would wait for the device")]
        return self.kernels.why_not_built()

    def why_last(self, kind: RopeKind) -> Reason | None:
        return None if kind.form.scale == 1 else no_gain("scaling the tables for it takes further launches")

    def checks_values(self, call: RopeCall) -> bool:
        return call.cu_seqlens is not None

    def check_call(self, call: RopeCall) -> Reason | None:
        x = call.first
        if self.kernels.install.has(_GRID_BY_TOKEN):
            batch_axis, _, head_axis = LAYOUT_AXES[call.form.layout]
            batch = 1 if batch_axis is None else x.shape[batch_axis]
            batch = batch if call.cu_seqlens is None else call.cu_seqlens.shape[0] - 1
            if batch > _MAX_GRID_BATCH or x.numel() // (x.shape[head_axis] * x.shape[-1]) > _MAX_GRID_TOKENS:
                return unsupported("too many sequences or tokens for its launch grid")
        return aiter_call.check_call(call, self._offset_unit(x))

    def larger_trials(self, kind: RopeKind) -> list[tuple[int, tuple[int, ...]]]:
        if not self.kernels.install.has(_VECTORISED):
            return []
        units = _MI300X_COMPUTE_UNITS
        if kind.device.type == "cuda":
            units = torch.cuda.get_device_properties(kind.device).multi_processor_count
        # Beyond that limit, more heads would cost memory and reach no other code.
        many = len(kind.heads) == 2 and min(kind.heads) > _MOST_PREFETCHED_HEADS
        heads = (_MOST_PREFETCHED_HEADS + 1,) * 2 if many else (3, 2)[: len(kind.heads)]
        pairs, widths = kind.form.width // 2, (2, 4) if kind.form.interleaved else (2,)
        return [(-(-units * _THREADS_TO_FILL * n // pairs), heads) for n in widths if pairs % n == 0]

    def hazard(self, kind: RopeKind) -> Hazard:
        return self.kernels.hazard((_form_of_kind(kind), kind.dtype, kind.table_dtype))

    def prepare(self, kind: RopeKind) -> None:
        module, form = self.kernels.load(), _form_of_kind(kind)
        tensors = 4 if form.endswith("2c") else 2
        for backward, name in enumerate((f"{form}_fwd_impl", f"{form}_bwd_impl")):
            if (function := getattr(module, name, None)) is None:
                raise Unusable(f"{self.kernels.install} has no {name}", "install a supported version")
            parameters = parameters_of(function, name)
            matches = tuple(parameters or ())[tensors:] == (*_TABLES[form], *_FLAGS)
            if not matches and (parameters is not None or not self.kernels.install.is_known()):
                raise Unusable(f"{name} of {self.kernels.install} has another signature than we know")
            self._functions[form, bool(backward)] = function

    def bind_forward(self, call: RopeCall, wanted: Wanted) -> Forward:
        width = call.form.image_width
        form = _form_of_kind(call.kind())
        function = self._functions[form, call.form.transposed]
        flags = aiter_call.flags(call).values()

        def kernel(outputs: Sequence[Tensor], inputs: Sequence[Tensor], tables: Sequence[Tensor]) -> None:
            middle: Sequence[Tensor | int] = tables
            if width:
                height = inputs[0].shape[1] // width
                parts = (slice(height), slice(height, height + width))
                middle = [*(table[part].transpose(0, 1) for part in parts for table in tables), height, width]
            if form.endswith("2c"):
                function(*outputs, *inputs, *middle, *flags)
            else:
                for output, x in zip(outputs, inputs, strict=True):
                    function(output, x, *middle, *flags)

        return aiter_call.bind_kernel(
            call,
            kernel,
            unit_stride=self.kernels.install.has(_VECTORISED),
            offset_unit=self._offset_unit(call.first),
            fp32_tables=False,
        )

    def _offset_unit(self, x: Tensor) -> int:
        return x.element_size() if self.kernels.install.has(_VECTORISED) else 1


def _form_of_kind(kind: RopeKind) -> str:
    if kind.packed or kind.form.image_width:
        return "rope_thd" if kind.packed else "rope_2d"
    angles = aiter_call.passes_angles(kind.angles, kind.form)
    return "rope" + "_cached" * (not angles) + "_2c" * (len(kind.heads) == 2)

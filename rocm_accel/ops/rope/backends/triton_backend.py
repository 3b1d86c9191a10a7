"""Our own RoPE kernel as a back end."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from rocm_accel.libraries import triton_runtime
from rocm_accel.libraries.triton_runtime import Launcher
from rocm_accel.ops.rope.backends.base import RopeBackend
from rocm_accel.ops.rope.backends.triton_launch import describe_launch, pointers_of
from rocm_accel.ops.rope.call import RopeCall, RopeKind
from rocm_accel.ops.shared.precision import UP_TO_SINGLE
from rocm_accel.reporting.reasons import Reason, unsupported
from rocm_accel.routing.backend import Forward, Limits, Wanted
from rocm_accel.routing.op import Baseline
from rocm_accel.running.plain_gradients import on_tensors

#: Tokens are counted in 32 bits, with room for a last partial tile. Addresses are not.
_MAX_TOKENS = 2**31 - 2**16


class TritonRope(RopeBackend):
    limits = Limits(UP_TO_SINGLE)

    def refusals(self, kind: RopeKind, baseline: Baseline) -> list[Reason]:
        dtypes = (kind.dtype, kind.out_dtype, kind.table_dtype)
        return triton_runtime.refusals(kind.device, dtypes) or self.limits.broken_by(kind)

    def check_call(self, call: RopeCall) -> Reason | None:
        x = call.first
        if x.numel() > _MAX_TOKENS and x.numel() // x.shape[-1] // call.kind().heads[0] > _MAX_TOKENS:
            return unsupported("2^31 tokens or more")
        return None

    def bind_forward(self, call: RopeCall, wanted: Wanted) -> Forward:
        if call.form.image_width:
            return on_tensors(_bind_image(call), call, len(wanted))
        new_result = call.allocator()
        launch = _make_launcher(call, tuple(map(new_result, call.tensors())))

        def forward(first: Tensor, second: Tensor | None, *tables: Any) -> tuple[tuple[Tensor, ...]]:
            out = new_result(first)
            if second is None:
                launch((first, out, first, out, *tables))
                return ((out,),)
            launch((first, out, second, second_out := new_result(second), *tables))
            return ((out, second_out),)

        return forward


def _bind_image(example: RopeCall) -> Forward:
    """Each half of the heads takes a launch."""
    new_result, launchers = example.allocator(), {}

    def forward(call: RopeCall) -> tuple[tuple[Tensor, ...]]:
        results = tuple(map(new_result, call.tensors()))
        for channels, half in call.image_halves():
            parts = tuple(y[..., channels] for y in results)
            if channels.start not in launchers:
                launchers[channels.start] = _make_launcher(half, parts)
            launchers[channels.start](pointers_of(half, parts))
        return (results,)

    return forward


def _make_launcher(call: RopeCall, results: tuple[Tensor, ...]) -> Launcher:
    from rocm_accel.ops.rope.backends.triton_kernel import rope_kernel

    target = triton_runtime.target(results[0].device)
    launch = describe_launch(call, results, target.wave_size, target.is_amd)
    pointers = pointers_of(call, results)
    return triton_runtime.bind(rope_kernel, launch.programs, launch.warps, pointers, launch.arguments)

"""Our own RoPE kernel as a back end."""

from __future__ import annotations

from collections.abc import Hashable

from torch import Tensor

from rocm_accel.libraries import triton_runtime
from rocm_accel.libraries.triton_runtime import Launcher
from rocm_accel.ops.rope.backends.base import Repeat, RopeBackend
from rocm_accel.ops.rope.backends.triton_launch import describe_launch, pointers_of
from rocm_accel.ops.rope.call import RopeCall, RopeKind
from rocm_accel.ops.shared.precision import UP_TO_SINGLE
from rocm_accel.reporting.reasons import Reason, unsupported
from rocm_accel.routing.backend import Limits
from rocm_accel.routing.op import Baseline

_MAX_LAUNCHERS = 512
#: Tokens are counted in 32 bits, with room for a last partial tile. Addresses are not.
_MAX_TOKENS = 2**31 - 2**16


class TritonRope(RopeBackend):
    limits = Limits(UP_TO_SINGLE)

    def __init__(self) -> None:
        self._launchers: dict[Hashable, Launcher] = {}

    def refusals(self, kind: RopeKind, baseline: Baseline) -> list[Reason]:
        dtypes = (kind.dtype, kind.out_dtype, kind.table_dtype)
        return triton_runtime.refusals(kind.device, dtypes) or self.limits.broken_by(kind)

    def check_call(self, call: RopeCall) -> Reason | None:
        x = call.tensors[0]
        if x.numel() > _MAX_TOKENS and x.numel() // x.shape[-1] // call.kind().heads[0] > _MAX_TOKENS:
            return unsupported("2^31 tokens or more")
        return None

    def forward(self, call: RopeCall) -> tuple[Tensor, ...]:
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

    def repeater(self, call: RopeCall) -> Repeat | None:
        if call.form.image_width:
            return None
        new_result = call.allocator()
        launch = self._launcher(call, tuple(map(new_result, call.tensors)), None)

        def repeat(
            tensors: tuple[Tensor, ...],
            cos: Tensor,
            sin: Tensor | None,
            cu_seqlens: Tensor | None = None,
            offsets: Tensor | None = None,
        ) -> tuple[Tensor, ...]:
            results = tuple(map(new_result, tensors))
            launch((tensors[0], results[0], tensors[-1], results[-1], cos, sin, cu_seqlens, offsets))
            return results

        return repeat

    def _launch(self, call: RopeCall, results: tuple[Tensor, ...], placement: Hashable) -> None:
        self._launcher(call, results, placement)(pointers_of(call, results))

    def _launcher(self, call: RopeCall, results: tuple[Tensor, ...], placement: Hashable) -> Launcher:
        """``placement`` tells apart results that are not simply ``new_result``'s."""
        x, y, device = call.tensors[0], call.tensors[-1], results[0].get_device()
        # Triton's own look-up of the compiled kernel costs more than a small call's whole run time.
        key = (
            device,
            call.form,
            call.out_dtype,
            call.out_order,
            len(results),
            placement,
            *[
                None if t is None else (t.shape, t.stride(), t.dtype)
                for t in (x, y, call.cos, call.sin, call.cu_seqlens, call.offsets)
            ],
        )
        if (launcher := self._launchers.get(key)) is None:
            if len(self._launchers) >= _MAX_LAUNCHERS:
                self._launchers.clear()
            launcher = self._launchers[key] = _make_launcher(call, results)
        return launcher


def _make_launcher(call: RopeCall, results: tuple[Tensor, ...]) -> Launcher:
    from rocm_accel.ops.rope.backends.triton_kernel import rope_kernel

    target = triton_runtime.target(results[0].device)
    launch = describe_launch(call, results, target.wave_size, target.is_amd)
    pointers = pointers_of(call, results)
    return triton_runtime.bind(rope_kernel, launch.programs, launch.warps, pointers, launch.arguments)

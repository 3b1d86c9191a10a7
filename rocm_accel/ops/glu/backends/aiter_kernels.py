"""AITER's gated activations. They take the halves of one dense tensor, and never read its strides."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from rocm_accel.libraries.aiter.hip import HipKernels
from rocm_accel.libraries.aiter.installation import Trait
from rocm_accel.libraries.aiter.sources import Installed
from rocm_accel.libraries.binding import bind
from rocm_accel.ops.glu import OP
from rocm_accel.ops.glu.backends.own import GluBackend
from rocm_accel.ops.glu.call import GluCall, GluKind
from rocm_accel.ops.shared.precision import HALVES, UP_TO_SINGLE
from rocm_accel.ops.shared.rowwise_aiter import AiterHipBackend, AiterTritonBackend, RowOrder
from rocm_accel.reporting.reasons import Code, Reason
from rocm_accel.routing.backend import Forward, Limits, Wanted
from rocm_accel.routing.op import Baseline

_NO_TRITON_ACTIVATION = Trait(until=(0, 1, 15))


class AiterGlu(GluBackend, AiterHipBackend):
    # A thread writes up to 8 elements without looking for the row's end.
    limits = Limits(HALVES, OP.select("two tensors", "up first", "unaligned"))

    def __init__(self) -> None:
        self.kernels = HipKernels("aiter.ops.activation", built_as=("module_activation",))
        self._functions: dict[str, Callable[..., None]] = {}

    def prepare(self, kind: GluKind) -> None:
        activation = kind.form.activation
        self._functions[activation] = bind(self.kernels.load(), f"{activation}_and_mul", ("out", "input"))

    def bind_forward(self, call: GluCall, wanted: Wanted) -> Forward:
        order, width, function = RowOrder.of(call.gate), call.width(), self._functions[call.form.activation]

        def forward(halves: Tensor, _: None) -> tuple[Tensor]:
            rows = order.to_matrix(halves)
            out = rows.new_empty(len(rows), width)
            with torch.cuda.device(halves.get_device()):
                function(out=out, input=rows)
            return (order.from_matrix(out),)

        return forward


class AiterTritonGlu(GluBackend, AiterTritonBackend):
    limits = Limits(UP_TO_SINGLE, OP.select("two tensors", "up first", "gelu", "gelu_tanh"))

    def __init__(self) -> None:
        self.source = Installed("aiter.ops.triton.activation", having="fused_silu_mul")

    def refusals(self, kind: GluKind, baseline: Baseline) -> list[Reason]:
        if reasons := super().refusals(kind, baseline):
            return reasons
        too_old = Reason(Code.TOO_OLD, "this AITER has no such Triton kernel", "upgrade to 0.1.15 or later")
        return [too_old] if self.source.has(_NO_TRITON_ACTIVATION) else []

    def prepare(self, kind: GluKind) -> None:
        self._function = bind(self.source.load(), "fused_silu_mul", ("x",))

    def bind_forward(self, call: GluCall, wanted: Wanted) -> Forward:
        order = RowOrder.of(call.gate)

        def forward(halves: Tensor, _: None) -> tuple[Tensor]:
            with torch.cuda.device(halves.get_device()):
                return (order.from_matrix(self._function(x=order.to_matrix(halves))),)

        return forward

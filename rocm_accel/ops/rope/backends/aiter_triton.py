"""AITER's Triton RoPE kernels, installed or from the Hub.

The two-tensor kernel is never used: with equal head counts that are no power of two, it writes past
its output.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from rocm_accel.libraries.aiter.sources import Hub, Installed, Source
from rocm_accel.libraries.binding import bind
from rocm_accel.libraries.hazard import Hazard
from rocm_accel.ops.rope import OP
from rocm_accel.ops.rope.backends import aiter_call
from rocm_accel.ops.rope.backends.base import RopeBackend
from rocm_accel.ops.rope.call import LAYOUT_AXES, RopeCall, RopeKind
from rocm_accel.ops.shared.precision import UP_TO_SINGLE
from rocm_accel.reporting.reasons import Reason, unsupported
from rocm_accel.routing.backend import Forward, Limits, Wanted
from rocm_accel.routing.op import Baseline

_TABLES = {"_rope": ("freqs",), "_rope_cached": ("cos", "sin"), "_rope_thd": ("cu_seqlens", "freqs")}
_FIXED = {"inplace": False, "positions": None, "offsets": None, "transpose_output": False}
#: Blocks of 32 tokens lie along a grid axis of 16 bits.
_MAX_TOKENS = 32 * 65535


def installed() -> Source:
    return Installed("aiter.ops.triton.rope.rope", "aiter.ops.triton.rope", having="_rope_fwd")


class AiterTritonRope(RopeBackend):
    limits = Limits(
        UP_TO_SINGLE,
        aiter_call.LACKS
        | OP.select(
            "image",
            "a head size that is no power of two",
            # It guesses the width from the table's, and then reads past the table.
            "rotating other than all or half of a head",
        ),
    )
    source: Callable[[], Source] = staticmethod(installed)

    def __init__(self) -> None:
        self._source = self.source()
        self._functions: dict[tuple[str, bool], Callable[..., Any]] = {}

    def refusals(self, kind: RopeKind, baseline: Baseline) -> list[Reason]:
        return self._source.refusals(kind.device, (kind.dtype, kind.table_dtype)) or self.limits.broken_by(
            kind
        )

    def checks_values(self, call: RopeCall) -> bool:
        return call.cu_seqlens is not None

    def check_call(self, call: RopeCall) -> Reason | None:
        x = call.first
        if x.numel() // (x.shape[LAYOUT_AXES[call.form.layout][2]] * x.shape[-1]) > _MAX_TOKENS:
            return unsupported("too many tokens for its launch grid")
        return aiter_call.check_call(call, offset_unit=1)

    def hazard(self, kind: RopeKind) -> Hazard | None:
        return self._source.hazard()

    def prepare(self, kind: RopeKind) -> None:
        module, form = self._source.load(), _form(kind)
        passed = ("x", "out", *_TABLES[form], "rotate_style", "reuse_freqs_front_part", "nope_first")
        # The public wrappers allocate their own output, in a layout that would then need a copy.
        for backward, name in enumerate((f"{form}_fwd", f"{form}_bwd")):
            self._functions[form, bool(backward)] = bind(module, name, passed, **_FIXED)

    def bind_forward(self, call: RopeCall, wanted: Wanted) -> Forward:
        form = _form(call.kind())
        function, flags = self._functions[form, call.form.transposed], aiter_call.flags(call)

        def kernel(outputs: Sequence[Tensor], inputs: Sequence[Tensor], tables: Sequence[Tensor]) -> None:
            for output, x in zip(outputs, inputs, strict=True):
                function(x=x, out=output, **dict(zip(_TABLES[form], tables, strict=True)), **flags)

        # The kernels compute in their operands' dtype, so fp32 tables make the arithmetic fp32.
        return aiter_call.bind_kernel(call, kernel, unit_stride=False, offset_unit=1, fp32_tables=True)


class HubRope(AiterTritonRope):
    # transformers asks for version 3 from 5.27, so a cache that it filled has no other.
    source = staticmethod(lambda: Hub("aiter-rope", (3, 2), "rope", having="_rope_fwd"))


def _form(kind: RopeKind) -> str:
    angles = aiter_call.passes_angles(kind.angles, kind.form)
    return "_rope_thd" if kind.packed else "_rope" if angles else "_rope_cached"

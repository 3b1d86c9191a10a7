"""Kernel calls that are like an earlier one on our own kernel, and so are not translated or routed again.

A short call is bound by Python. Only the usual one is kept: no padding, bias or softmax offset, one launch.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

from torch import Tensor

from rocm_accel.adapters.signature import Arguments
from rocm_accel.adapters.transformer_engine.attention.kernel_call import KernelCall, packed_like
from rocm_accel.adapters.transformer_engine.attention.options import Masking
from rocm_accel.ops.attention.call import AttentionCall, AttentionResult
from rocm_accel.ops.attention.launches import Attend
from rocm_accel.ops.attention.runner import switches
from rocm_accel.routing.op import Baseline
from rocm_accel.routing.router import Route, RouteCache
from rocm_accel.running.binding import layouts

#: Translation reads these arguments, beside the tensors and the masking.
_OPTIONS = (
    *("attn_scale", "dropout", "bottom_right_diagonal", "return_max_logit"),
    *("qkv_layout", "o_format", "do_format", "dqkv_layout"),
)
_known = RouteCache(64)


class RepeatedCall(NamedTuple):
    route: Route
    attend: Attend
    #: These are the fields of its ``AttentionCall`` that follow the query, key and value.
    options: tuple[Any, ...]
    is_sequence_first: bool

    def forward(self, arguments: Arguments) -> tuple[Tensor, Tensor]:
        out, lse, _ = self.attend(self._call(arguments))
        return self._swapped(out).contiguous(), lse.unsqueeze(-1)

    def backward(self, arguments: Arguments, statistics: Tensor, layout: str) -> list[Any]:
        shape = *arguments["q"].shape[:-1], -1
        out, grad_out = (self._swapped(arguments[name].reshape(shape)) for name in ("o", "d_o"))
        result = AttentionResult(out, statistics.squeeze(-1))
        gradients = self.route.backend.backward(self._call(arguments), result, grad_out, False)
        return [*packed_like(layout, [*map(self._swapped, gradients[:3])]), None, None]

    def _call(self, arguments: Arguments) -> AttentionCall:
        return AttentionCall._make((*[self._swapped(arguments[name]) for name in "qkv"], *self.options))

    def _swapped(self, tensor: Tensor) -> Tensor:
        return tensor.transpose(0, 1) if self.is_sequence_first else tensor


def key_of(arguments: Arguments, masking: Masking, baseline: Baseline) -> Hashable:
    options = *map(arguments.get, _OPTIONS), arguments.get("page_table_k") is None
    return masking, baseline, switches(), options, *layouts((arguments["q"], arguments["k"], arguments["v"]))


def find(key: Hashable) -> RepeatedCall | None:
    return _known.get(key)


def learn(key: Hashable, route: Route, call: KernelCall) -> None:
    if route.is_stable and route.backend and route.backend.takes_uncut and (whole := call.as_one_launch()):
        _known.keep(key, RepeatedCall(route, route.backend.launcher(whole), whole[3:], call.format == "sbhd"))

"""AITER's RMSNorm kernels. They check neither the last stride nor the weight's dtype."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rocm_accel.libraries.aiter.hip import HipKernels
from rocm_accel.libraries.aiter.sources import Installed
from rocm_accel.libraries.binding import bind
from rocm_accel.ops.norm import OP
from rocm_accel.ops.norm.backends.own import NormBackend
from rocm_accel.ops.norm.call import NormCall, NormKind
from rocm_accel.ops.shared.precision import HALVES, UP_TO_SINGLE
from rocm_accel.ops.shared.rowwise_aiter import AiterHipBackend, AiterTritonBackend, RowOrder, dense
from rocm_accel.routing.backend import Backward, Forward, Limits, Wanted

#: The HIP kernel writes past a row of odd width, and the Triton one takes rows to be aligned.
_LACKS = ("no weight", "1 + weight", "mixed dtypes", "unaligned", "gate", "groups")
#: From 0.1.10, AITER has a kernel that takes several narrow rows at once.
_TILED, _PREFERS_TILED = "_rmsnorm_forward_large_m_small_n", "_should_use_large_m_small_n"
_ROWS_IN_TRAINING = 2**20


class AiterNorm(NormBackend, AiterHipBackend):
    limits = Limits(HALVES, OP.select(*_LACKS))

    def __init__(self) -> None:
        self.kernels = HipKernels("aiter.ops.rmsnorm", built_as=("module_rmsnorm*",))

    def prepare(self, kind: NormKind) -> None:
        passed = ("input", "weight", "epsilon", "use_model_sensitive_rmsnorm")
        self._forward = bind(self.kernels.load(), "rmsnorm2d_fwd", passed)

    def bind_forward(self, call: NormCall, wanted: Wanted) -> Forward:
        order, form = RowOrder.of(call.x), call.form
        options = {"epsilon": form.eps, "use_model_sensitive_rmsnorm": int(form.round_to is not None)}

        def forward(x: Tensor, weight: Tensor) -> tuple[Tensor]:
            with torch.cuda.device(x.get_device()):
                out = self._forward(input=order.to_matrix(x), weight=dense(weight), **options)
            return (order.from_matrix(out),)

        return forward


class AiterTritonNorm(NormBackend, AiterTritonBackend):
    limits = Limits(UP_TO_SINGLE, OP.select(*_LACKS, "cast first"))

    def __init__(self) -> None:
        paths = ("aiter.ops.triton.normalization.rmsnorm", "aiter.ops.triton.rmsnorm")
        self.source = Installed(*paths, having="_rmsnorm_forward")
        self._forwards: dict[int, Callable[..., Any]] = {}

    def prepare(self, kind: NormKind) -> None:
        module = self.source.load()
        # One kernel serves any number of rows, so that the one that training runs is the one that is vetted.
        if hasattr(module, _PREFERS_TILED) and getattr(module, _PREFERS_TILED)(_ROWS_IN_TRAINING, kind.width):
            self._forwards[kind.width] = bind(module, _TILED, ("x", "weight", "eps"), return_rsigma=True)
        else:
            self._forwards[kind.width] = bind(module, "_rmsnorm_forward", ("x", "weight", "epsilon"))
        self._backward = bind(module, "_rmsnorm_backward", ("dz", "x", "gamma", "rsigma"))

    def bind_forward(self, call: NormCall, wanted: Wanted) -> Forward:
        order, eps, function = RowOrder.of(call.x), call.form.eps, self._forwards[call.x.shape[-1]]

        def forward(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
            with torch.cuda.device(x.get_device()):
                out, scales = function(order.to_matrix(x), dense(weight), eps)
            # The scales take the input's shape, since offloading may bring it back in another order.
            return order.from_matrix(out), order.from_matrix(scales)

        return forward

    def bind_backward(self, call: NormCall, grads: Sequence[Any], wanted: Wanted) -> Backward:
        order = RowOrder.of(call.x)

        def backward(grad: Tensor, x: Tensor, weight: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
            dz, rows, rsigma = map(order.to_matrix, (grad, x, scales))
            with torch.cuda.device(x.get_device()):
                grad_x, grad_weight = self._backward(dz=dz, x=rows, gamma=dense(weight), rsigma=rsigma)
            return order.from_matrix(grad_x), grad_weight

        return backward

"""torch's own matrix products, which take the scale and the sum along where the dtypes agree."""

from __future__ import annotations

import torch
from torch import Tensor

from rocm_accel.ops.lora.backends.base import LoraBackend
from rocm_accel.ops.lora.call import LoraKind
from rocm_accel.ops.shared.precision import UP_TO_DOUBLE
from rocm_accel.reporting.reasons import Reason
from rocm_accel.routing.backend import Limits
from rocm_accel.routing.op import Baseline


class TorchLora(LoraBackend):
    limits = Limits(UP_TO_DOUBLE)
    is_aten = True

    def refusals(self, kind: LoraKind, baseline: Baseline) -> list[Reason]:
        return self.limits.broken_by(kind)

    def narrow(
        self,
        wide: Tensor,
        keep: Tensor | None,
        thin: Tensor,
        factor: float,
        precision: torch.dtype,
        by_column: bool = False,
    ) -> Tensor:
        wide, thin = (wide if keep is None else wide * keep).to(precision), thin.to(precision)
        pair = (thin.T, wide.T) if by_column else (wide, thin)
        product = torch.mm(*pair) if factor == 1 else torch.addmm(wide.new_zeros(()), *pair, alpha=factor)
        return product.T if by_column else product

    def widen(
        self,
        base: Tensor,
        low: Tensor,
        thin: Tensor,
        bias: Tensor | None,
        keep: Tensor | None,
        factor: float,
        precision: torch.dtype,
    ) -> Tensor:
        rows, low, thin = base.reshape(-1, base.shape[-1]), low.to(precision), thin.to(precision)
        if base.dtype is precision and bias is None and keep is None:
            total = torch.addmm(rows, low, thin, alpha=factor)
        else:
            update = low @ thin if bias is None else torch.addmm(bias.to(precision), low, thin)
            total = torch.add(rows, update if keep is None else update * keep, alpha=factor).to(base.dtype)
        # Autograd forbids edits of a view that a function returns.
        return total.view(base.shape).detach()

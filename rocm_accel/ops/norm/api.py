"""``rocm_accel.rms_norm``."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from rocm_accel.ops.norm.call import NormCall, NormForm
from rocm_accel.ops.norm.reference import reference_norm
from rocm_accel.ops.shared.arguments import as_flag, as_number, check_floats
from rocm_accel.ops.shared.rowwise import bind_rows
from rocm_accel.running.runner import PublicRunner

_runner = PublicRunner("norm", NormCall, reference_norm, bind=bind_rows)


def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    zero_centered: bool = False,
    cast_first: bool = False,
) -> Tensor:
    """RMSNorm over the last axis: ``weight * x / sqrt(mean(x^2) + eps)``, computed in fp32 or better.

    Args:
        x: A tensor of any shape and strides.
        weight: A vector as long as the last axis, in any float dtype.
        eps: Added to the mean square.
        zero_centered: Multiply by ``1 + weight``, as Gemma does.
        cast_first: Round to ``x``'s dtype before the weight is applied, as Llama does. The result then has
            the dtype of ``weight * x``.

    Returns:
        A new tensor of ``x``'s shape and, unless ``cast_first`` says otherwise, of its dtype.
    """
    check_floats("x", x)
    if not x.ndim:
        raise ValueError("x must have an axis to normalise, but it is a scalar")
    if not 0 <= (eps := as_number("eps", eps)) < math.inf:
        raise ValueError(f"eps must be finite and not negative, not {eps}")
    zero_centered, cast_first = as_flag("zero_centered", zero_centered), as_flag("cast_first", cast_first)
    out_dtype, round_to = x.dtype, None
    if weight is not None:
        check_floats("weight", weight, x.device)
        if weight.shape != x.shape[-1:]:
            raise ValueError(
                f"weight has shape {tuple(weight.shape)}, but x's rows have {x.shape[-1]} elements"
            )
        if cast_first:
            out_dtype = torch.promote_types(x.dtype, weight.dtype)
            round_to = x.dtype if x.element_size() == 2 else None
    elif zero_centered:
        raise ValueError("zero_centered needs a weight")
    return _runner.result(x, weight, NormForm(eps, out_dtype, zero_centered, round_to))

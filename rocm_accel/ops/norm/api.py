"""``rocm_accel.rms_norm``."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from rocm_accel.ops.norm.call import GATE_ACTIVATIONS, GatedNormCall, Gating, NormCall, NormForm
from rocm_accel.ops.norm.reference import reference_norm
from rocm_accel.ops.shared.arguments import as_flag, as_integer, as_number, check_choice, check_floats
from rocm_accel.ops.shared.rowwise import bind_rows
from rocm_accel.running.runner import PublicRunner

_runner = PublicRunner("norm", NormCall, reference_norm, bind=bind_rows)
_gated_runner = PublicRunner("norm", GatedNormCall, reference_norm, bind=bind_rows)


def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    zero_centered: bool = False,
    cast_first: bool = False,
    gate: Tensor | None = None,
    gate_activation: str = "silu",
    gate_first: bool = False,
    group_size: int | None = None,
) -> Tensor:
    """RMSNorm over the last axis: ``weight * x / sqrt(mean(x^2) + eps)``, computed in fp32 or better.

    Args:
        x: A tensor of any shape and strides.
        weight: A vector as long as the last axis, in any float dtype.
        eps: Added to the mean square.
        zero_centered: Multiply by ``1 + weight``, as Gemma does.
        cast_first: Round to ``x``'s dtype before the weight is applied, as Llama does. The result then has
            the dtype of ``weight * x``, unless a gate follows, as in Qwen3.5.
        gate: A tensor of ``x``'s shape, in any float dtype and strides. Its activation multiplies the result.
        gate_activation: ``"silu"``, or ``"sigmoid"`` as in Kimi Linear.
        gate_first: Multiply ``x`` by the activated gate before the norm instead, as Mamba 2 does.
        group_size: Take the mean over each run of this many channels. The weight still spans the whole axis.

    Returns:
        A new tensor of ``x``'s shape and, unless ``cast_first`` says otherwise, of its dtype.
    """
    check_floats("x", x)
    if not x.ndim:
        raise ValueError("x must have an axis to normalise, but it is a scalar")
    if not 0 <= (eps := as_number("eps", eps)) < math.inf:
        raise ValueError(f"eps must be finite and not negative, not {eps}")
    # The usual values skip their checks, which would show in the time of a small call.
    if not (type(zero_centered) is type(cast_first) is type(gate_first) is bool):
        zero_centered, cast_first = as_flag("zero_centered", zero_centered), as_flag("cast_first", cast_first)
        gate_first = as_flag("gate_first", gate_first)
    if gate_activation != "silu":
        check_choice("gate_activation", gate_activation, GATE_ACTIVATIONS)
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
    groups = 1 if group_size is None else _count_groups(x.shape[-1], group_size)
    if gate is None:
        return _runner.result(x, weight, NormForm(eps, out_dtype, zero_centered, round_to, groups))
    check_floats("gate", gate, x.device)
    if gate.shape != x.shape:
        raise ValueError(f"gate has shape {tuple(gate.shape)}, but x has shape {tuple(x.shape)}")
    if gate_first:
        gating = Gating(gate_activation, True, None)
    else:
        # What would have been the result meets the gate, so it is rounded as that result would be.
        gating = Gating(gate_activation, False, round_to if out_dtype == x.dtype else None)
        out_dtype = x.dtype
    form = NormForm(eps, out_dtype, zero_centered, round_to, groups, gating)
    return _gated_runner.result(x, weight, gate, form)


def _count_groups(width: int, group_size: int) -> int:
    if width % (group_size := as_integer("group_size", group_size, 1)):
        raise ValueError(f"group_size is {group_size}, which does not divide x's rows of {width} elements")
    return max(width // group_size, 1)

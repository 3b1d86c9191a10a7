"""``rocm_accel.glu``."""

from __future__ import annotations

from torch import Tensor

from rocm_accel.ops.glu.call import GluCall, GluForm
from rocm_accel.ops.glu.reference import ACTIVATIONS, reference_glu
from rocm_accel.ops.shared.arguments import check_choice, check_floats
from rocm_accel.ops.shared.rowwise import bind_rows
from rocm_accel.running.runner import PublicRunner

_runner = PublicRunner("glu", GluCall, reference_glu, bind=bind_rows)
_FORMS = {activation: GluForm(activation) for activation in ACTIVATIONS}


def glu(gate: Tensor, up: Tensor | None = None, *, activation: str = "silu") -> Tensor:
    """A gated activation, such as SwiGLU: ``activation(gate) * up``.

    Args:
        gate: A tensor of any shape and strides. Without ``up``, the first half of its last axis is the gate
            and the second half is ``up``.
        up: A tensor of the same shape and dtype.
        activation: ``"silu"``, ``"gelu"``, or ``"gelu_tanh"`` for GELU's approximation.

    Returns:
        A new tensor of ``up``'s shape and dtype.
    """
    check_floats("gate", gate)
    check_choice("activation", activation, ACTIVATIONS)
    if not gate.ndim:
        raise ValueError("gate must have at least one axis, but it is a scalar")
    if up is not None:
        check_floats("up", up, gate.device)
        if up.dtype != gate.dtype:
            raise TypeError(f"up is {up.dtype}, but gate is {gate.dtype}")
        if up.shape != gate.shape:
            raise ValueError(f"up has shape {tuple(up.shape)}, but gate has {tuple(gate.shape)}")
    elif gate.shape[-1] % 2:
        raise ValueError(
            f"without up, gate's last axis holds two halves, so it cannot be {gate.shape[-1]} long"
        )
    return _runner.result(gate, up, _FORMS[activation])

"""``rocm_accel.experts``."""

from __future__ import annotations

import torch
from torch import Tensor

from rocm_accel.ops.experts import compiled, runner
from rocm_accel.ops.experts.activation import FUNCTIONS, IDENTITY, Activation, Function
from rocm_accel.ops.experts.call import ExpertsCall
from rocm_accel.ops.experts.reference import reference_experts
from rocm_accel.ops.shared.arguments import as_flag, as_number, check_floats
from rocm_accel.registry import DIRECT
from rocm_accel.routing import router
from rocm_accel.running.interception import why_intercepted
from rocm_accel.system import devices


def experts(
    x: Tensor,
    expert_index: Tensor,
    routing_weights: Tensor,
    up_weight: Tensor,
    down_weight: Tensor,
    *,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: str | Function = "silu",
    interleaved: bool = False,
    limit: float | None = None,
    alpha: float = 1.0,
    up_offset: float = 0.0,
) -> Tensor:
    """Send each token through the experts that a router chose for it, and sum their weighted outputs.

    For each token and each of its choices ``e``, the result gains this times the routing weight::

        gate, up = linear(x, up_weight[e], up_bias[e]).chunk(2, -1)
        linear(activation(gate) * up, down_weight[e], down_bias[e])

    Products run in the weights' dtype, or in autocast's. The result has the shape and dtype of ``x``.

    Args:
        x: ``[tokens, width]``.
        expert_index: ``[tokens, top_k]`` integers. An index outside the experts is skipped.
        routing_weights: ``[tokens, top_k]``.
        up_weight: ``[experts, 2 * intermediate, width]``, or ``[experts, intermediate, width]`` for experts
            without a gate. For weights that are stored transposed, pass ``weight.mT``.
        down_weight: ``[experts, width, intermediate]``.
        up_bias, down_bias: ``[experts, outputs]``.
        activation: ``"silu"``, ``"gelu"``, ``"gelu_tanh"``, ``"relu"``, ``"relu2"`` or ``"identity"``. Or a
            function from rows of the whole up projection to rows of the intermediate size.
        interleaved: Gate and up channels alternate.
        limit: Clamp the gate from above, and ``up`` from both sides, before anything else.
        alpha: Makes SiLU ``gate * sigmoid(alpha * gate)``.
        up_offset: Added to ``up``. gpt-oss has ``interleaved=True, limit=7, alpha=1.702, up_offset=1``.
    """
    parameters = up_weight, down_weight, up_bias, down_bias
    _check_tensors(ExpertsCall(x, expert_index, routing_weights, *parameters, IDENTITY))
    limit = None if limit is None else as_number("limit", limit)
    options = (
        as_flag("interleaved", interleaved),
        limit,
        as_number("alpha", alpha),
        as_number("up_offset", up_offset),
    )
    function = _activation(activation, up_weight.shape[1] != down_weight.shape[2], options)
    dtype = up_weight.dtype
    if dtype != torch.float64 and devices.is_autocasting(x.device):
        dtype = torch.get_autocast_dtype(x.device.type)
    up_bias, down_bias = (None if bias is None else bias.to(dtype) for bias in (up_bias, down_bias))
    parameters = up_weight.to(dtype), down_weight.to(dtype), up_bias, down_bias
    call = ExpertsCall(x.to(dtype), expert_index, routing_weights, *parameters, function)
    return _run(call).to(x.dtype)


def _run(call: ExpertsCall) -> Tensor:
    if call.x.is_meta:
        return reference_experts(call, static_shapes=True)
    if torch.compiler.is_compiling():
        out = compiled.run(DIRECT, call)
        return reference_experts(call, static_shapes=True) if out is None else out
    if reason := why_intercepted(call[:-1]):
        router.leave_or_raise(DIRECT, "experts", reason)
        return reference_experts(call, static_shapes=True)
    result = runner.run(DIRECT, call)
    return result if isinstance(result, Tensor) else reference_experts(call)


def _check_tensors(call: ExpertsCall) -> None:
    for name in ("x", "routing_weights", "up_weight", "down_weight", "up_bias", "down_bias"):
        if (tensor := getattr(call, name)) is not None or not name.endswith("bias"):
            check_floats(name, tensor)
    if not isinstance(call.expert_index, Tensor):
        raise TypeError(f"expert_index must be a tensor, not {type(call.expert_index).__name__}")
    if fault := call.why_malformed():
        raise ValueError(fault)


def _activation(
    activation: str | Function,
    gated: bool,
    options: tuple[bool, float | None, float, float],
) -> Activation | Function:
    interleaved, limit, alpha, up_offset = options
    shapes_the_gate = interleaved or limit is not None or up_offset != 0
    if callable(activation):
        if shapes_the_gate or alpha != 1:
            raise ValueError("interleaved, limit, alpha and up_offset need a named activation")
        return activation
    if not isinstance(activation, str) or activation not in FUNCTIONS:
        raise ValueError(
            f"activation must be a function or one of {', '.join(FUNCTIONS)}, not {activation!r}"
        )
    if shapes_the_gate and not gated:
        raise ValueError("interleaved, limit and up_offset need a gate, but up_weight has no rows for one")
    if alpha != 1 and activation != "silu":
        raise ValueError(f"alpha belongs to silu, not to {activation}")
    for name, value in (("limit", limit), ("alpha", alpha)):
        if value is not None and not value > 0:
            raise ValueError(f"{name} must be positive, not {value}")
    return Activation(activation, gated, *options)

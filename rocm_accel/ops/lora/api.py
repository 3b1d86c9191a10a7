"""``rocm_accel.lora_linear``."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from rocm_accel.ops.lora import runner
from rocm_accel.ops.lora.call import LoraCall, LoraForm
from rocm_accel.ops.lora.reference import reference_lora
from rocm_accel.ops.shared.arguments import as_number, check_floats
from rocm_accel.running.interception import why_intercepted
from rocm_accel.running.runner import PublicRunner
from rocm_accel.system import devices

_runner = PublicRunner("lora", LoraCall, reference_lora, bind=runner.bind)


def lora_linear(
    x: Tensor,
    weight: Tensor,
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    *,
    scale: float = 1.0,
    dropout: float = 0.0,
) -> Tensor:
    """A linear layer with a low-rank adapter: ``linear(x, weight, bias) + scale * dropout(x) @ a.T @ b.T``.

    Args:
        x: ``[..., inputs]``, with any strides.
        weight: ``[outputs, inputs]``, of the same dtype. Autocast applies, as it does for ``linear``.
        a: ``[rank, inputs]``. It may be fp32 where ``x`` is not, and its products are then as precise.
        b: ``[outputs, rank]``, of ``a``'s dtype.
        bias: ``[outputs]``, of ``weight``'s dtype.
        scale: The adapter's factor, such as ``alpha / rank``.
        dropout: The probability that the adapter does not see an element of ``x``. Pass 0 in evaluation.

    Returns:
        ``[..., outputs]``, in the dtype that ``linear`` gives.
    """
    check_floats("x", x)
    for name, tensor in (("weight", weight), ("a", a), ("b", b), *[("bias", bias)] * (bias is not None)):
        check_floats(name, tensor, x.device)
    _check_shapes(x, weight, a, b, bias)
    is_cast = devices.is_autocasting(x.device) and torch.float64 not in (x.dtype, weight.dtype, a.dtype)
    for name, tensor in (("weight", weight), ("bias", bias)):
        if tensor is not None and tensor.dtype != x.dtype and not is_cast:
            raise TypeError(f"{name} is {tensor.dtype}, but x is {x.dtype}")
    if b.dtype != a.dtype:
        raise TypeError(f"b is {b.dtype}, but a is {a.dtype}")
    if not -math.inf < (scale := as_number("scale", scale)) < math.inf:
        raise ValueError(f"scale must be finite, not {scale}")
    if not 0 <= (dropout := as_number("dropout", dropout)) < 1:
        raise ValueError(f"dropout must be at least 0 and less than 1, not {dropout}")

    cast = torch.get_autocast_dtype(x.device.type) if is_cast else None
    fields = x, a, b, None, None, scale, dropout, LoraForm(cast or a.dtype, cast or x.dtype, a.dtype)
    # The base layer's tensors decide what type its result has, and a kernel has to read that.
    is_plain = torch.compiler.is_compiling() or not why_intercepted((weight, bias)) or why_intercepted((x,))
    x, add_adapter = _runner.result(*fields) if is_plain else reference_lora(LoraCall(*fields))
    return add_adapter(F.linear(x, weight, bias))


def _check_shapes(x: Tensor, weight: Tensor, a: Tensor, b: Tensor, bias: Tensor | None) -> None:
    if weight.ndim != 2 or x.shape[-1:] != weight.shape[1:]:
        raise ValueError(f"weight of shape {tuple(weight.shape)} does not fit x of shape {tuple(x.shape)}")
    outputs, inputs = weight.shape
    if a.ndim != 2 or a.shape[1] != inputs:
        raise ValueError(f"a must be [rank, {inputs}], not of shape {tuple(a.shape)}")
    if b.shape != (outputs, a.shape[0]):
        raise ValueError(f"b must be [{outputs}, {a.shape[0]}], not of shape {tuple(b.shape)}")
    if bias is not None and bias.shape != (outputs,):
        raise ValueError(f"bias must be [{outputs}], not of shape {tuple(bias.shape)}")

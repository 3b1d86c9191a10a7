"""``rocm_accel.causal_conv``."""

from __future__ import annotations

import torch
from torch import Tensor

from rocm_accel.ops.conv.call import ACTIVATIONS, ConvCall, ConvForm, comparable
from rocm_accel.ops.conv.reference import reference_conv
from rocm_accel.ops.shared.arguments import as_integer, check_floats
from rocm_accel.running.runner import PublicRunner

_runner = PublicRunner("conv", ConvCall, reference_conv)


def causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    dilation: int = 1,
    documents: Tensor | None = None,
    state: Tensor | None = None,
) -> Tensor:
    """A causal convolution of each channel by itself, with a bias and an activation, in fp32 or better.

    Args:
        x: ``[batch, channels, length]``, with any strides. A transposed projection is the fastest.
        weight: ``[channels, taps]``. The last tap meets the current token.
        bias: ``[channels]``.
        activation: ``"silu"`` or None.
        dilation: The number of tokens from one tap to the next.
        documents: ``[batch, length]`` integers that number each token's document. No tap reads across a
            change of the number.
        state: ``[batch, channels, taps - 1 or more]``, the inputs before ``x``, for a step of generation.
            ``x`` then has one token, which is shifted into ``state`` in place. There are no gradients.

    Returns:
        A new tensor of ``x``'s shape and dtype.
    """
    check_floats("x", x)
    check_floats("weight", weight, x.device)
    for name, tensor in (("bias", bias), ("state", state)):
        if tensor is not None:
            check_floats(name, tensor, x.device)
    if documents is not None:
        if not isinstance(documents, Tensor) or documents.dtype not in (torch.int32, torch.int64):
            found = documents.dtype if isinstance(documents, Tensor) else type(documents).__name__
            raise TypeError(f"documents must be an int32 or int64 tensor, not {found}")
        if documents.device != x.device:
            raise ValueError(f"documents is on {documents.device}, but the other tensors are on {x.device}")
    if not isinstance(activation, str | None) or activation not in ACTIVATIONS:
        raise ValueError(f'activation must be "silu" or None, not {activation!r}')
    form = ConvForm(activation, as_integer("dilation", dilation, least=1))
    call = ConvCall(x, weight, bias, documents, state, form)
    if misfit := call.misfit():
        raise ValueError(misfit)
    if state is not None and call.needs_gradients():
        raise ValueError("a call with a state has no gradients: make it under torch.no_grad()")
    return _runner.result(x, weight, bias, comparable(documents, form), state, form)

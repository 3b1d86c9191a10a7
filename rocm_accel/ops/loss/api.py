"""``rocm_accel.linear_cross_entropy``."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from rocm_accel.ops.loss import compiled, runner
from rocm_accel.ops.loss.call import REDUCTIONS, LossCall
from rocm_accel.ops.loss.reference import reference_loss
from rocm_accel.ops.shared.arguments import as_integer, as_number, check_floats
from rocm_accel.ops.shared.precision import autocast
from rocm_accel.running.runner import PublicRunner

_runner = PublicRunner(
    "loss", LossCall, reference_loss, compiled.run, bind=runner.bind, baseline=runner.baseline_of
)


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    scale: float = 1.0,
    softcap: float | None = None,
) -> Tensor:
    """``cross_entropy(scale * linear(hidden, weight, bias), labels)``, without holding all the logits.

    Args:
        hidden: ``[..., width]``, with any strides.
        weight: ``[vocabulary, width]``, of the same dtype. Autocast casts both, as it does for ``linear``.
        labels: ``[...]``, the class of each token. They are not shifted.
        bias: ``[vocabulary]``.
        ignore_index: The label of tokens that do not count. No logits are computed for them.
        reduction: ``"mean"`` over the tokens that count, ``"sum"``, or ``"none"``.
        scale: A factor for the logits.
        softcap: Replace the scaled logits ``z`` by ``softcap * tanh(z / softcap)``.

    Returns:
        The loss in fp32, or in float64 for such inputs: a scalar, or with ``"none"`` of the labels' shape.
    """
    check_floats("hidden", hidden)
    check_floats("weight", weight, hidden.device)
    if bias is not None:
        check_floats("bias", bias, hidden.device)
    _check_shapes(hidden, weight, labels, bias)
    hidden, weight, bias = autocast(hidden, weight, bias)
    for name, tensor in (("weight", weight), ("bias", bias)):
        if tensor is not None and tensor.dtype != hidden.dtype:
            raise TypeError(f"{name} is {tensor.dtype}, but hidden is {hidden.dtype}")
    if reduction not in REDUCTIONS:
        raise ValueError(f"reduction must be one of {', '.join(REDUCTIONS)}, not {reduction!r}")
    ignore_index, scale = as_integer("ignore_index", ignore_index, -(2**63)), as_number("scale", scale)
    if not -math.inf < scale < math.inf:
        raise ValueError(f"scale must be finite, not {scale}")
    if softcap is not None and not 0 < (softcap := as_number("softcap", softcap)) < math.inf:
        raise ValueError(f"softcap must be positive and finite, or None, not {softcap}")

    rows, flat_labels = hidden.reshape(labels.numel(), hidden.shape[-1]), labels.reshape(-1).long()
    loss = _runner.result(rows, weight, bias, None, flat_labels, ignore_index, reduction, scale, softcap)
    return loss.view(labels.shape) if reduction == "none" else loss


def _check_shapes(hidden: Tensor, weight: Tensor, labels: object, bias: Tensor | None) -> None:
    if not isinstance(labels, Tensor) or labels.dtype not in (torch.int32, torch.int64):
        found = labels.dtype if isinstance(labels, Tensor) else type(labels).__name__
        raise TypeError(f"labels must be an int32 or int64 tensor, not {found}")
    if labels.device != hidden.device:
        raise ValueError(f"labels is on {labels.device}, but the other tensors are on {hidden.device}")
    if weight.ndim != 2 or not weight.shape[0]:
        raise ValueError(f"weight must be [vocabulary, width], not of shape {tuple(weight.shape)}")
    if hidden.shape[-1:] != weight.shape[1:]:
        raise ValueError(
            f"hidden has shape {tuple(hidden.shape)}, but weight {tuple(weight.shape)} takes a width of "
            f"{weight.shape[1]}"
        )
    if labels.shape != hidden.shape[:-1]:
        raise ValueError(
            f"labels has shape {tuple(labels.shape)}, but hidden has tokens {tuple(hidden.shape[:-1])}"
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"bias has shape {tuple(bias.shape)}, but the vocabulary is {weight.shape[0]}")

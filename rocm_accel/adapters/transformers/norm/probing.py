"""Finding out what a norm module computes by running it.

Classes with one name differ in where they round, in whether they add 1 to the weight, and in their result's
dtype. Some that are called RMSNorm are none.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rocm_accel.adapters.module_probing import Unrecognized, isolated_forward
from rocm_accel.ops.norm.call import NormCall, NormForm
from rocm_accel.ops.norm.reference import reference_norm

#: So small that its square vanishes beside any epsilon.
_TINY = 2.0**-40
#: A sum in another order flips a few roundings. Rounding at another step flips a quarter of them.
_MOST_FLIPPED = 0.02
#: Of the rows. Large ones show a clamp or an overflow, and small ones show where epsilon is added.
_SCALES = (1.0, 1.0, 30.0, 500.0, 0.02, 0.001)
_NOT_A_NORM = "computes no RMSNorm that we know"


class Behaviour(NamedTuple):
    form: NormForm
    uses_weight: bool


def probe(
    forward: Callable[..., Any], module: nn.Module, like: Tensor, real_weight: Tensor | None
) -> Behaviour:
    """For inputs of ``like``'s rank, width, dtype and device."""
    generator, width = torch.Generator("cpu").manual_seed(0), like.shape[-1]
    # Several rows along two axes, to show a norm over more than the last axis.
    shape = (*[1] * like.ndim, 2, len(_SCALES), width)[-like.ndim :]

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32)

    def run(x: Tensor, weight: Tensor | None) -> Tensor:
        result = isolated_forward(forward, module, {} if weight is None else {"weight": weight}, x)
        if not isinstance(result, Tensor) or result.shape != x.shape:
            raise Unrecognized(_NOT_A_NORM)
        return result

    if real_weight is not None and (real_weight.shape, real_weight.device) != ((width,), like.device):
        raise Unrecognized("has a weight that is not a vector of its input's width, on its input's device")
    ones = torch.ones(shape, dtype=torch.float32, device=like.device)
    eps = _measure_eps(lambda x: run(x, None if real_weight is None else ones.new_ones(width)), ones)

    # The mean shows centring, and the outlier shows a clamp after the division.
    values = random(*shape) + 0.5
    values[..., 0] *= 20
    scales = values.new_tensor(_SCALES)[:, None] if like.ndim > 1 else 1
    x = (values * scales).to(like.device, like.dtype).requires_grad_()
    weight = None
    if real_weight is not None:
        # Adding 1 to a weight near 1/256 in bf16 loses it, which shows the dtype of that sum.
        weights = random(width) * values.new_tensor([4, 1 / 256]).repeat(width)[:width]
        weight = weights.to(like.device, real_weight.dtype).requires_grad_()
    result = run(x, weight)

    eps_of_dtypes = max(torch.finfo(t.dtype).eps for t in (x, result, weight) if t is not None)
    for call in _candidates(x, weight, eps, result.dtype):
        if _agree(result, expected := reference_norm(call), eps_of_dtypes):
            inputs = [x] if call.weight is None else [x, call.weight]
            # Small, since the smallest rows multiply it by thousands, and fp16 would overflow.
            grad = random(*shape).to(result) / 16
            _compare_gradients(result, expected, inputs, grad, eps_of_dtypes)
            return Behaviour(call.form, call.weight is not None)
    raise Unrecognized(_NOT_A_NORM)


def _measure_eps(run: Callable[[Tensor], Tensor], ones: Tensor) -> float:
    """No attribute is trusted to hold it. A tiny row is divided by its root, and a huge row is not."""
    ratio = (run(ones * 2.0**20).double() / run(ones * _TINY).double()).flatten()[0].item()
    eps = (ratio**2 - 1) * _TINY**2
    if not -1e-20 < eps < 1:
        raise Unrecognized(_NOT_A_NORM)
    # The last digits are rounding errors.
    return float(f"{eps:.5e}") if eps > 1e-20 else 0.0


def _candidates(x: Tensor, weight: Tensor | None, eps: float, out_dtype: torch.dtype) -> list[NormCall]:
    unweighted = NormCall(x, None, NormForm(eps, out_dtype))
    if weight is None:
        return [unweighted]
    halves = [dtype for dtype in dict.fromkeys((x.dtype, weight.dtype)) if dtype.itemsize == 2]
    forms = [NormForm(eps, out_dtype, *rest) for rest in product((False, True), (*halves, None))]
    return [*(NormCall(x, weight, form) for form in forms), unweighted]


def _agree(actual: Tensor, expected: Tensor, eps: float) -> bool:
    error, size = (actual.detach().double() - expected.detach()).abs(), expected.detach().abs().double()
    is_close = (error <= (2 * eps + 1e-5) * size + 1e-7).all()
    return bool(is_close & ((error > 1e-5 * size).double().mean() <= _MOST_FLIPPED))


def _compare_gradients(
    actual: Tensor, expected: Tensor, inputs: list[Tensor], grad: Tensor, eps: float
) -> None:
    if not actual.requires_grad:
        raise Unrecognized("passes no gradient back")
    found = torch.autograd.grad(actual, inputs, grad, materialize_grads=True)
    for host, ours in zip(found, torch.autograd.grad(expected, inputs, grad), strict=True):
        if not (host.double() - ours).norm() <= (8 * eps + 1e-4) * ours.double().norm():
            raise Unrecognized("has another gradient than its formula's")

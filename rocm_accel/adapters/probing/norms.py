"""Which RMSNorm a module computes.

Classes with one name differ in where they round, in whether they add 1 to the weight, and in their result's
dtype. Some that are called RMSNorm are none.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rocm_accel.adapters.probing.observation import Observation, Unrecognized, Values, isolated
from rocm_accel.ops.norm.call import NormCall, NormForm
from rocm_accel.ops.norm.reference import reference_norm

#: The square of this vanishes beside any epsilon.
_TINY = 2.0**-40
#: A sum in another order flips a few roundings. Rounding at another step flips a quarter of them.
_MOST_FLIPPED = 0.02
#: Small rows show where epsilon is added.
_SCALES = (1.0, 1.0, 30.0, 500.0, 0.02, 0.001)
_NOT_A_NORM = "computes no RMSNorm that we know"


class Behaviour(NamedTuple):
    form: NormForm
    uses_weight: bool

    def apply(self, x: Tensor, weight: Tensor | None = None) -> Tensor:
        return reference_norm(NormCall(x, weight if self.uses_weight else None, self.form))


def recognise(
    forward: Callable[..., Any], module: nn.Module, like: Tensor, real_weight: Tensor | None
) -> Behaviour:
    """Probes inputs of ``like``'s rank, width, dtype and device."""

    def run(x: Tensor, weight: Tensor | None = None) -> Any:
        return isolated(forward, module, {} if weight is None else {"weight": weight}, x)

    values, width = Values(like.device), like.shape[-1] if like.ndim else 0
    x = values.rows(like.ndim, width, _SCALES)
    # The mean shows centring, and the outlier shows a clamp after the division.
    x += x.new_tensor(_SCALES)[:, None] / 2
    x[..., 0] *= 20
    inputs = [x.to(like.dtype)]
    if real_weight is not None:
        if (real_weight.shape, real_weight.device) != ((width,), like.device):
            raise Unrecognized("has a weight that is not a vector of its input's width, on its device")
        # Adding 1 to a weight near 1/256 in bf16 loses it, which shows the dtype of that sum.
        weight = values.normal(width) * x.new_tensor([4, 1 / 256]).repeat(width)[:width]
        inputs.append(weight.to(real_weight.dtype))
    host = Observation(run, *inputs)
    eps = _measure_eps(run, *(torch.ones_like(x, dtype=torch.float32) for x in inputs))
    for candidate in _candidates(NormForm(eps, host.results[0].dtype), *inputs):
        if host.is_matched_by(candidate.apply, functools.partial(_round_alike, host.eps)):
            return candidate
    raise Unrecognized(_NOT_A_NORM)


def _measure_eps(run: Callable[..., Tensor], ones: Tensor, *weight: Tensor) -> float:
    """No attribute is trusted to hold it. A tiny row is divided by its root, and a huge row is not."""
    huge, tiny = (Observation(run, ones * size, *weight).results[0].double() for size in (2.0**20, _TINY))
    eps = ((huge / tiny).flatten()[0].item() ** 2 - 1) * _TINY**2
    if not -1e-20 < eps < 1:
        raise Unrecognized(_NOT_A_NORM)
    if eps <= 1e-20 and Observation(run, ones * 0, *weight).results[0].isfinite().any():
        raise Unrecognized("has an epsilon that is too small to measure")
    # The last digits are rounding errors.
    return float(f"{eps:.5e}") if eps > 1e-20 else 0.0


def _candidates(form: NormForm, x: Tensor, weight: Tensor | None = None) -> Iterator[Behaviour]:
    if weight is not None:
        halves = [dtype for dtype in dict.fromkeys((x.dtype, weight.dtype)) if dtype.itemsize == 2]
        for zero_centered, round_to in product((False, True), (*halves, None)):
            yield Behaviour(form._replace(zero_centered=zero_centered, round_to=round_to), True)
    yield Behaviour(form, False)


def _round_alike(eps: float, host: Tensor, ours: Tensor) -> bool:
    error, size = (host - ours).abs(), ours.abs()
    is_close = (error <= (2 * eps + 1e-5) * size + 1e-7).all()
    return bool(is_close & ((error > 1e-5 * size).double().mean() <= _MOST_FLIPPED))

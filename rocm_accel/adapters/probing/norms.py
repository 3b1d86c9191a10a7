"""Which RMSNorm a module computes.

Classes with one name differ in where they round, in whether they add 1 to the weight, and in their result's
dtype. Gated ones also differ in their activation, and in whether it comes before the norm. Some that are
called RMSNorm are none.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rocm_accel.adapters.probing.observation import Observation, Unrecognized, Values, isolated
from rocm_accel.ops.norm.call import GATE_ACTIVATIONS, Gating, NormForm, norm_call
from rocm_accel.ops.norm.reference import activate, reference_norm

#: The square of the first vanishes beside any epsilon, and any epsilon beside that of the second.
_TINY, _HUGE = 2.0**-40, 2.0**20
#: A sum in another order flips a few roundings. Rounding at another step flips a quarter of them.
_MOST_FLIPPED = 0.02
#: Small rows show where epsilon is added.
_SCALES = (1.0, 1.0, 30.0, 500.0, 0.02, 0.001)
#: Large gates show a clamp.
_GATE_SCALES = (1.0, 3.0, 1.0, 1.0, 30.0)
#: Each activation of this is a power of two in fp32, and so adds no rounding to a measurement.
_OPEN_GATE = 32.0
_NOT_A_NORM = "computes no RMSNorm that we know"


class Behaviour(NamedTuple):
    form: NormForm
    uses_weight: bool

    def apply(self, x: Tensor, weight: Tensor | None = None, gate: Tensor | None = None) -> Tensor:
        return reference_norm(norm_call(x, weight if self.uses_weight else None, gate, self.form))


def recognise(
    forward: Callable[..., Any],
    module: nn.Module,
    like: Tensor,
    real_weight: Tensor | None,
    gate_dtype: torch.dtype | None = None,
    is_one_token: bool = False,
) -> Behaviour:
    """Probes inputs of ``like``'s rank, width, dtype and device, with a gate if it has a dtype."""

    def run(x: Tensor, weight: Tensor | None = None, gate: Tensor | None = None) -> Any:
        members, gates = {} if weight is None else {"weight": weight}, () if gate is None else (gate,)
        return isolated(forward, module, members, x, *gates)

    values, width = Values(like.device), like.shape[-1] if like.ndim else 0
    x = values.rows(like.ndim, width, _SCALES)
    # The mean shows centring, and the outlier shows a clamp after the division.
    x += x.new_tensor(_SCALES)[:, None] / 2
    x[..., 0] *= 20
    if is_one_token:
        x = x.view(*x.shape[:-3], -1, 1, width)
    inputs = {"x": x.to(like.dtype)}
    if real_weight is not None:
        if (real_weight.shape, real_weight.device) != ((width,), like.device):
            raise Unrecognized("has a weight that is not a vector of its input's width, on its device")
        # Adding 1 to a weight near 1/256 in bf16 loses it, which shows the dtype of that sum.
        weight = values.normal(width) * x.new_tensor([4, 1 / 256]).repeat(width)[:width]
        inputs["weight"] = weight.to(real_weight.dtype)
    if gate_dtype is not None:
        gate = values.normal(*x.shape) * x.new_tensor(_GATE_SCALES).repeat(width)[:width]
        inputs["gate"] = gate.to(gate_dtype)

    def in_order(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *tensors: function(**dict(zip(inputs, tensors, strict=True)))

    host = Observation(in_order(run), *inputs.values())
    if host.results[0].shape != x.shape:
        raise Unrecognized("gives a result of another shape than its input")
    ones, *others = (
        torch.full_like(tensor, _OPEN_GATE if name == "gate" else 1, dtype=torch.float32)
        for name, tensor in inputs.items()
    )

    def first_row(x: Tensor) -> Tensor:
        return Observation(in_order(run), x, *others).results[0].double().flatten()[:width]

    eps, groups = _measure(first_row, ones)
    for candidate in _candidates(NormForm(eps, host.results[0].dtype, groups=groups), **inputs):
        if host.is_matched_by(in_order(candidate.apply), functools.partial(_round_alike, host.eps)):
            return candidate
    raise Unrecognized(_NOT_A_NORM)


def _measure(first_row: Callable[[Tensor], Tensor], ones: Tensor) -> tuple[float, int]:
    """Gives epsilon and the number of groups. No attribute is trusted to hold them."""
    # A tiny row is divided by epsilon's root, and a huge row is not.
    huge, tiny = (first_row(ones * size) for size in (_HUGE, _TINY))
    eps = ((huge / tiny)[0].item() ** 2 - 1) * _TINY**2
    if not -1e-20 < eps < 1:
        raise Unrecognized(_NOT_A_NORM)
    if eps <= 1e-20 and first_row(ones * 0).isfinite().any():
        raise Unrecognized("has an epsilon that is too small to measure")
    # An outlier changes the results of its own group, and no others.
    spiked, width = ones * _HUGE, ones.shape[-1]
    spiked[..., 0] *= 1024
    group_size = 1 + int((first_row(spiked) != huge)[1:].sum())
    return eps if eps > 1e-20 else 0.0, 1 if width % group_size else width // group_size


def _candidates(
    measured: NormForm, x: Tensor, weight: Tensor | None = None, gate: Tensor | None = None
) -> Iterator[Behaviour]:
    dtypes = dict.fromkeys((x.dtype, x.dtype if weight is None else weight.dtype))
    roundings = (*(dtype for dtype in dtypes if dtype.itemsize == 2), None)
    gatings: list[Gating | None] = [None]
    if gate is not None:
        gatings = [Gating(name, True) for name in GATE_ACTIVATIONS]
        gatings += [Gating(name, False, round_to) for name, round_to in product(GATE_ACTIVATIONS, roundings)]
    forms = [measured._replace(eps=_true_eps(measured.eps, gating), gating=gating) for gating in gatings]
    if weight is not None:
        for zero_centered, round_to, form in product((False, True), roundings, forms):
            yield Behaviour(form._replace(zero_centered=zero_centered, round_to=round_to), True)
    yield from (Behaviour(form, False) for form in forms)


def _true_eps(measured: float, gating: Gating | None) -> float:
    if gating and gating.is_first:
        # The gate scaled the rows that epsilon was measured against.
        gate = torch.tensor(_OPEN_GATE, dtype=torch.float32, device="cpu")
        measured *= activate(gate, gating.activation).item() ** 2
    # The last digits are rounding errors.
    return float(f"{measured:.5e}")


def _round_alike(eps: float, host: Tensor, ours: Tensor) -> bool:
    error, size = (host - ours).abs(), ours.abs()
    is_close = (error <= (2 * eps + 1e-5) * size + 1e-7).all()
    return bool(is_close & ((error > 1e-5 * size).double().mean() <= _MOST_FLIPPED))

"""Finding out by behaviour whether a module's gate is one that our kernels compute.

Any other gate still runs between our products, as the module's own code.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rocm_accel.adapters.definitions import Definition
from rocm_accel.ops.experts.activation import FUNCTIONS, Activation, Function
from rocm_accel.threads import on_fresh_thread

_PROJECTIONS = {f"{name}_proj{suffix}" for name in ("gate_up", "up", "down") for suffix in ("", "_bias")}
#: Past any clamp, and exact in fp32, in which some gates compute.
_HUGE = 2.0**20
#: Below any clamp.
_SMALL = 0.25
_VALUES_AT_EACH_SCALE = 512
_TOLERANCE = 1e-5


class _Probed(NamedTuple):
    function: object
    definition: Definition
    activation: Activation | None


_probed: weakref.WeakKeyDictionary[nn.Module, _Probed] = weakref.WeakKeyDictionary()


def own_activation(module: Any) -> Function:
    return module._apply_gate if module.has_gate else module.act_fn


def activation_of(module: nn.Module, projected: int) -> Activation | Function:
    """An ``Activation`` that does what the module's own does to rows of this size, or else its own."""
    own = own_activation(module)
    is_method = getattr(own, "__self__", None) is module
    if "_apply_gate" in module.__dict__ or is_method != module.has_gate:
        return own
    function = own.__func__ if is_method else own  # type: ignore[attr-defined]
    known = _probed.get(module)
    if known is None or known.function is not function or not known.definition.holds():
        definition = Definition(function, module if is_method else None)
        activation = None
        if not definition.obstacle and not _has_other_state(module):
            activation = on_fresh_thread(lambda: _recognise(own, is_method, projected))
        known = _probed[module] = _Probed(function, definition, activation)
    return known.activation or own


def _has_other_state(module: nn.Module) -> bool:
    """A gate with a learned scale may look like a plain one today, and it needs that scale's gradient."""
    tensors = [name for name, value in vars(module).items() if isinstance(value, Tensor)]
    names = {*tensors, *dict(module.named_parameters()), *dict(module.named_buffers())}
    return not names <= _PROJECTIONS


def _recognise(own: Function, gated: bool, projected: int) -> Activation | None:
    generator = torch.Generator().manual_seed(0)
    rows = [0.1, 1, 3, 10, 100, _HUGE] * math.ceil(_VALUES_AT_EACH_SCALE / projected)
    scales = torch.tensor(rows, dtype=torch.float64, device="cpu")[:, None]
    x = scales * torch.randn(len(scales), projected, generator=generator, dtype=torch.float64, device="cpu")
    try:
        # A gate that draws random numbers must not advance the user's stream.
        with torch.random.fork_rng(devices=[]):
            expected = _values_and_gradients(own, x)
            for candidate in _candidates(own, gated, x[:1]):
                actual = _values_and_gradients(candidate.apply, x)
                if actual.shape == expected.shape and actual.allclose(expected, _TOLERANCE, _TOLERANCE):
                    return candidate
    except Exception:
        # It may need a GPU, or 16 bits.
        return None
    return None


def _values_and_gradients(function: Function, x: Tensor) -> Tensor:
    x = x.detach().requires_grad_()
    y = function(x.clone())
    return torch.cat([y.detach(), *torch.autograd.grad(y.sum(), x)], dim=1)


def _candidates(own: Function, gated: bool, row: Tensor) -> Iterator[Activation]:
    if not gated:
        yield from (Activation(name, gated=False) for name in FUNCTIONS)
        return
    for interleaved in (False, True):
        channel = torch.arange(row.shape[1], device="cpu")
        is_gate = channel % 2 == 0 if interleaved else channel < row.shape[1] // 2
        # For a fixed gate, the result is a straight line in `up` until the clamp.
        at_zero, at_small, at_huge = (
            float(own(torch.full_like(row, up).masked_fill(is_gate, _SMALL))[0, 0])
            for up in (0, _SMALL, _HUGE)
        )
        if not (activated := (at_small - at_zero) / _SMALL):
            continue
        limit, up_offset = _rounded((at_huge - at_zero) / activated), _rounded(at_zero / activated)
        form = Activation("silu", True, interleaved, limit if limit < _HUGE / 2 else None, 1.0, up_offset)
        yield from (form._replace(function=name) for name in FUNCTIONS)
        if _SMALL / 2 < activated < _SMALL:
            yield form._replace(alpha=_rounded(math.log(activated / (_SMALL - activated)) / _SMALL))


def _rounded(measured: float) -> float:
    return float(f"{measured:.5g}")

"""Sample calls: the one way in which vetting, the commands and the conformance test run an op.

An op's ``cases.py`` defines three names:

``CASES``
    By name, the forms that hosts use and those on which kernels have failed. The first is the typical one.
``timed(model)``
    Some of those cases at the sizes of a ``ModelShape``, for ``tune``, ``bench`` and ``warmup``.
``trial(backend, kind, inputs)``
    Samples of exactly one kind, which reach each kernel that the back end would pick for it.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rocm_accel import registry
from rocm_accel.libraries.tile import Tiles
from rocm_accel.routing.tolerance import expect_right

Results = Sequence[Tensor]
#: Where a sample's call has a batch axis, it has this many rows.
SAMPLE_BATCH = 2


class ModelShape(NamedTuple):
    """The sizes of a transformer. The defaults are Llama 3 8B's, with the experts of Qwen3-30B-A3B."""

    heads: int = 32
    key_heads: int = 8
    head_dim: int = 128
    hidden: int = 4096
    intermediate: int = 14336
    vocabulary: int = 128256
    #: A model without experts has zero.
    experts: int = 128
    active_experts: int = 8
    expert_intermediate: int = 768

    def shrunk(self) -> ModelShape:
        """Gives sizes that are small enough for a CPU, with the same heads."""
        most = self._replace(
            hidden=128, intermediate=256, vocabulary=512, experts=4, active_experts=2, expert_intermediate=64
        )
        return ModelShape(*map(min, self, most))


class Inputs:
    """Random tensors from a generator of their own, so that the user's random stream is left alone."""

    def __init__(
        self, device: torch.device, dtype: torch.dtype, seed: int | None = None, widen: bool = False
    ) -> None:
        """``widen`` gives the same values in fp32. With no seed, a kernel that writes nothing cannot find
        an earlier run's answer in recycled memory."""
        self.device, self.dtype = device, torch.float32 if widen else dtype
        self._precision = dtype
        self.generator = torch.Generator(device)
        self.generator.seed() if seed is None else self.generator.manual_seed(seed)

    def random(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        values = torch.randn(shape, generator=self.generator, device=self.device, dtype=torch.float32)
        return values.to(dtype) if dtype else values.to(self._precision).to(self.dtype)


class Sample(NamedTuple):
    #: These tensors take gradients. Messages call them by these names.
    inputs: Mapping[str, Tensor]
    #: Routing sees the sample as these kernel calls.
    calls: Sequence[Any]
    #: This takes a back end and the inputs, and gives the outputs with autograd.
    run: Callable[..., Results]
    #: This takes the inputs and gives the outputs in plain PyTorch, in float64 for float64 inputs.
    reference: Callable[..., Results]
    #: The error may be this share of the largest expected element.
    tolerance: float
    #: This takes a back end, and raises ``WrongResult`` for a fault that the results would not show.
    extra_check: Callable[[Any], None] | None = None
    #: Where most results come from one rounded value, its error does not average out, and is no bias.
    shares_rounding: bool = False

    @classmethod
    def of(
        cls, call: Any, names: Sequence[str], run: Callable[..., Any], reference: Any, tolerance: float
    ) -> Sample:
        """``names`` follow the call's first fields. ``run`` and ``reference`` take the call whole."""
        places = [n for n, x in enumerate(call[: len(names)]) if x is not None and x.is_floating_point()]

        def given(tensors: Sequence[Tensor]) -> Any:
            fields = [*call]
            for n, x in zip(places, tensors, strict=True):
                fields[n] = x
            return call._make(fields)

        def on_backend(backend: Any, *tensors: Tensor) -> Results:
            return [result] if isinstance(result := run(backend, given(tensors)), Tensor) else result

        def exactly(*tensors: Tensor) -> Results:
            return [result] if isinstance(result := reference(given(tensors)), Tensor) else result

        return cls({names[n]: call[n] for n in places}, [call], on_backend, exactly, tolerance)

    def results(self, backend: Any) -> list[Tensor]:
        return both_passes(lambda *inputs: self.run(backend, *inputs), list(self.inputs.values()))


class Case(ABC):
    """A form of call, at any length and in any dtype."""

    @abstractmethod
    def sample(self, inputs: Inputs, tokens: int) -> Sample:
        """``tokens`` is the length of a sequence."""

    def fits_training_size(self) -> bool:
        return True

    def shrunk(self) -> Case:
        """Gives the same form, small enough for Triton's interpreter."""
        return self


def both_passes(function: Callable[..., Results], inputs: Sequence[Tensor]) -> list[Tensor]:
    """Gives the outputs, then the inputs' gradients for output gradients that are the same in every dtype."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    outs = function(*leaves)
    if not leaves:
        return [*outs]
    generator = torch.Generator(leaves[0].device).manual_seed(0)
    noise = (torch.randn(y.shape, generator=generator, device=y.device, dtype=torch.float32) for y in outs)
    # Every dtype holds sixteenths exactly.
    grads = [x.mul(16).round().div(16).to(y.dtype) for x, y in zip(noise, outs, strict=True)]
    # Vetting can begin inside a backward pass, whose own thread is then waiting for it.
    with torch.autograd.set_multithreading_enabled(False):
        return [*(y.detach() for y in outs), *torch.autograd.grad(outs, leaves, grads)]


def exact_results(sample: Sample) -> list[Tensor]:
    return both_passes(sample.reference, [x.double() for x in sample.inputs.values()])


def check(sample: Sample, backend: Any, exact: Results) -> float:
    """Gives the back end's largest error, or raises ``WrongResult``."""
    names = ["the output"] * (len(exact) - len(sample.inputs))
    names += [f"the {name} gradient" for name in sample.inputs]
    results = zip(names, sample.results(backend), exact, strict=True)
    error = max(expect_right(*result, sample.tolerance, sample.shares_rounding) for result in results)
    if sample.extra_check:
        sample.extra_check(backend)
    return error


def run_trial(op: str, name: str, kind: Any, tiles: Tiles = ()) -> None:
    """Raises ``Unusable`` or ``WrongResult``, or whatever the back end raises."""
    backend = registry.backend(op, name, tiles)
    with torch.cuda.device(kind.device if kind.device.type == "cuda" else -1):
        backend.prepare(kind)
        for sample in registry.cases(op).trial(backend, kind, Inputs(kind.device, kind.dtype)):
            check(sample, backend, exact_results(sample))

"""Sample steps: one layer of attention over a cache, which is captured and then replayed on new inputs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from rocm_accel.ops.decode.backends import shortcuts
from rocm_accel.ops.decode.call import DecodeCall
from rocm_accel.ops.decode.replayable import OpCheck, checked
from rocm_accel.routing.samples import Case, Inputs, Sample
from rocm_accel.routing.tolerance import epsilon
from rocm_accel.system import devices

Step = Callable[[], Tensor]
_HEADS, _STEPS = 4, 4


@dataclass(frozen=True)
class DecodeCase(Case):
    rows: int
    width: int
    #: The step is only run, as on a machine that compiles its kernels and has no GPU.
    is_replayed: bool = True

    def sample(self, inputs: Inputs, tokens: int) -> Sample:
        device, size = inputs.device, self.width // _HEADS
        weights = inputs.random(2, self.width, self.width) / self.width**0.5
        bias, script = inputs.random(self.width), inputs.random(_STEPS, self.rows, self.width)
        past = inputs.random(2, self.rows, _HEADS, tokens, size)

        def generate(dtype: torch.dtype, prepare: Callable[[Step], Step]) -> list[Tensor]:
            (first, second), offset = weights.to(dtype), bias.to(dtype)
            (keys, values), x = past.to(dtype, copy=True), script[0].to(dtype, copy=True)
            slots = torch.arange(tokens, device=device)
            position = slots[-_STEPS, None].clone()

            def step() -> Tensor:
                new = linear(x, first, offset).view(self.rows, _HEADS, 1, size)
                shortcuts.append((keys, values), (new, new * 4), position)
                scores = (new @ keys.mT / size).masked_fill(slots > position, -torch.inf)
                return linear((scores.softmax(-1) @ values).flatten(1), second)

            run, results = prepare(step), []
            for token in script:
                x.copy_(token)
                results.append(run().clone())
                position.add_(1)
            return [torch.stack(results)]

        def replayed(backend: Any) -> list[Tensor]:
            def capture(step: Step) -> Step:
                def checked_step() -> Tensor:
                    with checked(OpCheck(device)):
                        return step()

                if not self.is_replayed:
                    return checked_step
                (graph := backend.new_graph(device)).warm_up(checked_step)
                result = graph.capture(checked_step)
                return lambda: graph.replay() or result

            return generate(inputs.dtype, capture)

        def exactly() -> list[Tensor]:
            return generate(torch.float64, lambda step: step)

        precision = epsilon(torch.float16 if devices.allows_tf32(device, inputs.dtype) else inputs.dtype)
        call, tolerance = DecodeCall(device, inputs.dtype), max(4 * precision, 2e-5)
        # All of a head's results share the rounding of its few large weights.
        return Sample({}, [call], replayed, exactly, tolerance, shares_rounding=True)


CASES = {
    "one row": DecodeCase(1, 4096),
    "one row, odd width": DecodeCase(1, 2308),
    "16 rows": DecodeCase(16, 512),
}
#: scripts/cross_compile.py compiles these.
COMPILED = {f"width {width}": DecodeCase(1, width, is_replayed=False) for width in (64, 2880, 4096, 14336)}


def trial(backend: Any, kind: DecodeCall, inputs: Inputs) -> Iterator[Sample]:
    yield DecodeCase(1, 256).sample(inputs, tokens=32)

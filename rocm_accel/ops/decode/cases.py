"""A sample step: one layer of attention over a cache. Its replays are compared with running it as usual."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from rocm_accel.ops.decode.call import DecodeCall
from rocm_accel.routing.samples import Case, Inputs, Sample
from rocm_accel.routing.tolerance import epsilon

_WIDTH, _STEPS = 256, 4


@dataclass(frozen=True)
class DecodeCase(Case):
    rows: int

    def sample(self, inputs: Inputs, tokens: int) -> Sample:
        weight, bias = inputs.random(_WIDTH, _WIDTH) / _WIDTH**0.5, inputs.random(_WIDTH)
        past, script = inputs.random(self.rows, tokens, _WIDTH), inputs.random(_STEPS, self.rows, 1, _WIDTH)

        def generate(prepare: Callable[[Callable[[], Tensor]], Callable[[], Tensor]]) -> Tensor:
            cache, x = past.clone(), script[0].clone()
            slots = torch.arange(tokens, device=inputs.device)
            position = slots[-_STEPS, None].clone()

            def step() -> Tensor:
                cache.index_copy_(1, position, query := linear(x, weight, bias))
                scores = (query @ cache.mT / _WIDTH).masked_fill(slots > position, -torch.inf)
                return x + linear(scores.softmax(-1) @ cache, weight)

            run, results = prepare(step), []
            for token in script:
                x.copy_(token)
                results.append(run().clone())
                position.add_(1)
            return torch.stack(results)

        def replayed(backend: Any) -> list[Tensor]:
            graph = backend.new_graph(inputs.device)

            def capture(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
                graph.warm_up(step)
                result = graph.capture(step)
                return lambda: graph.replay() or result

            return [generate(capture)]

        def as_usual() -> list[Tensor]:
            return [generate(lambda step: step).double()]

        call = DecodeCall(inputs.device, inputs.dtype)
        return Sample({}, [call], replayed, as_usual, 4 * epsilon(inputs.dtype))


CASES = {"one row": DecodeCase(1), "16 rows": DecodeCase(16)}


def trial(backend: Any, kind: DecodeCall, inputs: Inputs) -> Iterator[Sample]:
    yield DecodeCase(2).sample(inputs, tokens=32)

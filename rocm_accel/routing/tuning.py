"""Following a plan that ``rocm-accel tune`` wrote."""

from __future__ import annotations

import shlex
import warnings
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from rocm_accel import registry
from rocm_accel.registry import DIRECT, HOST_BACKEND
from rocm_accel.reporting.reasons import Reason, unavailable
from rocm_accel.routing.op import Baseline

if TYPE_CHECKING:
    import torch

    from rocm_accel.libraries.tile import Tiles
    from rocm_accel.routing.plan_file import Choice, Plan

#: A timing says little about a call that is more than this many times larger or smaller.
_REACH = 16


class PlanInForce:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._choices: dict[tuple[str, str, frozenset[str]], list[Choice]] = defaultdict(list)
        for choice in plan.choices:
            self._choices[choice.host, choice.op, choice.words].append(choice)
        self._devices: dict[torch.device, bool] = {}

    def takes_any(self, host: str, op: str, device: torch.device, baseline: Baseline, size: int) -> bool:
        return self._fits(device) and any(
            nearest(choices, size) not in (None, HOST_BACKEND)
            for (caller, its_op, words), choices in self._choices.items()
            if (caller, its_op) == (host, op) and baseline.word in words
        )

    def choices_for(self, host: str, op: str, kinds: tuple[Any, ...], baseline: Baseline) -> list[Choice]:
        if not self._fits(kinds[0].device):
            return []
        words = registry.op(op).words_of(kinds, baseline)
        allowed = words.union(*map(registry.op(op).further_words, kinds))

        def of(caller: str) -> list[Choice]:
            return self._choices.get((caller, op, words)) or [
                choice
                for choice in self._plan.choices
                if choice[:2] == (caller, op) and words <= choice.words <= allowed
            ]

        # Where this host was not timed, the public functions still tell which back end is the fastest.
        return of(host) or [choice for choice in of(DIRECT) if choice.backend != HOST_BACKEND]

    def tiles_for(self, op: str, backend: str, kind: Any) -> Tiles:
        wanted = op, backend, str(kind.dtype).removeprefix("torch.")
        tiles = tuple((key.kernel, tile) for key, tile in self._plan.tiles.items() if key[:3] == wanted)
        return tiles if self._fits(kind.device) else ()

    def _fits(self, device: torch.device) -> bool:
        if device not in self._devices:
            from rocm_accel.routing import machine

            mismatch = why_foreign(self._plan, machine.describe(device))
            self._devices[device] = mismatch is None
            if mismatch:
                warnings.warn(f"rocm_accel: {mismatch}", RuntimeWarning, stacklevel=2)
        return self._devices[device]


def why_foreign(plan: Plan, machine: dict[str, str | None]) -> Reason | None:
    differences = [
        f"{name} was {plan.machine.get(name) or 'absent'} and is {fact or 'absent'}"
        for name, fact in machine.items()
        if plan.machine.get(name) != fact
    ]
    if not differences:
        return None
    text = f"the plan {plan.path} is ignored, since {', '.join(differences)}"
    return unavailable(text, f"run rocm-accel tune --out {shlex.quote(str(plan.path))}")


def nearest(choices: Sequence[Choice], size: int) -> str | None:
    backend, least = None, float(_REACH)
    for choice in choices:
        if (ratio := choice.size / size if choice.size > size else size / choice.size) <= least:
            backend, least = choice.backend, ratio
    return backend

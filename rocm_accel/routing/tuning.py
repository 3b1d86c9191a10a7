"""Following a tuned plan."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from rocm_accel.routing import traits as routing_traits
from rocm_accel.routing.backend import Rival
from rocm_accel.routing.plan_file import Choice, TunedPlan
from rocm_accel.settings import DIRECT, HOST

if TYPE_CHECKING:
    import torch

#: A timing says little about a call that is more than this many times larger or smaller.
_REACH = 16
_RIVALS = {
    Rival.UNFUSED: routing_traits.HOST_UNFUSED,
    Rival.MASKED: routing_traits.HOST_MASKED,
    Rival.SMALL: routing_traits.HOST_MASKED,
    Rival.FUSED: routing_traits.HOST_FUSED,
}


def traits_of(op: str, kinds: Sequence[Any], rival: Rival) -> routing_traits.Traits:
    """Of one host call, which may take several kernel calls."""
    rivals = [] if op == "rope" else [_RIVALS[rival]]
    return frozenset(rivals).union(*(routing_traits.of(op, kind) for kind in kinds))


def size_of(op: str, calls: Sequence[Any]) -> int:
    if op == "rope":
        return calls[0].tensors[0].numel()
    return max([call.query.shape[:-2].numel() * call.key.shape[-3] for call in calls])


class Tuning:
    def __init__(self, plan: TunedPlan) -> None:
        self._plan = plan
        self._choices: dict[tuple[str, str, routing_traits.Traits], list[Choice]] = defaultdict(list)
        for choice in plan.choices:
            self._choices[choice.host, choice.op, choice.traits].append(choice)
        self._devices: dict[torch.device, bool] = {}

    def takes_any(self, host: str, op: str, device: torch.device, size: int) -> bool:
        """Whether some masked call of this size goes to a back end."""
        return self._fits(device) and any(
            nearest(choices, size) not in (None, HOST)
            for (caller, its_op, traits), choices in self._choices.items()
            if (caller, its_op) == (host, op) and routing_traits.HOST_MASKED in traits
        )

    def choices_for(self, host: str, op: str, kinds: tuple[Any, ...], rival: Rival) -> list[Choice]:
        if not self._fits(kinds[0].device):
            return []
        traits = traits_of(op, kinds, rival)
        # Where this host was not timed, the public ops still tell which back end is the fastest.
        direct = [choice for choice in self._choices.get((DIRECT, op, traits), ()) if choice.backend != HOST]
        return self._choices.get((host, op, traits), direct)

    def _fits(self, device: torch.device) -> bool:
        if device not in self._devices:
            from rocm_accel.routing.machine import describe

            mismatch = why_foreign(self._plan, describe(device))
            self._devices[device] = mismatch is None
            if mismatch:
                warnings.warn(f"rocm_accel: {mismatch}", RuntimeWarning, stacklevel=2)
        return self._devices[device]


def why_foreign(plan: TunedPlan, machine: dict[str, str | None]) -> str | None:
    differences = [
        f"{name} was {plan.machine.get(name) or 'absent'} and is {fact or 'absent'}"
        for name, fact in machine.items()
        if plan.machine.get(name) != fact
    ]
    if not differences:
        return None
    return f"the plan {plan.path} is ignored, since {', '.join(differences)}: run rocm-accel tune again"


def nearest(choices: Sequence[Choice], size: int) -> str | None:
    backend, least = None, float(_REACH)
    for choice in choices:
        if (ratio := choice.size / size if choice.size > size else size / choice.size) <= least:
            backend, least = choice.backend, ratio
    return backend

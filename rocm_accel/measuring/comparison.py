"""A comparison, in which several contenders do the same work against the clock."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from rocm_accel.measuring import session

Work = Callable[[], Sequence[Tensor]]


class Setup(NamedTuple):
    """Where a comparison runs. ``small`` shrinks it to a check that it works."""

    device: torch.device
    dtype: torch.dtype
    small: bool

    @classmethod
    def best(cls, small: bool = False) -> Setup:
        device = session.best_device()
        return cls(device, session.best_dtype(device), small or device.type == "cpu")

    def random(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device, dtype=self.dtype)

    def length(self, full: int) -> int:
        return max(full // 64, 1) if self.small else full


class Contender(NamedTuple):
    name: str
    #: Entering sets the contender up and gives the work to time.
    prepare: Callable[[], AbstractContextManager[Work]]
    checked: bool = True
    #: A baseline that is not timed still shows how much error rounding explains.
    timed: bool = True

    @classmethod
    def of(
        cls,
        name: str,
        make_work: Callable[[], Work],
        within: Callable[[], AbstractContextManager[object]] = contextlib.nullcontext,
    ) -> Contender:
        @contextlib.contextmanager
        def prepare() -> Iterator[Work]:
            with within():
                yield make_work()

        return cls(name, prepare)


class Comparison(NamedTuple):
    #: The first is the baseline of the ratios.
    contenders: Sequence[Contender]
    #: "kernel": device time, caches cold. "call": wall time in a tight loop. "step": wall time and memory.
    clock: Literal["kernel", "call", "step"]
    #: What the work must return, from a run in higher precision.
    expected: Sequence[Tensor]
    #: Turns between the contenders, which spreads any drift of the clocks over them all.
    rounds: int = 3
    #: In each round, unless the clock is "kernel".
    samples: int = 5
    #: Steps between two waits for the device. With several, the CPU's time overlaps the kernels'.
    queued: int = 1
    #: The error that rounding explains, for a baseline that may not fit in memory to show it.
    rounding_error: float = 0.0

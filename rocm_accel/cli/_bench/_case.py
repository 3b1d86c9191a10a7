"""How a benchmark case is described."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ...backends import _aiter_install

OURS = "rocm_accel"
OURS_IN_TE = f"{OURS} in TE"
Work = Callable[[], Sequence[Tensor]]


class Rig(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    small: bool

    def random(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device, dtype=self.dtype)

    def length(self, full: int) -> int:
        return max(full // 64, 1) if self.small else full


class Contender(NamedTuple):
    name: str
    #: Entering sets the contender up and gives the work to time.
    prepare: Callable[[], AbstractContextManager[Work]]
    checked: bool = True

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


class Case(NamedTuple):
    #: The first is the baseline of the ratios.
    contenders: Sequence[Contender]
    #: "kernel": device time, caches cold. "call": wall time in a tight loop. "step": wall time and memory.
    clock: Literal["kernel", "call", "step"]
    #: What the work must return, from a run in higher precision.
    expected: Sequence[Tensor]
    #: Turns between the contenders, which spreads any drift of the clocks over them all.
    rounds: int = 3
    #: Steps between two waits for the device. With several, the host's own time overlaps the kernels'.
    queued: int = 1


def is_installed(package: str, rig: Rig) -> bool:
    """Peers are GPU libraries. One that is installed but broken gets a row that says so."""
    return rig.device.type == "cuda" and importlib.util.find_spec(package) is not None


def has_aiter(device: torch.device) -> bool:
    return device.type == "cuda" and not isinstance(_aiter_install.find(), str)


def first_module(*names: str) -> ModuleType:
    """A peer's module, whose path differs by version."""
    for name in names[:-1]:
        with contextlib.suppress(ModuleNotFoundError):
            return importlib.import_module(name)
    return importlib.import_module(names[-1])

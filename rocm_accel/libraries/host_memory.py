"""Parking GPU tensors in pinned host memory, with copies that overlap the GPU's work.

All copies of one device run in order on one stream, so a page can be reused as soon as Python lets go of it.
The GPU's memory is likewise freed in the order of its own stream. ``record_stream`` would hold it until the
CPU has seen the copy end, and the CPU runs many layers ahead.
"""

from __future__ import annotations

import contextlib
import os
import re
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rocm_accel.system import devices, torch_internals

#: torch rounds pinned memory up to a power of two. With pages of one size, batches of any length share them.
PAGE_BYTES = 2**24
#: ROCm does not always flag these as integrated.
_APUS = ("gfx1103", "gfx1150", "gfx1151", "gfx1152", "gfx1153")
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class NoRoom(Exception):
    """The tensor has to stay where it is. The message says why."""


def shares_host_memory(device: torch.device) -> bool:
    if device.type != "cuda":
        return True
    is_integrated = torch.cuda.get_device_properties(device).is_integrated
    return bool(is_integrated) or (
        devices.platform(device) == "rocm" and devices.architecture(device) in _APUS
    )


def budget() -> int:
    """Gives this rank's share of half the available host memory. Pinned memory cannot be swapped out."""
    limits = []
    for path, pattern, unit in (
        ("/proc/meminfo", r"MemAvailable:\s*(\d+)", 1024),
        *((path, r"(\d+)", 1) for path in _CONTAINER_LIMITS),
    ):
        with contextlib.suppress(OSError):
            limits += [int(number) * unit for number in re.findall(pattern, Path(path).read_text())]
    return min(limits, default=0) // 2 // int(os.environ.get("LOCAL_WORLD_SIZE") or 1)


def pin_page() -> Tensor:
    with torch.inference_mode(False):
        return torch.empty(PAGE_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)


class Pool:
    """It grows to what one step needs, up to the budget. Its memory is released with its last user."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._streams = device, torch.get_device_module(device)
        self.stream = self._streams.Stream(device) if device.type == "cuda" else self._streams.Stream()
        self.free: list[Tensor] = []
        self._room = budget() // PAGE_BYTES
        self._why_full = f"this process may pin only {self._room * PAGE_BYTES / 2**30:.1f} GiB of host memory"
        weakref.finalize(self, _release, self.free, self.stream, os.getpid()).atexit = False

    def take(self, size: int) -> list[Tensor]:
        count = -(-size // PAGE_BYTES)
        if count > len(self.free) + self._room:
            raise NoRoom(self._why_full)
        while len(self.free) < count:
            try:
                self.free.append(pin_page())
            except RuntimeError:
                self._room, self._why_full = 0, "the system would not pin more host memory"
                raise NoRoom(self._why_full) from None
            self._room -= 1
        return [self.free.pop() for _ in range(count)]

    def current_stream(self) -> Any:
        return self._streams.current_stream(self.device)

    @contextlib.contextmanager
    def copying(self) -> Iterator[None]:
        """The copies that are made inside begin when the work that is queued so far has ended."""
        self.stream.wait_stream(self.current_stream())
        with self._streams.stream(self.stream), torch.no_grad():
            yield


def _release(pages: list[Tensor], stream: Any, owner: int) -> None:
    # A data loader's forked worker must not touch the GPU.
    if os.getpid() == owner and pages and pages[0].is_pinned():
        stream.synchronize()
        pages.clear()
        if empty_cache := torch_internals.find("empty_host_cache"):
            empty_cache()


class Parked:
    """A contiguous tensor whose copy to the host has begun. It stays on the GPU until ``evict``."""

    _pages: tuple[Tensor, ...] = ()
    #: While a copy may still use ``_on_gpu``, this holds the stream that owns it and the copy's event.
    _copy: tuple[Any, Any] | None = None

    def __init__(self, pool: Pool, tensor: Tensor) -> None:
        self._pool, self._shape, self._dtype = pool, tensor.shape, tensor.dtype
        self._pages = tuple(pool.take(tensor.nbytes))
        self._on_gpu: Tensor | None = tensor.detach()
        self._transfer(self._on_gpu, to_host=True)

    def evict(self) -> None:
        self._await_copy()
        self._on_gpu = None

    def prefetch(self) -> None:
        if self._on_gpu is None:
            self._on_gpu = torch.empty(self._shape, dtype=self._dtype, device=self._pool.device)
            self._transfer(self._on_gpu, to_host=False)

    def fetch(self) -> Tensor:
        """Hands the tensor over. Asking again, as a second backward pass does, copies it again."""
        self.prefetch()
        tensor, copy = self._on_gpu, self._copy
        assert tensor is not None
        if copy:
            self._pool.current_stream().wait_event(copy[1])
        self.evict()
        return tensor

    def _transfer(self, tensor: Tensor, to_host: bool) -> None:
        with self._pool.copying():
            for part, page in zip(
                tensor.view(-1).view(torch.uint8).split(PAGE_BYTES), self._pages, strict=True
            ):
                target, source = (page[: len(part)], part) if to_host else (part, page[: len(part)])
                target.copy_(source, non_blocking=True)
        self._copy = self._pool.current_stream(), self._pool.stream.record_event()

    def _await_copy(self) -> None:
        if self._copy:
            (stream, event), self._copy = self._copy, None
            stream.wait_event(event)

    def __del__(self) -> None:
        with contextlib.suppress(RuntimeError):
            self._await_copy()
        self._pool.free.extend(self._pages)

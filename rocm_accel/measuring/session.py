"""The device, clock and on/off switch that the commands measure with."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from rocm_accel import control, disable, enable, registry
from rocm_accel.routing.machine import describe as describe_machine
from rocm_accel.settings import Settings


def best_device() -> torch.device:
    return torch.device(f"cuda:{torch.cuda.current_device()}" if torch.cuda.is_available() else "cpu")


def best_dtype(device: torch.device) -> torch.dtype:
    return torch.bfloat16 if device.type == "cuda" else torch.float32


def describe(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def machine() -> tuple[str, dict[str, str | None]]:
    return describe(best_device()), describe_machine(best_device())


@contextlib.contextmanager
def enabled(**options: Any) -> Iterator[None]:
    enable(**{"anywhere": True, **options})
    try:
        yield
    finally:
        disable()


@contextlib.contextmanager
def under(settings: Settings) -> Iterator[None]:
    control.apply(settings)
    try:
        yield
    finally:
        disable()


def only(op: str, backend: str, **changes: Any) -> Settings:
    """Gives a command's child process this back end or none, whatever the user's variables say."""
    settings = Settings(True, False, {op: (backend,)}, tuple(registry.HOSTS), disposable=True)
    return settings._replace(**changes)


def wall_seconds(work: Callable[[], object], device: torch.device) -> float:
    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    start = now()
    work()
    return now() - start


def reset_peak_memory(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)


def peak_memory(device: torch.device) -> int | None:
    return torch.cuda.max_memory_allocated(device) if device.type == "cuda" else None


def take_peak_memory(device: torch.device) -> int | None:
    """Gives the peak since this was last called."""
    peak = peak_memory(device)
    reset_peak_memory(device)
    return peak


def format_seconds(seconds: float) -> str:
    scale, unit = (1e6, "us") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{seconds * scale:.{2 if unit == 's' else 1}f} {unit}"


def format_memory(size: int | None) -> str:
    if size is None:
        return "-"
    return f"{size / 2**30:.2f} GiB" if size >= 2**28 else f"{size / 2**20:.1f} MiB"

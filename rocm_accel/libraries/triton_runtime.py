"""Whether Triton kernels can run at all, and the cheapest way to launch one."""

from __future__ import annotations

import functools
import importlib.util
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from packaging.version import Version

_OLDEST = (3, 2)
#: From here on a compiled kernel is called with the same arguments as its source.
_FIRST_DIRECT = (3, 3)
#: Up to here its ``run`` is known to take what Inductor gives it, which saves a third of a launch.
_LAST_BARE = (3, 7)

Pointers = tuple[torch.Tensor | None, ...]
Launcher = Callable[[Pointers], None]


def refusals(device: torch.device, dtypes: tuple[torch.dtype, ...]) -> list[str]:
    if device.type != "cuda" and not (device.type == "cpu" and is_interpreted()):
        return [f"needs a GPU, not {device.type}"]
    if importlib.util.find_spec("triton") is None:
        return ["Triton is not installed"]
    if release() < _OLDEST:
        return ["needs Triton {}.{} or later".format(*_OLDEST)]
    if torch.bfloat16 in dtypes and is_interpreted():
        return ["Triton's interpreter gets torch.bfloat16 wrong"]
    return []


def bind(kernel: Any, programs: int, warps: int, example: Pointers, arguments: Sequence[int]) -> Launcher:
    """For pointers typed and aligned as the example's, on the GPU that is current now and at each launch."""
    grid = (programs, 1, 1)
    if is_interpreted() or release() < _FIRST_DIRECT:
        return lambda pointers: kernel[grid](*pointers, *arguments, num_warps=warps)
    compiled = kernel.warmup(*example, *arguments, grid=grid, num_warps=warps)
    # This loads the kernel. Given tensors and not addresses, Triton would ask the driver about each.
    run = compiled[grid]
    if release() > _LAST_BARE:
        return lambda pointers: run(*[None if t is None else t.data_ptr() for t in pointers], *arguments)
    run, device = functools.partial(compiled.run, *grid), torch.cuda.current_device()
    without_hooks = compiled.function, compiled.packed_metadata, None, None, None
    current_stream = torch._C._cuda_getCurrentRawStream
    return lambda pointers: run(
        current_stream(device),
        *without_hooks,
        *[None if t is None else t.data_ptr() for t in pointers],
        *arguments,
    )


def is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


@functools.cache
def release() -> tuple[int, ...]:
    import triton

    return Version(triton.__version__).release[:2]

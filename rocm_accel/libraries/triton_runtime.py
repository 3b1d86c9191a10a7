"""Whether Triton kernels can run at all, and the cheapest way to launch one."""

from __future__ import annotations

import functools
import importlib.util
import math
import os
import pkgutil
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import torch
from packaging.version import Version

from rocm_accel.reporting.reasons import Reason, unavailable, unsupported
from rocm_accel.system import devices, torch_internals
from rocm_accel.system.bounded_cache import BoundedCache

_OLDEST = (3, 2)
#: From here on a compiled kernel is called with the same arguments as its source.
_FIRST_DIRECT = (3, 3)
#: Up to here its ``run`` is known to take what Inductor gives it, which saves a third of a launch.
_LAST_BARE = (3, 7)
#: Triton specialises a kernel on whether its pointers are multiples of this many bytes.
_ALIGNMENT = 16
_UNITS_ON_A_DIE = {"gfx942": 38, "gfx950": 32}
#: Triton 3.9 warns if this is left unset, since its default is about to change.
COMPILER_OPTIONS = {"enable_fp_fusion": True}

Pointers = tuple[torch.Tensor | None, ...]
Launcher = Callable[[Pointers], None]


_launchers = BoundedCache(1024)


class Launch(NamedTuple):
    #: The kernel is named ``module:function``, beside its describer, since importing it imports Triton.
    kernel: str
    programs: int
    warps: int
    #: The kernel's arguments after its pointers, by name.
    arguments: Mapping[str, Any]
    compiler_options: Mapping[str, Any] = {}


class Target(NamedTuple):
    """What a kernel's tiles and grid may depend on."""

    #: A name such as ``gfx942``, or ``sm90`` on NVIDIA.
    architecture: str
    wave_size: int
    compute_units: int

    @property
    def is_amd(self) -> bool:
        return self.architecture.startswith("gfx")

    @property
    def xcds(self) -> int:
        """How many dies, each with a cache of its own, the compute units lie on. A partition has fewer."""
        return max(self.compute_units // _UNITS_ON_A_DIE.get(self.architecture, self.compute_units), 1)

    @property
    def max_warps(self) -> int:
        return 1024 // self.wave_size


def refusals(device: torch.device, dtypes: tuple[torch.dtype, ...]) -> list[Reason]:
    if device.type != "cuda" and not (device.type == "cpu" and is_interpreted()):
        return [unavailable(f"needs a GPU, not {device.type}")]
    if importlib.util.find_spec("triton") is None:
        return [unavailable("Triton is not installed")]
    if release() < _OLDEST:
        return [unavailable("needs Triton {}.{} or later".format(*_OLDEST))]
    if torch.bfloat16 in dtypes and is_interpreted():
        return [unsupported("Triton's interpreter gets torch.bfloat16 wrong")]
    return []


def target(device: torch.device) -> Target:
    """Choose tiles from this alone, since the cross-compiler replaces it to see each AMD GPU's launches."""
    return _target_of(device)


@functools.cache
def _target_of(device: torch.device) -> Target:
    if device.type != "cuda":
        # The interpreter gets AMD's tiles, since nothing else runs them before a user does.
        return Target("gfx942", wave_size=64, compute_units=2)
    gpu = torch.cuda.get_device_properties(device)
    architecture = devices.architecture(device) if torch.version.hip else f"sm{gpu.major}{gpu.minor}"
    return Target(architecture, getattr(gpu, "warp_size", 64), gpu.multi_processor_count)


def bind(
    kernel: Any,
    programs: int,
    warps: int,
    example: Pointers,
    by_name: Mapping[str, Any],
    **options: Any,
) -> Launcher:
    """Compile a kernel for tensors with the example's dtypes and device, and fix its other arguments.

    ``by_name`` holds the arguments after the pointers. ``options`` go to Triton's compiler.
    """
    arguments = [by_name[name] for name in kernel.arg_names[len(example) :]]
    grid, options = (programs, 1, 1), {"num_warps": warps, **COMPILER_OPTIONS, **options}
    if is_interpreted():
        # Triton 3.2's interpreter takes the compiler's options for arguments.
        options = {}
    device = next(tensor for tensor in example if tensor is not None).get_device()

    def launch_through_triton(pointers: Pointers) -> None:
        with torch.cuda.device(device):
            kernel[grid](*pointers, *arguments, **options)

    if is_interpreted() or release() < _FIRST_DIRECT:
        return launch_through_triton
    with torch.cuda.device(device):
        compiled = kernel.warmup(*example, *arguments, grid=grid, **options)
        # This loads the kernel.
        run = compiled[grid]
    current_device = torch_internals.find("current_device") or torch.cuda.current_device
    current_stream = torch_internals.find("current_raw_stream")
    is_bare = release() <= _LAST_BARE and current_stream is not None
    bare_run = functools.partial(compiled.run, *grid)
    without_hooks = compiled.function, compiled.packed_metadata, None, None, None

    def launch_directly(pointers: Pointers) -> None:
        # Given tensors and not addresses, Triton would ask the driver about each.
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in pointers]
        # Triton may have compiled for aligned pointers. Its own way in picks the right variant for others.
        if math.gcd(_ALIGNMENT, *addresses) != _ALIGNMENT or current_device() != device:
            launch_through_triton(pointers)
        elif is_bare:
            bare_run(current_stream(device), *without_hooks, *addresses, *arguments)
        else:
            run(*addresses, *arguments)

    return launch_directly


def launch(describe: Callable[..., Launch], pointers: tuple[Any, ...], *options: Hashable) -> None:
    """Runs a kernel on tensors that a back end has made itself, and binds it once for their shapes.

    ``describe`` gets the target, the pointers and the options. The first pointer is never None.
    """
    device = pointers[0].device
    key = (describe, device, options, *[None if t is None else (t.shape, t.dtype) for t in pointers])
    if (launcher := _launchers.get(key)) is None:
        name, programs, warps, arguments, compiler_options = describe(target(device), *pointers, *options)
        if not programs:
            return
        kernel = pkgutil.resolve_name(f"{describe.__module__.rpartition('.')[0]}.{name}")
        launcher = _launchers.keep(
            key, bind(kernel, programs, warps, pointers, arguments, **compiler_options)
        )
    launcher(pointers)


def is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


@functools.cache
def release() -> tuple[int, ...]:
    import triton

    return Version(triton.__version__).release[:2]

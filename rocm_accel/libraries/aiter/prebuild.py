"""Building AITER's modules ahead of time, with or without a GPU. This runs only in a child process.

Which module a call needs depends on AITER's version and the architecture. So we make the calls, let
AITER choose and build, and stop it before it launches anything.
"""

from __future__ import annotations

import contextlib
import importlib
import mmap
import os
import re
import shlex
import sys
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
from packaging.version import Version

from rocm_accel import registry
from rocm_accel.libraries.aiter import builds, installation
from rocm_accel.libraries.aiter.installation import Install
from rocm_accel.ops.attention.call import CAUSAL, FULL, AttentionCall, AttentionResult, Segments, Window
from rocm_accel.ops.rope.call import RopeCall, RopeForm
from rocm_accel.reasons import Reason, Unusable

#: Before, every op makes a tensor on the GPU.
_BUILDS_WITHOUT_A_GPU = Version("0.1.5.post3")
#: Each with its layout, its number of tensors, and whether the table holds angles.
_ROPE_FORMS = {
    "angles": ("sbhd", 1, True),
    "cos and sin": ("sbhd", 1, False),
    "angles, two tensors": ("sbhd", 2, True),
    "cos and sin, two tensors": ("sbhd", 2, False),
    "packed": ("thd", 1, True),
    "image": ("bshd", 1, False),
}
_MASKS = {"full": FULL, "causal": CAUSAL, "window": Window(4, 0)}
#: On either side of the sizes at which AITER moves between its CK and assembly kernels.
_LENGTHS, _HEAD_DIMS = (9, 130, 512), ((64, 64), (128, 128), (192, 128), (256, 256))


class Step(NamedTuple):
    op: str
    direction: str
    options: tuple[str, ...]


class _Loaded(Exception):
    pass


def steps() -> list[Step]:
    attention = product(
        ("bfloat16", "float16"), ("dense", "packed"), _MASKS, ("", "dropout"), ("", "deterministic")
    )
    variants: list[tuple[str, tuple[str, ...]]] = [("rope", (form,)) for form in _ROPE_FORMS]
    variants += [("attention", tuple(filter(None, options))) for options in attention]
    return [
        Step(op, direction, options)
        for op, options in variants
        for direction in ("forward", "backward")
        if direction == "backward" or "deterministic" not in options
    ]


def variables_for(architecture: str, scratch: Path) -> dict[str, str]:
    """For a child that builds for a GPU which is not there. Some versions ask ``rocminfo`` regardless."""
    rocminfo = scratch / "rocminfo"
    rocminfo.write_text(f"#!/bin/sh\necho {shlex.quote(f'  Name: {architecture}')}\n")
    rocminfo.chmod(0o700)
    path = os.pathsep.join([str(scratch), os.environ.get("PATH", os.defpath)])
    return {"GPU_ARCHS": architecture, "PATH": path}


def why_not_for(install: Install, architecture: str, has_gpu: bool) -> str | None:
    if not has_gpu and install.version is not None and install.version < _BUILDS_WITHOUT_A_GPU:
        return f"{install} needs a GPU even to build: upgrade it, or run this on the GPU's machine"
    for module in sorted(install.jit_folder().glob("*.so")):
        if (built_for := _architectures_in(module)) and architecture not in built_for:
            return (
                f"{module} was built for {', '.join(sorted(built_for))}, and AITER keeps one file for each "
                f"module: delete the built modules, or set AITER_JIT_DIR to a folder for {architecture}"
            )
    return None


def _architectures_in(module: Path) -> set[str]:
    with (
        contextlib.suppress(OSError, ValueError),
        module.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
    ):
        return {name.decode() for name in re.findall(rb"amdhsa--(gfx[0-9a-f]+)", content)}
    return set()


def load_core() -> None:
    install = installation.find()
    if isinstance(install, Reason):
        raise Unusable(install.text, install.remedy)
    builds.guard(install, builds.STALE_SECONDS, True)
    if "aiter" not in sys.modules and not torch.cuda.is_available() and "GPU_ARCHS" in os.environ:
        _name_the_gpu_to_triton(os.environ["GPU_ARCHS"])
    importlib.import_module("aiter")


def _name_the_gpu_to_triton(architecture: str) -> None:
    """AITER's import asks it, and some versions then come up without their HIP ops."""
    with contextlib.suppress(ImportError):
        from triton.backends.compiler import GPUTarget
        from triton.runtime import driver

        target = GPUTarget("hip", architecture, 64 if architecture.startswith("gfx9") else 32)
        driver.set_active(SimpleNamespace(get_current_target=lambda: target))


def build(step: Step) -> None:
    load_core()
    backend: Any = registry.backend(step.op, "aiter")
    # Should a version launch without asking for its module, its kernel must find memory that it can read.
    device = torch.device("cuda" if torch.version.hip and torch.cuda.is_available() else "cpu")
    if step.op == "rope":
        rotation = _rope_call(step, device)
        backend.prepare(rotation.kind())
        with _stopping_once_loaded():
            backend.forward(rotation)
        return
    for call in _attention_calls(step, device):
        backend.prepare(call.kind())
        with _stopping_once_loaded(), _determinism("deterministic" in step.options):
            if step.direction == "forward":
                backend.forward(call)
            else:
                result = _empty_result(call)
                backend.backward(call, result, result.out, False)


@contextlib.contextmanager
def _stopping_once_loaded() -> Iterator[None]:
    core = importlib.import_module("aiter.jit.core")
    get_module = core.get_module

    def stop_after(name: str) -> Any:
        # Where this raises, AITER builds the module and asks again.
        module = get_module(name)
        if name.startswith(installation.CORE_PREFIX):
            return module
        raise _Loaded

    with mock.patch.object(core, "get_module", stop_after), contextlib.suppress(_Loaded):
        yield


@contextlib.contextmanager
def _determinism(on: bool) -> Iterator[None]:
    torch.use_deterministic_algorithms(on)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def _rope_call(step: Step, device: torch.device) -> RopeCall:
    layout, count, angles = _ROPE_FORMS[step.options[0]]
    x = torch.zeros((4, 4, 1, 16)[layout == "thd" :], dtype=torch.bfloat16, device=device)
    form = RopeForm(layout, 8, image_width=2 * (layout == "bshd"), transposed=step.direction == "backward")
    table = x.new_zeros(4, 8, dtype=torch.float32)
    bounds = torch.tensor([0, 4], dtype=torch.int32, device=device) if layout == "thd" else None
    return RopeCall((x,) * count, table, None if angles else table, form, x.dtype, cu_seqlens=bounds)


def _attention_calls(step: Step, device: torch.device) -> Iterator[AttentionCall]:
    dtype, form, mask = getattr(torch, step.options[0]), step.options[1], step.options[2]
    for length, (key_dim, value_dim) in product(_LENGTHS, _HEAD_DIMS):
        tokens = (length,) if form == "packed" else (1, length)
        q, k, v = (
            torch.zeros(*tokens, 2, n, dtype=dtype, device=device) for n in (key_dim, key_dim, value_dim)
        )
        segments = Segments.of([length], [length], device) if form == "packed" else None
        yield AttentionCall(q, k, v, 1.0, _MASKS[mask], segments, dropout=0.1 * ("dropout" in step.options))


def _empty_result(call: AttentionCall) -> AttentionResult:
    lse = torch.zeros_like(call.query[..., 0], dtype=torch.float32).transpose(-1, -2)
    state = (lse.new_zeros(2, dtype=torch.int64),) if call.dropout else ()
    return AttentionResult(torch.zeros_like(call.value), lse, state)

"""Building AITER's modules ahead of time, with or without a GPU. This runs only in a child process.

Which module a call needs depends on AITER's version and the architecture. So we make the calls, let
AITER choose and build, and stop it before it launches anything.
"""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import mmap
import os
import re
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from rocm_accel.libraries.aiter import builds, hip, installation
from rocm_accel.libraries.aiter.installation import Install
from rocm_accel.system.torch_internals import TorchDispatchMode


class _Loaded(Exception):
    """AITER has built and loaded a call's module, and was about to launch its kernel."""


def variables_for(architecture: str, scratch: Path) -> dict[str, str]:
    """Return the environment for building without the GPU. Some versions ask ``rocminfo`` regardless."""
    rocminfo = scratch / "rocminfo"
    rocminfo.write_text(f"#!/bin/sh\necho {shlex.quote(f'  Name: {architecture}')}\n")
    rocminfo.chmod(0o700)
    path = os.pathsep.join([str(scratch), os.environ.get("PATH", os.defpath)])
    return {"GPU_ARCHS": architecture, "PATH": path}


def why_not_for(install: Install, architecture: str) -> str | None:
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
    install = installation.require()
    builds.guard(install, True)
    if "aiter" not in sys.modules and not torch.cuda.is_available() and (name := os.environ.get("GPU_ARCHS")):
        # AITER's import asks Triton for the GPU, and some versions lose their HIP ops if there is none.
        with contextlib.suppress(ImportError):
            from triton.backends.compiler import GPUTarget
            from triton.runtime import driver

            target = GPUTarget("hip", name, 64 if name.startswith("gfx9") else 32)
            driver.set_active(SimpleNamespace(get_current_target=lambda: target))
    hip.import_aiter(install)


@contextlib.contextmanager
def without_launching() -> Iterator[None]:
    """Make each call of AITER build and load its module, and then return zeros."""
    core = importlib.import_module("aiter.jit.core")
    get_module, open_library, empty = core.get_module, ctypes.CDLL, torch.empty

    def stop_after(name: str) -> Any:
        # Where this raises, AITER builds the module and asks again.
        module = get_module(name)
        if name.startswith(installation.CORE_PREFIX):
            return module
        raise _Loaded

    def stop_before(path: Any, *args: Any, **kwargs: Any) -> Any:
        # From 0.1.18 AITER opens some of its modules as plain libraries, once it has built them.
        if path and Path(path).parent == Path(core.get_user_jit_dir()):
            raise _Loaded
        return open_library(path, *args, **kwargs)

    def empty_off_the_gpu(*size: Any, device: Any = None, **options: Any) -> torch.Tensor:
        return empty(*size, device="cpu" if device == "cuda" else device, **options)

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(core, "get_module", stop_after))
        stack.enter_context(mock.patch.object(ctypes, "CDLL", stop_before))
        if not torch.cuda.is_available():
            # Some calls ask for the stream, and make a dummy tensor on the GPU, before they build.
            stack.enter_context(mock.patch.object(torch.cuda, "current_stream"))().cuda_stream = 0
            stack.enter_context(mock.patch.object(torch, "empty", empty_off_the_gpu))
        with _ZerosOnceLoaded(), contextlib.suppress(_Loaded):
            yield


class _ZerosOnceLoaded(TorchDispatchMode):  # type: ignore[misc]
    """Each of AITER's functions is a torch op, which gives its results' shapes on the meta device."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with contextlib.suppress(_Loaded, builds.BuildFailed):
            return func(*args, **kwargs or {})
        device = next(x.device for x in args if isinstance(x, torch.Tensor))
        try:
            results = func(*map(_on_meta, args), **{name: _on_meta(x) for name, x in (kwargs or {}).items()})
        except Exception as error:
            # Early releases get this wrong for some backward ops, after which there is nothing more to build.
            raise _Loaded from error
        if isinstance(results, torch.Tensor):
            return torch.zeros_like(results, device=device)
        return results and tuple(torch.zeros_like(x, device=device) for x in results)


def _on_meta(argument: object) -> object:
    return argument.to("meta") if isinstance(argument, torch.Tensor) else argument

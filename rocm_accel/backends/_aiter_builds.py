"""Keeping AITER's just-in-time builds in check. This runs only in a trial's child process."""

from __future__ import annotations

import functools
import time
from pathlib import Path
from types import ModuleType
from typing import Any

from ._aiter_install import Install
from ._base import Hazard, Unusable

BUILD_REMEDY = "name the back end once to build it"
#: One CK source file can take minutes, during which a live build writes nothing.
STALE_SECONDS = 900.0
_POLL_SECONDS = 0.5


def hazard(install: Install, scope: str, runs_kernels: bool) -> Hazard:
    # With the built modules in the key, a verdict cannot outlive the files that it was reached with.
    identity = (str(install.folder), str(install.version), scope, *install.built_modules())
    return Hazard("aiter", identity, runs_kernels, functools.partial(_guard, install, STALE_SECONDS))


def _guard(install: Install, stale_seconds: float, may_build: bool) -> None:
    import wrapt

    def patch(core: ModuleType) -> None:
        build = core.build_module

        def guarded_build(md_name: str, *args: Any, **kwargs: Any) -> Any:
            if not may_build:
                raise Unusable(f"{md_name} is not built: {BUILD_REMEDY}")
            if _waited_for_another_build(install.jit_folder(), md_name, stale_seconds):
                return None
            return build(md_name, *args, **kwargs)

        core.build_module = guarded_build  # type: ignore[attr-defined]

    wrapt.register_post_import_hook(patch, "aiter.jit.core")


def _waited_for_another_build(jit_folder: Path, module: str, stale_seconds: float) -> bool:
    """AITER would wait on a lock for ever, or delete it. It may be a live job's on another machine."""
    lock = jit_folder / "build" / f"lock_{module}"
    while lock.exists():
        if time.time() - _last_activity(lock, lock.with_name(module)) > stale_seconds:
            raise Unusable(f"the build lock {lock} looks stale: delete it if no job is building")
        time.sleep(_POLL_SECONDS)
        if not lock.exists():
            return (jit_folder / f"{module}.so").exists()
    return False


def _last_activity(lock: Path, build_folder: Path) -> float:
    try:
        return max(path.stat().st_mtime for path in (lock, *build_folder.rglob("*")))
    except OSError:
        # Files come and go while a build runs.
        return time.time()

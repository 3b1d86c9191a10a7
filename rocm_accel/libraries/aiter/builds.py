"""Keeping AITER's just-in-time builds in check. The guard runs only in a child process."""

from __future__ import annotations

import functools
import os
import time
from pathlib import Path
from types import ModuleType
from typing import Any

from rocm_accel.libraries.aiter.installation import Install
from rocm_accel.libraries.hazard import Hazard
from rocm_accel.reasons import Code, Reason, Unusable, opt_in

BUILD_REMEDY = "run rocm-accel warmup"
#: One CK source file can take minutes, during which a live build writes nothing.
STALE_SECONDS = 900.0
_POLL_SECONDS = 0.5


def hazard(install: Install, scope: str, runs_kernels: bool) -> Hazard:
    # With these files in the key, a verdict cannot outlive the state that it was reached in.
    identity = (
        str(install.folder),
        str(install.version),
        scope,
        *install.built_modules(),
        *map(str, install.build_locks()),
    )
    return Hazard("aiter", identity, runs_kernels, functools.partial(guard, install, STALE_SECONDS))


@functools.cache
def guard(install: Install, stale_seconds: float, may_build: bool) -> None:
    import wrapt

    def patch(core: ModuleType) -> None:
        build = core.build_module

        def guarded_build(md_name: str, *args: Any, **kwargs: Any) -> Any:
            if not may_build:
                raise Unusable(f"{md_name} is not built", BUILD_REMEDY, Code.NOT_BUILT)
            if _waited_for_another_build(install, md_name, stale_seconds):
                return None
            return build(md_name, *args, **kwargs)

        core.build_module = guarded_build  # type: ignore[attr-defined]

    wrapt.register_post_import_hook(patch, "aiter.jit.core")


def _waited_for_another_build(install: Install, module: str, stale_seconds: float) -> bool:
    """AITER would wait on a lock for ever, or delete it. It may be a live job's on another machine."""
    has_waited = False
    while locks := install.build_locks(module):
        if is_stale(install, module, locks, stale_seconds):
            raise Unusable(
                f"a build lock looks stale; if no job is building, delete {' and '.join(map(str, locks))}"
            )
        has_waited = True
        time.sleep(_POLL_SECONDS)
    return has_waited and module in install.built_modules()


def is_stale(install: Install, module: str, locks: list[Path], stale_seconds: float) -> bool:
    return time.time() - _last_activity(locks, install.jit_folder() / "build" / module) > stale_seconds


def _last_activity(locks: list[Path], build_folder: Path) -> float:
    try:
        return max(path.stat().st_mtime for path in (*locks, *build_folder.rglob("*")))
    except OSError:
        # Files come and go while a build runs.
        return time.time()


def why_it_would_rebuild() -> Reason | None:
    return (
        None if os.environ.get("AITER_REBUILD", "0") == "0" else opt_in("AITER_REBUILD would start a build")
    )

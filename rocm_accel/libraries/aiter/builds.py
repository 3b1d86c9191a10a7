"""Keeping AITER's just-in-time builds in check. The guard runs only in a child process."""

from __future__ import annotations

import functools
import inspect
import os
import re
import time
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from rocm_accel.libraries.aiter.installation import Install
from rocm_accel.libraries.hazard import Hazard
from rocm_accel.reporting.reasons import Code, Reason, Unusable, opt_in

BUILD_REMEDY = "run rocm-accel warmup"
TRUNCATION_REMEDY = (
    "AITER's own builds truncate bf16; set AITER_JIT_DIR to an empty folder, for your jobs too, "
    "and run rocm-accel warmup, whose builds round"
)
#: The compiler's macros. Their default, 2, truncates fp32 to bf16, and 0 rounds.
_ROUNDING = {"CK_TILE_FLOAT_TO_BFLOAT16_DEFAULT": "0", "OPUS_FP32_to_BF16_DEFAULT": "0"}
#: One CK source file can take minutes, during which a live build writes nothing.
STALE_SECONDS = 900.0
_POLL_SECONDS = 0.5


class Failure(NamedTuple):
    #: The compiler's first error, without its place in the source.
    cause: str
    log: Path | None


class BuildFailed(Unusable):
    pass


#: By module, the builds that have failed in this process. None is tried twice.
failures: dict[str, Failure] = {}


def error_of(module: str) -> BuildFailed:
    cause, log = failures[module]
    return BuildFailed(f"{module} did not build ({cause})", f"see the full log, {log}")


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

    os.environ.update(_ROUNDING)
    install.find_builds_at_import()
    built_before = install.built_modules()

    def patch(core: ModuleType) -> None:
        build = core.build_module

        def guarded_build(md_name: str, *args: Any, **kwargs: Any) -> Any:
            if not may_build:
                raise Unusable(f"{md_name} is not built", BUILD_REMEDY, Code.NOT_BUILT)
            if md_name in failures:
                raise error_of(md_name)
            # Another rank may have finished the module since AITER looked for it.
            has_waited = _wait_for_other_builds(install, md_name, stale_seconds)
            if md_name in install.built_modules() and (has_waited or md_name not in built_before):
                return None
            arguments = inspect.signature(build).bind(md_name, *args, **kwargs).arguments
            # Only some of AITER's modules take the macros from the environment.
            flags = [f"-D{name}={value}" for name, value in _ROUNDING.items()]
            arguments["flags_extra_hip"] = [*arguments["flags_extra_hip"], *flags]
            try:
                return build(**arguments)
            # Older releases exit. An exit with no cause is this process being told to stop.
            except (Exception, SystemExit) as error:
                if isinstance(error, SystemExit) and error.__cause__ is None:
                    raise
                failures[md_name] = _logged(install, md_name, error.__cause__ or error)
                raise error_of(md_name) from error

        core.build_module = guarded_build  # type: ignore[attr-defined]

    wrapt.register_post_import_hook(patch, "aiter.jit.core")


def _logged(install: Install, module: str, error: BaseException) -> Failure:
    """The compiler's output is the error's text, and AITER keeps no copy."""
    output = f"{type(error).__name__}: {error}"
    log = install.jit_folder() / "build" / f"{module}.log"
    log.write_text(f"{output}\n")
    first_error = re.search(r"(fatal )?error: .*", output)
    return Failure(first_error[0] if first_error else output.partition("\n")[0], log)


def _wait_for_other_builds(install: Install, module: str, stale_seconds: float) -> bool:
    """AITER would wait on a lock for ever, or delete it. It may be a live job's on another machine."""
    has_waited = False
    while locks := install.build_locks(module):
        if is_stale(install, module, locks, stale_seconds):
            raise Unusable(
                f"a build lock looks stale; if no job is building, delete {' and '.join(map(str, locks))}"
            )
        has_waited = True
        time.sleep(_POLL_SECONDS)
    return has_waited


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

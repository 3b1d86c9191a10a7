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
from rocm_accel.reporting.reasons import Code, Reason, Unusable

BUILD_REMEDY = "run rocm-accel warmup"
TRUNCATION_REMEDY = (
    "AITER's own builds truncate bf16; set AITER_JIT_DIR to an empty folder, for your jobs too, "
    "and run rocm-accel warmup, whose builds round"
)
#: These compiler macros say how fp32 becomes bf16. Their default, 2, truncates, and 0 rounds.
_ROUNDING = {"CK_TILE_FLOAT_TO_BFLOAT16_DEFAULT": "0", "OPUS_FP32_to_BF16_DEFAULT": "0"}
#: One CK source file can take minutes, during which a live build writes nothing.
STALE_SECONDS = 900.0


class Failure(NamedTuple):
    #: The compiler's first error, without its place in the source.
    cause: str
    log: Path | None


class BuildFailed(Unusable):
    """A module did not compile. ``warmup`` goes on to build the others."""


#: The modules whose builds have failed in this process are kept, so that none is tried twice.
failures: dict[str, Failure] = {}


def error_of(module: str) -> BuildFailed:
    cause, log = failures[module]
    return BuildFailed(f"{module} did not build ({cause})", f"see the full log, {log}")


def hazard(install: Install, scope: str, runs_kernels: bool) -> Hazard:
    # With these files in the key, a verdict cannot outlive the state that it was reached in.
    files = (*install.built_modules(), *map(str, install.build_locks()))
    identity = (str(install.folder), str(install.version), scope, *files)
    return Hazard("aiter", identity, runs_kernels, functools.partial(guard, install))


@functools.cache
def guard(install: Install, may_build: bool) -> None:
    """Make AITER's builds round to bf16, wait for other ranks, and start only if ``may_build``."""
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
            has_waited = _wait_for_other_builds(install, md_name)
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
    """Write the error's text to a log, because it is the compiler's output and AITER keeps no copy."""
    output = f"{type(error).__name__}: {error}"
    log = install.jit_folder() / "build" / f"{module}.log"
    log.write_text(f"{output}\n")
    first_error = re.search(r"(fatal )?error: .*", output)
    return Failure(first_error[0] if first_error else output.partition("\n")[0], log)


def _wait_for_other_builds(install: Install, module: str) -> bool:
    """Wait here, as AITER would wait for ever or delete a lock that a job on another machine may hold."""
    has_waited = False
    while locks := install.build_locks(module):
        if is_stale(install, module, locks, STALE_SECONDS):
            names = " and ".join(map(str, locks))
            raise Unusable(f"a build lock looks stale; if no job is building, delete {names}")
        has_waited = True
        time.sleep(0.5)
    return has_waited


def is_stale(install: Install, module: str, locks: list[Path], stale_seconds: float) -> bool:
    written = (install.jit_folder() / "build" / module).rglob("*")
    try:
        return all(time.time() - path.stat().st_mtime > stale_seconds for path in (*locks, *written))
    except OSError:
        # Files come and go while a build runs.
        return False


def why_it_would_rebuild() -> Reason | None:
    is_set = os.environ.get("AITER_REBUILD", "0") != "0"
    return Reason(Code.OPT_IN, "AITER_REBUILD would start a build", "unset it") if is_set else None

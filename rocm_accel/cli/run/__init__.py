"""``rocm-accel run``. It imports neither torch nor a host, and leaves stdout to the program."""

from __future__ import annotations

import argparse
import json
import os
import shutil
import site
import sys
import tempfile
from pathlib import Path
from unittest import mock

from rocm_accel import registry, settings
from rocm_accel.cli import errors
from rocm_accel.cli.errors import UsageError
from rocm_accel.cli.run import supervisor
from rocm_accel.reporting import gathering
from rocm_accel.reporting.report import Report

_OPTIONS = ("anywhere", "strict", "unpad", "low_memory", "hosts")
_NO_REPORT = (
    "no process left a report. Unless one has said why above, none ran a Python that has rocm_accel, "
    "on this machine, to its normal end."
)


def run(arguments: argparse.Namespace) -> int:
    command, variables = _command(arguments), _variables(arguments)
    if arguments.report:
        errors.check_writable(arguments.report)
    with tempfile.TemporaryDirectory(prefix="rocm_accel-", ignore_cleanup_errors=True) as folder:
        try:
            code = supervisor.run(command, {**os.environ, **variables, gathering.VARIABLE: folder})
        except OSError as error:
            print(f"rocm-accel: cannot run {command[0]!r}: {error.strerror}", file=sys.stderr)
            return 127 if isinstance(error, FileNotFoundError) else 126
        report = gathering.merge(Path(folder))
    _show(report, code, arguments)
    # The variables are empty where ROCM_ACCEL is off, which asks for nothing to be routed.
    is_strict = variables and (arguments.strict or settings.read_switch("ROCM_ACCEL_STRICT"))
    routes = report.to_dict()["routes"] if report else ()
    if is_strict and code == 0 and all(route["backend"] == registry.HOST_BACKEND for route in routes):
        print("rocm-accel: the run is strict, and no call was routed to a back end", file=sys.stderr)
        return 1
    return supervisor.end_like(code)


def _command(arguments: argparse.Namespace) -> list[str]:
    words = arguments.program
    if arguments.module is not None:
        if not arguments.module:
            raise UsageError("-m needs the name of a module")
        return [sys.executable, "-m", *arguments.module, *words]
    words = words[words[:1] == ["--"] :]
    if not words:
        raise UsageError("run needs a script, -m and a module, or a command")
    if not words[0].endswith(".py") or (not os.path.exists(words[0]) and shutil.which(words[0])):
        return words
    if not os.path.exists(words[0]):
        raise UsageError(f"there is no script {words[0]!r}")
    return [sys.executable, "--", *words]


def _variables(arguments: argparse.Namespace) -> dict[str, str]:
    given = {name: value for name in (*_OPTIONS, *registry.all_ops()) if (value := getattr(arguments, name))}
    variables = {
        f"ROCM_ACCEL_{name.upper()}": "1" if value is True else value for name, value in given.items()
    }
    if arguments.plan:
        variables[settings.PLAN_VARIABLE] = str(arguments.plan.absolute())
    # At a worker's start a bad setting is only a line of output, and the job would go on without us.
    with mock.patch.dict(os.environ, variables), errors.settings_checked():
        settings.resolve_strictly(**given)
        if settings.read_switch("ROCM_ACCEL") is False:
            print("rocm-accel: ROCM_ACCEL is off, so the program runs as it is", file=sys.stderr)
            return {}
    if not _has_start_up_hook():
        folders = (Path(__file__).with_name("hook"), os.environ.get("PYTHONPATH"))
        variables["PYTHONPATH"] = os.pathsep.join(str(folder) for folder in folders if folder)
    return {**variables, "ROCM_ACCEL": "1"}


def _has_start_up_hook() -> bool:
    """Python does not read it where the package was installed with ``--target``, or is only on the path."""
    folders = [*site.getsitepackages(), *[site.getusersitepackages()] * bool(site.ENABLE_USER_SITE)]
    return any(Path(folder, "rocm_accel_startup.pth").is_file() for folder in folders)


def _show(report: Report | None, code: int, arguments: argparse.Namespace) -> None:
    if report is None:
        killed = f"no process left a report: the program was killed by signal {-code}."
        print(f"rocm-accel: {killed if code < 0 else _NO_REPORT}", file=sys.stderr)
        return
    as_json = json.dumps(report.to_dict(), indent=2)
    print(as_json if arguments.json else f"\n{report}", file=sys.stderr)
    try:
        if arguments.report:
            errors.write(arguments.report, as_json)
    except UsageError as error:
        # The exit code is the program's.
        print(f"rocm-accel: {error}", file=sys.stderr)

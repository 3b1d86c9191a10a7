"""Telling from the facts what is wrong, and what to do about it."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from typing import Any

from rocm_accel import control
from rocm_accel.cli.doctor import system
from rocm_accel.libraries.aiter import builds, installation
from rocm_accel.reporting.findings import Finding
from rocm_accel.reporting.reasons import Code, Reason
from rocm_accel.routing.tuning import why_foreign
from rocm_accel.settings import Settings

SLOW_MODEL = "slow-model"
_GET_TORCH = "install the ROCm build of torch, from https://pytorch.org/get-started/locally/"
_GET_AITER = (
    "AITER is optional, and often the fastest. Never pip install aiter: that is an unrelated package. "
    f"Instead, {installation.INSTALL_REMEDY}"
)
_FIRMWARE_FIXED_IN = (6, 2, 4)
_VISIBILITY = ("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")


def about_torch_failure(failure: str) -> Finding:
    message = f"torch cannot be imported: {failure}"
    if "liblzma" in failure:
        remedy = "AOTriton links to liblzma: apt install liblzma5, or dnf install xz-libs"
        return Finding("problem", "liblzma-missing", message, remedy)
    return Finding("problem", "torch-broken", message, _GET_TORCH)


def about_kernel_failure(architecture: str, failure: str) -> Finding:
    message = f"torch cannot run its own kernels on {architecture}: {failure}"
    return Finding("problem", "torch-broken", message, f"install a torch that is built for {architecture}")


def about_the_gpu(torch: dict[str, Any], amd_gpus: list[str], anywhere: bool) -> Iterator[Finding]:
    if torch["platform"] == "rocm":
        return
    if amd_gpus and torch["build"] != "rocm":
        message = f"this machine has a {amd_gpus[0]}, but its torch is a {torch['build'].upper()} build"
        yield Finding("problem", "wrong-torch", message, f"pip uninstall torch triton, then {_GET_TORCH}")
    elif amd_gpus:
        hiding = [f"check {name}={os.environ[name]!r}" for name in _VISIBILITY if name in os.environ]
        remedy = system.why_no_access() or "; ".join(hiding) or "see whether rocminfo lists it"
        yield Finding("problem", "gpu-hidden", f"torch cannot see this machine's {amd_gpus[0]}", remedy)
    elif not anywhere:
        remedy = "check the amdgpu driver; to try the library on this machine, set ROCM_ACCEL_ANYWHERE=1"
        yield Finding("problem", "no-amd-gpu", "there is no AMD GPU, so nothing would be routed", remedy)


def about_firmware(architectures: list[str], rocm: str | None, torch_version: str) -> Iterator[Finding]:
    # torch.version.hip cannot tell 6.2.4 from its predecessors, but the wheel's name can.
    in_wheel = re.search(r"\+rocm(\d+(?:\.\d+)+)", torch_version)
    version = rocm or (in_wheel and in_wheel[1])
    if "gfx1100" in architectures and version and tuple(map(int, version.split("."))) < _FIRMWARE_FIXED_IN:
        message = (
            f"attention on gfx1100 needs the firmware of ROCm 6.2.4 or later, and this is ROCm {version}"
        )
        remedy = f"upgrade the host's amdgpu driver, and {'the ROCm' if rocm else 'the torch'} that runs here"
        yield Finding("problem", "old-firmware", message, remedy)


def about_aiter() -> Iterator[Finding]:
    install = installation.find()
    if isinstance(install, Reason):
        code = {Code.WRONG_PACKAGE: "wrong-aiter", Code.TOO_OLD: "old-aiter"}.get(install.code, "no-aiter")
        first_step = "pip uninstall aiter. " * (code == "wrong-aiter")
        yield Finding("advice", code, install.text, first_step + _GET_AITER)
        return
    for lock in install.build_locks():
        module = lock.parents[1].name if lock.name == "lock" else lock.name.removeprefix("lock_")
        if builds.is_stale(install, module, [lock], builds.STALE_SECONDS):
            message = f"the build lock {lock} looks stale, and AITER may wait on it for ever"
            yield Finding("problem", "stale-lock", message, "if no job is building, delete it")


def about_hosts(hosts: dict[str, dict[str, Any]]) -> Iterator[Finding]:
    for name, host in hosts.items():
        if host["state"] == "broken":
            yield Finding("problem", "host-broken", f"{name} cannot be imported", host["reason"])
        elif host["state"] == "unsupported":
            reason = control.ADAPTERS[name].why_nothing_to_patch()
            if reason and reason.code is Code.WRONG_PACKAGE:
                yield Finding("advice", f"wrong-{name}", reason.text, reason.remedy)


def about_backends(rows: list[dict[str, Any]], failures: dict[str, str]) -> Iterator[Finding]:
    for row in rows:
        if row["state"] == "failed":
            message = f"the {row['op']} back end {row['backend']} failed: {row['reason']}"
            yield Finding("problem", "backend-failed", message, "rocm-accel verify writes a report for a bug")
    if failures:
        message = "these kinds of call are barred:" + "".join(f"\n{name}" for name in failures)
        # A run of verify leaves some back ends out unless they are named.
        barred = dict.fromkeys(re.findall(r" on ([\w-]+):", message))
        command = "rocm-accel verify" + "".join(f" --backend {name}" for name in barred)
        yield Finding("advice", "barred", message, f"after a repair, {command} clears them")


def about_the_plan(settings: Settings, machine: dict[str, str | None]) -> Iterator[Finding]:
    if settings.plan and (reason := why_foreign(settings.plan, machine)):
        yield Finding("advice", "foreign-plan", reason.text, reason.remedy)

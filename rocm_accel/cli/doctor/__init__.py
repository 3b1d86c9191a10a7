"""``rocm-accel doctor``. This process imports torch only after a child process has survived doing so."""

from __future__ import annotations

import argparse
import json
import platform
from collections.abc import Iterator
from typing import Any

from tqdm import tqdm

from rocm_accel import control, registry
from rocm_accel.adapters.base import installed_version
from rocm_accel.cli.doctor import diagnosis, display, fla_faults, system
from rocm_accel.libraries.aiter import installation
from rocm_accel.reporting.findings import Finding
from rocm_accel.reporting.reasons import Reason
from rocm_accel.settings import Settings, read_switch, resolve_strictly
from rocm_accel.system.child_process import START_SECONDS, Child, ChildFailed
from rocm_accel.version import __version__

_FORMAT_VERSION = 1
_DEFAULTS = Settings(False, False, {}, tuple(registry.HOSTS))


def run(arguments: argparse.Namespace) -> int:
    amd_gpus, aiter = system.amd_architectures(), installation.find()
    # Until the child has imported a host, its row comes from its files.
    control.apply(_DEFAULTS)
    results: dict[str, Any] = {
        "format_version": _FORMAT_VERSION,
        "gpu": {"name": None, "count": len(amd_gpus), "architecture": next(iter(amd_gpus), None)},
        "versions": {
            "rocm-accel": __version__,
            "python": platform.python_version(),
            "rocm": system.rocm_version(),
            "hip": None,
            "torch": installed_version("torch"),
            "triton": None,
            "aiter": None if isinstance(aiter, Reason) else str(aiter.version or "unknown"),
            "aotriton": None,
        },
        "hosts": control.report().to_dict()["hosts"],
        "backends": [],
        "model": None,
    }
    control.disable()
    with Child() as child, tqdm(total=3, desc="doctor", leave=False, disable=None) as progress:
        findings = list(_examine(child, arguments.model, amd_gpus, results, progress))
    for host in results["hosts"].values():
        if host["state"] in ("patched", "waiting"):
            host.update(state="usable", reason=None)
    findings.sort(key=lambda finding: finding.severity != "problem")
    results["findings"] = [finding._asdict() for finding in findings]
    print(json.dumps(results, indent=2) if arguments.json else display.format_results(results))
    return int(any(finding.severity == "problem" for finding in findings))


def _examine(
    child: Child, model: str | None, amd_gpus: list[str], results: dict[str, Any], progress: tqdm[Any]
) -> Iterator[Finding]:
    """Fills in the results as far as it gets."""
    settings = _DEFAULTS
    try:
        settings = resolve_strictly()
        if read_switch("ROCM_ACCEL") is False:
            yield Finding("advice", "switched-off", "ROCM_ACCEL is off, so enable() does nothing", "unset it")
    except ValueError as error:
        yield Finding("problem", "bad-setting", str(error), "correct the variable, or unset it")

    torch: dict[str, Any] = {}
    try:
        torch = child.call(START_SECONDS, _torch_facts)
    except ChildFailed as failure:
        yield diagnosis.about_torch_failure(str(failure))
    progress.update()
    if torch:
        from rocm_accel.cli.doctor import probing

        machine, architecture = torch["machine"], torch["machine"]["architecture"]
        results["versions"] |= {name: machine[name] for name in ("torch", "triton", "aotriton")}
        results["versions"]["hip"] = machine["rocm"]
        if torch["gpus"] or torch["platform"] == "rocm":
            results["gpu"].update(name=torch["device"], count=torch["gpus"], architecture=architecture)
        for name, row in results["hosts"].items():
            results["hosts"][name] = probing.host_row(child, name, row)
        progress.update()
        try:
            results["backends"] = probing.backend_rows(child, torch["dtype"])
            progress.update()
            results["model"] = model and probing.model_routes(child, model, settings)
        except ChildFailed as failure:
            yield diagnosis.about_kernel_failure(architecture, str(failure))
        for slow in results["model"]["slow"] if results["model"] else ():
            yield Finding("advice", diagnosis.SLOW_MODEL, slow["reason"], slow["remedy"])
        yield from diagnosis.about_the_gpu(torch, amd_gpus, settings.anywhere)
        yield from torch["findings"]
        yield from diagnosis.about_backends(results["backends"], torch["verify_failures"])
        yield from diagnosis.about_the_plan(settings, machine)
    architectures, versions = [*amd_gpus, results["gpu"]["architecture"]], results["versions"]
    yield from diagnosis.about_firmware(architectures, versions["rocm"], versions["torch"] or "")
    yield from fla_faults.findings([name for name in architectures if name])
    if torch.get("build") == "rocm":
        # These are there, even where their versions cannot be read.
        versions |= {name: versions[name] or "unknown" for name in ("rocm", "aotriton")}
    yield from diagnosis.about_aiter()
    yield from diagnosis.about_hosts(results["hosts"])


def _torch_facts() -> dict[str, Any]:
    from rocm_accel.cli.doctor import probing

    return probing.torch_facts()

"""Turning the library on and off, and asking what it did."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from rocm_accel import settings as settings_module
from rocm_accel.adapters import hosts as adapters_hosts
from rocm_accel.process_hooks import at_exit
from rocm_accel.registry import NAMES
from rocm_accel.reporting import Report, save_for_rank
from rocm_accel.routing import counts, router

HOSTS = tuple(adapters_hosts.ADAPTERS)


def enable(
    hosts: str | Iterable[str] | None = None,
    *,
    anywhere: bool | None = None,
    strict: bool | None = None,
    rope: str | None = None,
    attention: str | None = None,
) -> Report:
    """Move the hosts' RoPE and attention onto the fastest kernel that is right on this GPU.

    Works before or after a host is imported, and may be called again with other options.
    An argument left out takes its ``ROCM_ACCEL_*`` variable, then its default.

    Args:
        hosts: The libraries to patch. Default: all of them.
        anywhere: Route NVIDIA and CPU tensors too. Default: AMD GPUs only.
        strict: Raise ``RuntimeError`` where no back end can serve a call. Default: run the host's code.
        rope: Back ends to try, in order and comma-separated, or ``"host"`` to leave RoPE alone.
        attention: The same for attention.

    Raises:
        ValueError: A setting is invalid. Nothing has changed.
    """
    if settings_module.read_switch("ROCM_ACCEL") is False:
        adapters_hosts.restore("ROCM_ACCEL is off")
        return report()
    settings = resolve(hosts, anywhere=anywhere, strict=strict, rope=rope, attention=attention)
    destination = settings_module.report_destination()
    apply(settings)
    at_exit("report", functools.partial(_report_at_exit, destination, os.getpid()) if destination else None)
    return report()


def disable() -> None:
    """Restore everything that is still ours. Other libraries' patches stay, and so do the counts."""
    adapters_hosts.restore("disable() was called")
    router.configure(None)


def report() -> Report:
    """What is patched, which back end served how many calls, and why the others did not."""
    return Report(adapters_hosts.statuses(), counts.snapshot())


def resolve(hosts: str | Iterable[str] | None = None, **options: Any) -> settings_module.Settings:
    """What ``enable`` would put in force."""
    chosen_hosts = settings_module.resolve_hosts(hosts, HOSTS)
    settings = settings_module.resolve(NAMES, **options)
    settings = settings._replace(
        hosts=chosen_hosts, te_switch=settings_module.read_switch(settings_module.TE_SWITCH)
    )
    if "apex" in chosen_hosts:
        settings_module.read_switch(settings_module.APEX_SWITCH)
    return settings


def resolve_strictly(**options: Any) -> settings_module.Settings:
    """Also checks the variables that are otherwise read only when they are needed."""
    settings_module.report_destination()
    settings_module.build_seconds()
    return resolve(**options)


def apply(settings: settings_module.Settings) -> None:
    router.configure(settings)
    adapters_hosts.apply(_ops_by_host(settings))


def _ops_by_host(settings: settings_module.Settings) -> dict[str, frozenset[str] | str]:
    ops = frozenset(op for op in NAMES if not settings.leaves_alone(op))
    wanted: dict[str, frozenset[str] | str] = {
        host: ops if host in settings.hosts else "not among the hosts given to enable()"
        for host in adapters_hosts.ADAPTERS
    }
    if settings.te_switch and "transformer_engine" not in settings.hosts:
        wanted["transformer_engine"] = ops & {"rope"}
    if "apex" in settings.hosts and settings_module.read_switch(settings_module.APEX_SWITCH) is False:
        wanted["apex"] = f"{settings_module.APEX_SWITCH} is off"
    return wanted


def _report_at_exit(destination: Path | bool, enabled_in: int) -> None:
    # Data loaders fork many workers that run no model.
    if os.getpid() != enabled_in and not counts.snapshot():
        return
    if not isinstance(destination, Path):
        print(report(), file=sys.stderr)
        return
    try:
        save_for_rank(report(), destination)
    except OSError as error:
        print(f"rocm_accel could not write {destination}: {error}\n{report()}", file=sys.stderr)

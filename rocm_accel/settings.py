"""Arguments and environment variables, checked and merged."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from rocm_accel import registry
from rocm_accel.registry import HOST_BACKEND

if TYPE_CHECKING:
    from rocm_accel.routing.plan_file import Plan

TE_SWITCH = "NVTE_USE_AITER_ROPE"
APEX_SWITCH = "USE_ROCM_AITER_ROPE_BACKEND"
PLAN_VARIABLE = "ROCM_ACCEL_PLAN"
BUILD_VARIABLE = "ROCM_ACCEL_BUILD_TIMEOUT"
_BUILD_SECONDS = 3600.0
_SWITCH_VALUES = {
    **dict.fromkeys(("1", "true", "yes", "on"), True),
    **dict.fromkeys(("0", "false", "no", "off"), False),
}


class Settings(NamedTuple):
    anywhere: bool
    strict: bool
    #: The user named these back ends for each op. An op that is absent takes the default order.
    named: Mapping[str, tuple[str, ...]]
    hosts: tuple[str, ...] = ()
    #: These hold ``TE_SWITCH`` and ``APEX_SWITCH``, or None where they are unset.
    te_switch: bool | None = None
    apex_switch: bool | None = None
    plan: Plan | None = None
    #: This process is a command's child, which may crash. It builds nothing, and needs no child of its own.
    disposable: bool = False
    #: ``verify`` turns this off, since it has to find out whether a stored failure still holds.
    heeds_verify: bool = True
    unpad: bool = False
    low_memory: bool = False

    def leaves_alone(self, op: str) -> bool:
        return self.named.get(op) == (HOST_BACKEND,)


def resolve(
    hosts: str | Iterable[str] | None = None,
    *,
    anywhere: bool | None = None,
    strict: bool | None = None,
    unpad: bool | None = None,
    low_memory: bool | None = None,
    **backends: str | None,
) -> Settings:
    """Return the settings that ``enable`` would put in force."""
    if unknown := [name for name in backends if name not in registry.all_ops()]:
        raise TypeError(
            f"enable() has no argument {unknown[0]!r}; the ops are {', '.join(registry.all_ops())}"
        )
    setting, value = _argument_or_variable("hosts", hosts)
    chosen = _parse_names(setting, value, tuple(registry.HOSTS))
    chosen = tuple(registry.HOSTS) if not chosen and isinstance(value, str) else chosen
    return _resolve_routing(anywhere, strict, backends)._replace(
        hosts=chosen,
        unpad=bool(_parse_switch(*_argument_or_variable("unpad", unpad))),
        low_memory=bool(_parse_switch(*_argument_or_variable("low_memory", low_memory))),
        te_switch=read_switch(TE_SWITCH),
        apex_switch=read_switch(APEX_SWITCH) if "apex" in chosen else None,
    )


def resolve_strictly(**options: Any) -> Settings:
    """Resolve, and also check the variables that are otherwise read only when they are needed."""
    report_destination()
    build_seconds()
    return resolve(**options)


def settings_without_enable() -> Settings:
    """Return the settings that the public functions follow until ``enable`` is called."""
    is_off = read_switch("ROCM_ACCEL") is False
    return _resolve_routing(None, None, dict.fromkeys(registry.OPS, HOST_BACKEND) if is_off else {})


def _resolve_routing(
    anywhere: bool | None, strict: bool | None, backends: Mapping[str, str | None]
) -> Settings:
    named = {}
    for op in registry.all_ops():
        setting, value = _argument_or_variable(op, backends.get(op))
        if order := _parse_names(setting, value, (*registry.op(op).backends, HOST_BACKEND)):
            if HOST_BACKEND in order[:-1]:
                raise ValueError(
                    f"{setting}={value!r}: {HOST_BACKEND!r} takes every call, so it can only come last"
                )
            named[op] = order
    return Settings(
        anywhere=bool(_parse_switch(*_argument_or_variable("anywhere", anywhere))),
        strict=bool(_parse_switch(*_argument_or_variable("strict", strict))),
        named=named,
        plan=_read_plan(),
    )


def read_switch(variable: str) -> bool | None:
    """Read a switch from the environment. It is None where it is unset."""
    return _parse_switch(variable, os.environ.get(variable, ""))


def report_destination() -> Path | bool:
    """Say where the report goes at exit: a file, the terminal (True) or nowhere."""
    text = _unquote(os.environ.get("ROCM_ACCEL_REPORT", ""))
    if not text or text.lower() in _SWITCH_VALUES:
        return _SWITCH_VALUES.get(text.lower(), False)
    try:
        path = Path(text).expanduser().absolute()
    except RuntimeError:
        raise ValueError(f"ROCM_ACCEL_REPORT={text!r}: there is no such user") from None
    if os.path.isdir(path):
        raise ValueError(f"ROCM_ACCEL_REPORT={text!r} is a folder: give a file name, or 1 to print")
    return path


def build_seconds() -> float:
    text = _unquote(os.environ.get(BUILD_VARIABLE, ""))
    with contextlib.suppress(ValueError):
        if 0 < (seconds := float(text or _BUILD_SECONDS)) < float("inf"):
            return seconds
    raise ValueError(f"{BUILD_VARIABLE}={text!r} is not a positive number of seconds")


def _read_plan() -> Plan | None:
    if not (text := _unquote(os.environ.get(PLAN_VARIABLE, ""))):
        return None
    from rocm_accel.routing import plan_file

    try:
        return plan_file.read(Path(os.path.expanduser(text)))
    except ValueError as error:
        raise ValueError(f"{PLAN_VARIABLE}={text!r}: {error}") from None


def _argument_or_variable(name: str, argument: object) -> tuple[str, object]:
    if argument is not None:
        return name, argument
    variable = f"ROCM_ACCEL_{name.upper()}"
    return variable, os.environ.get(variable, "")


def _unquote(text: str) -> str:
    return text.strip().strip("'\"").strip()


def _parse_switch(setting: str, value: object) -> bool | None:
    text = _unquote(str(value)).lower()
    if text and text not in _SWITCH_VALUES:
        raise ValueError(f"{setting}={value!r} is not a switch: use 1/0, true/false, yes/no or on/off")
    return _SWITCH_VALUES.get(text)


def _parse_names(setting: str, value: object, choices: Sequence[str]) -> tuple[str, ...]:
    if isinstance(value, str):
        value = value.split(",")
    items = value if isinstance(value, Iterable) else [value]
    names = [name for item in items if (name := _unquote(str(item)).lower())]
    for name in names:
        if name not in choices:
            raise ValueError(f"{setting}: unknown name {name!r}; the choices are {', '.join(choices)}")
    return tuple(dict.fromkeys(names))

"""Arguments and environment variables, checked and merged."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from rocm_accel.routing import plan_file

HOST = "host"
#: The report's name for callers of the public ops.
DIRECT = "direct"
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
    #: Per op, the back ends that the user named. An op that is absent takes the default order.
    named: Mapping[str, tuple[str, ...]]
    hosts: tuple[str, ...] = ()
    #: ``TE_SWITCH``, or None where it is unset.
    te_switch: bool | None = None
    plan: plan_file.TunedPlan | None = None
    #: This process is a command's child, which may crash. It builds nothing, and needs no child of its own.
    disposable: bool = False
    #: Off in ``verify``, which has to find out whether a bar still holds.
    heeds_bars: bool = True

    def leaves_alone(self, op: str) -> bool:
        return self.named.get(op) == (HOST,)


def resolve(
    backends: Mapping[str, Sequence[str]],
    *,
    anywhere: bool | None = None,
    strict: bool | None = None,
    rope: str | None = None,
    attention: str | None = None,
) -> Settings:
    named = {}
    for op, argument in (("rope", rope), ("attention", attention)):
        setting, value = _argument_or_variable(op, argument)
        if order := _parse_names(setting, value, (*backends[op], HOST)):
            if HOST in order[:-1]:
                raise ValueError(f"{setting}={value!r}: {HOST!r} takes every call, so it can only come last")
            named[op] = order
    return Settings(
        anywhere=bool(_parse_switch(*_argument_or_variable("anywhere", anywhere))),
        strict=bool(_parse_switch(*_argument_or_variable("strict", strict))),
        named=named,
        plan=_read_plan(backends),
    )


def resolve_hosts(hosts: str | Iterable[str] | None, choices: tuple[str, ...]) -> tuple[str, ...]:
    setting, value = _argument_or_variable("hosts", hosts)
    chosen = _parse_names(setting, value, choices)
    return choices if not chosen and isinstance(value, str) else chosen


def read_switch(variable: str) -> bool | None:
    """A switch from the environment, or None where it is unset."""
    return _parse_switch(variable, os.environ.get(variable, ""))


def report_destination() -> Path | bool:
    """Where the report goes at exit: a file, the terminal (True) or nowhere."""
    text = _unquote(os.environ.get("ROCM_ACCEL_REPORT", ""))
    if not text or text.lower() in _SWITCH_VALUES:
        return _SWITCH_VALUES.get(text.lower(), False)
    path = Path(text).expanduser().absolute()
    if path.is_dir():
        raise ValueError(f"ROCM_ACCEL_REPORT={text!r} is a folder: give a file name, or 1 to print")
    return path


def build_seconds() -> float:
    text = _unquote(os.environ.get(BUILD_VARIABLE, ""))
    with contextlib.suppress(ValueError):
        if 0 < (seconds := float(text or _BUILD_SECONDS)) < float("inf"):
            return seconds
    raise ValueError(f"{BUILD_VARIABLE}={text!r} is not a positive number of seconds")


def _read_plan(backends: Mapping[str, Sequence[str]]) -> plan_file.TunedPlan | None:
    if not (text := _unquote(os.environ.get(PLAN_VARIABLE, ""))):
        return None
    try:
        return plan_file.read(Path(os.path.expanduser(text)), backends)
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

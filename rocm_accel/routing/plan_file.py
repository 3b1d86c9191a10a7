"""The plan that ``rocm-accel tune`` writes: the fastest back end by kind of call and size, and tiles."""

from __future__ import annotations

import functools
import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from rocm_accel import registry
from rocm_accel.libraries.tile import Tile
from rocm_accel.registry import DIRECT, HOST_BACKEND
from rocm_accel.routing.op import DTYPE_FEATURES
from rocm_accel.system.files import write_atomically

FORMAT_VERSION = 1
_MAX_BYTES = 10 * 10**6
_MOST_IN_A_TILE = 1024


class Choice(NamedTuple):
    host: str
    op: str
    #: These stored words of the op name the kind of call.
    words: frozenset[str]
    size: int
    backend: str


class Kernel(NamedTuple):
    """What a tile is chosen for."""

    op: str
    backend: str
    dtype: str
    #: The name is one of the op's ``tiled_kernels``.
    kernel: str


class Plan(NamedTuple):
    path: Path
    #: The plan holds only for this architecture and these library versions, which are in lower case.
    machine: Mapping[str, str | None]
    choices: tuple[Choice, ...]
    tiles: Mapping[Kernel, Tile] = {}


def write(plan: Plan) -> None:
    choices = [
        {"host": host, "op": op, "kind": registry.op(op).as_text(words), "size": size, "backend": backend}
        for host, op, words, size, backend in plan.choices
    ]
    data = {"format_version": FORMAT_VERSION, "machine": plan.machine, "choices": choices}
    if plan.tiles:
        data["tiles"] = [{**kernel._asdict(), "tile": tile.stated()} for kernel, tile in plan.tiles.items()]
    write_atomically(plan.path, json.dumps(data, indent=2))


def read(path: Path) -> Plan:
    """Raises ``ValueError``, which names the place."""
    data = _load(path)
    version = _field(data, "", "format_version", int)
    if version != FORMAT_VERSION:
        raise ValueError(f"format_version is {version}, and this release reads {FORMAT_VERSION}: upgrade it")
    machine = _field(data, "", "machine", dict)
    versions = {name: machine[name] and _field(machine, "machine.", name, str) for name in machine}
    entries = enumerate(_field(data, "", "choices", list))
    choices = tuple(_choice(entry, f"choices[{n}].") for n, entry in entries)
    entries = enumerate(_field({"tiles": [], **data}, "", "tiles", list))
    return Plan(path, versions, choices, dict(_tile(entry, f"tiles[{n}].") for n, entry in entries))


def _load(path: Path) -> Any:
    try:
        if not path.is_file():
            raise ValueError("there is no such file; rocm-accel tune writes one")
        if (size := path.stat().st_size) > _MAX_BYTES:
            raise ValueError(f"it holds {size} bytes, and a plan is at most {_MAX_BYTES // 10**6} MB")
        return json.loads(path.read_bytes(), object_pairs_hook=lambda pairs: {_plain(k): v for k, v in pairs})
    except json.JSONDecodeError as error:
        raise ValueError(f"line {error.lineno}, column {error.colno} is not JSON: {error.msg}") from None
    except UnicodeDecodeError as error:
        raise ValueError(f"byte {error.start} is not text") from None
    except RecursionError:
        raise ValueError("it is nested too deeply to be a plan") from None
    except OSError as error:
        raise ValueError(f"it cannot be read: {error.strerror}") from None


def _choice(entry: object, place: str) -> Choice:
    name = functools.partial(_name, entry, place)
    op = name("op", registry.OPS)
    known, given = registry.op(op).stored_words(), _field(entry, place, "kind", str).split(",")
    words = frozenset(_known(_plain(word), f"{place}kind", known) for word in given)
    if not 1 <= (size := _field(entry, place, "size", int)) < 2**63:
        raise ValueError(f"{place}size must be at least 1 and below 2^63")
    host = name("host", (*registry.HOSTS, DIRECT))
    return Choice(host, op, words, size, name("backend", (*registry.op(op).backends, HOST_BACKEND)))


def _tile(entry: object, place: str) -> tuple[Kernel, Tile]:
    name = functools.partial(_name, entry, place)
    op = name("op", [op for op in registry.OPS if registry.op(op).tiled_kernels])
    backend = name("backend", kernels := registry.op(op).tiled_kernels)
    kernel = Kernel(op, backend, name("dtype", DTYPE_FEATURES), name("kernel", kernels[backend]))
    given = Tile._field_defaults | _field(entry, place, "tile", dict)
    for field in (*Tile._fields, *given):
        least = Tile._field_defaults.get(_known(field, f"{place}tile", Tile._fields), 1)
        if not least <= _field(given, f"{place}tile.", field, int) <= _MOST_IN_A_TILE:
            raise ValueError(f"{place}tile.{field} must be from {least} to {_MOST_IN_A_TILE}")
    for field in ("m", "n", "k", "warps", "width"):
        if given[field].bit_count() > 1:
            raise ValueError(f"{place}tile.{field} must be a power of two")
    return kernel, Tile(**given)


def _name(entry: object, place: str, field: str, choices: Collection[str]) -> str:
    return _known(_field(entry, place, field, str), place + field, choices)


def _field(owner: object, place: str, name: str, expected: type) -> Any:
    if not isinstance(owner, dict):
        raise ValueError(f"{place.rstrip('.') or 'the top level'} must be an object")
    if name not in owner:
        raise ValueError(f"{place}{name} is missing")
    if type(value := owner[name]) is not expected:
        wanted = {int: "a whole number", str: "a string", list: "a list", dict: "an object"}[expected]
        raise ValueError(f"{place}{name} must be {wanted}, not {json.dumps(value)[:40]}")
    return _plain(value) if isinstance(value, str) else value


def _known(word: str, place: str, choices: Collection[str]) -> str:
    if word not in choices:
        raise ValueError(f"{place}: unknown name {word[:40]!r}; the choices are {', '.join(choices)}")
    return word


def _plain(text: str) -> str:
    return " ".join(text.lower().split())

"""What all adapters share: waiting for imports, version guards, and the host's row in the report."""

from __future__ import annotations

import functools
import importlib.util
import inspect
import os
import sys
import threading
from collections.abc import Callable, Collection, Mapping
from types import CodeType, ModuleType
from typing import Any, ClassVar

from rocm_accel.adapters.patching import ImportWatch, Patches
from rocm_accel.reporting.reasons import Reason
from rocm_accel.reporting.report import HostStatus
from rocm_accel.settings import Settings


class Unsupported(Exception):
    """The host is not as we know it. The message says how."""


class Adapter:
    """A subclass names its package, versions and ops, and says in ``watch_modules`` when to patch."""

    package: str
    versions: str
    #: This maps each op to the module in the adapter's folder that patches it. Those import torch, so they
    #: load late.
    ops: ClassVar[Mapping[str, str]]
    #: The module whose import starts the patching, if it is not the package itself.
    entry: str | None = None
    #: ``NVTE_USE_AITER_ROPE`` adds these ops, and no others, where the host is not among those to patch.
    switched_ops: tuple[str, ...] = ()

    def __init__(self) -> None:
        self._lock = threading.RLock()
        #: The keys are those of ``patchers``. It is None while the adapter is off.
        self._patches: dict[str, Patches] | None = None
        self._patchers: dict[str, str] = {}
        self._imports = ImportWatch()
        self._handled: set[str] = set()
        #: Importing these packages only leads to the modules that we patch.
        self._gates = {self.package}
        self._why_off = "enable() has not been called"
        self._why_unsupported: str | None = None

    def watch_modules(self, entry: ModuleType) -> None:
        """Patch the host, once it is imported and its version fits. This may ``watch`` further modules."""
        self._gates.discard(entry.__name__)
        self.patch_ops("patch", entry)

    def wanted_ops(self, settings: Settings) -> Collection[str] | str:
        """Return the ops to patch, or why the host is left as it is."""
        switched = self.switched_ops if settings.te_switch else ()
        if not (ops := self.ops if self.package in settings.hosts else switched):
            return "not among the hosts given to enable()"
        return [op for op in ops if not settings.leaves_alone(op)]

    def patchers(self, ops: Collection[str], settings: Settings) -> dict[str, str]:
        """Return the modules that patch, by a name for notes. A host may need some that serve no one op."""
        return {op: self.ops[op] for op in ops}

    def why_nothing_to_patch(self) -> Reason | None:
        """Say why the host cannot be patched, as far as that shows before it is imported."""
        return None

    def has_file(self, *path: str) -> bool:
        """Look into the package without importing it."""
        folders = getattr(sys.modules.get(self.package), "__path__", None)
        if self.package not in sys.modules:
            folders = getattr(importlib.util.find_spec(self.package), "submodule_search_locations", None)
        return any(os.path.exists(os.path.join(folder, *path)) for folder in folders or ())

    def version(self) -> str | None:
        return getattr(sys.modules.get(self.package), "__version__", None)

    def apply(self, settings: Settings) -> None:
        wanted = self.wanted_ops(settings)
        if isinstance(wanted, str):
            self.remove(wanted)
        elif (patchers := self.patchers(wanted, settings)) != self._patchers or self._patches is None:
            self.remove("")
            with self._lock:
                self._patchers, self._patches = patchers, {name: Patches() for name in patchers}
                self._why_unsupported = None
            self.watch(self.entry or self.package, self._on_entry)

    def remove(self, why: str) -> None:
        with self._lock:
            self._imports.cancel()
            self._restore()
            self._patches, self._why_off = None, why
            self._handled.clear()

    def patch_ops(self, hook: str, module: ModuleType) -> None:
        """Call ``hook(module, patches)`` in each patcher that has it. One that fails is undone alone."""
        for name, patches in (self._patches or {}).items():
            if not patches.active:
                continue
            try:
                patcher = importlib.import_module(f"{type(self).__module__}.{self._patchers[name]}")
                if hasattr(patcher, hook):
                    getattr(patcher, hook)(module, patches)
            except Unsupported:
                raise
            except Exception as error:
                patches.restore()
                patches.note(f"{name} is left alone, because patching it raised {error!r}")

    def watch(self, name: str, patch: Callable[[ModuleType], None], is_a_gate: bool = False) -> None:
        """Patch a module now if it is imported, or else when it is."""
        if is_a_gate:
            self._gates.add(name)
        self._imports.add(name, functools.partial(self._on_import, name, patch))

    def status(self) -> HostStatus:
        if sys.modules.get(self.package) is None and importlib.util.find_spec(self.package) is None:
            return HostStatus("absent")
        version = self.version()
        if self._patches is None:
            return HostStatus("off", version, self._why_off)
        if self._why_unsupported:
            return HostStatus("unsupported", version, self._why_unsupported)
        if not self._handled - self._gates:
            if reason := self.why_nothing_to_patch():
                return HostStatus("unsupported", version, reason.text)
            return HostStatus("waiting", version, "patched once it loads its model code")
        notes = []
        for patches in self._patches.values():
            notes += [
                *patches.notes,
                *(foreign_note(s.describe(), value) for s, value in patches.displaced()),
            ]
        return HostStatus("patched", version, None, tuple(dict.fromkeys(notes)))

    def _restore(self) -> None:
        for patches in reversed((self._patches or {}).values()):
            patches.restore()

    def _on_import(self, name: str, patch: Callable[[ModuleType], None], module: ModuleType) -> None:
        with self._lock:
            if self._patches is None or self._why_unsupported or name in self._handled:
                return
            self._handled.add(name)
            try:
                patch(module)
            except Exception as error:
                # This runs inside the user's own import, which must not fail because of us.
                is_expected = isinstance(error, Unsupported)
                self._why_unsupported = str(error) if is_expected else f"patching it raised {error!r}"
                self._restore()

    def _on_entry(self, entry: ModuleType) -> None:
        from rocm_accel.system.versions import is_outside

        if is_outside(self.version(), self.versions):
            raise Unsupported(f"needs a version {self.versions}")
        self.watch_modules(entry)


def installed_version(distribution: str) -> str | None:
    import importlib.metadata

    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def owner_of(function: object) -> str:
    """Name the top-level package that defines a function. ``functools.wraps`` cannot disguise this."""
    module = getattr(function, "__globals__", {}).get("__name__") or getattr(function, "__module__", None)
    return str(module).partition(".")[0]


def code_of(function: object) -> CodeType | None:
    return getattr(inspect.unwrap(function), "__code__", None) if inspect.isfunction(function) else None


def names_used_by(function: object) -> tuple[str, ...]:
    return code.co_names if (code := code_of(function)) else ()


def classes_of(module: ModuleType) -> list[Any]:
    return [x for x in vars(module).values() if isinstance(x, type) and x.__module__ == module.__name__]


def foreign_note(where: str, function: object) -> str:
    return f"{where} is owned by {owner_of(function)}, and left alone"


def require_parameters(function: object, where: str, *names: str) -> None:
    """Forks keep upstream's version numbers, so a function's live signature has the last word."""
    if not callable(function):
        raise Unsupported(f"{where} is missing")
    found = tuple(inspect.signature(function).parameters)
    if found[: len(names)] != names:
        raise Unsupported(f"{where} takes ({', '.join(found)}), not ({', '.join(names)}, ...)")

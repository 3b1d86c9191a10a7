"""What all adapters share: waiting for imports, version guards, and the host's row in the report."""

from __future__ import annotations

import importlib.util
import inspect
import sys
import threading
from collections.abc import Callable, Collection, Mapping
from types import CodeType, ModuleType
from typing import ClassVar

from rocm_accel.adapters.patching import Patches
from rocm_accel.reporting.reasons import Reason
from rocm_accel.reporting.report import HostStatus
from rocm_accel.settings import Settings


class Unsupported(Exception):
    """The host is not as we know it. The message says how."""


class Adapter:
    """A subclass names its package, versions and ops, and says in ``watch_modules`` when to patch."""

    package: str
    versions: str
    #: By op, the module in the adapter's folder that patches it. These import torch, so they load late.
    ops: ClassVar[Mapping[str, str]]
    #: The module whose import starts the patching, if it is not the package itself.
    entry: str | None = None

    def __init__(self) -> None:
        self._lock = threading.RLock()
        #: By op. None while the adapter is off.
        self._patches: dict[str, Patches] | None = None
        self._watched: dict[str, Callable[[ModuleType], None]] = {}
        self._handled: set[str] = set()
        #: Packages whose import only leads to the modules that we patch.
        self._gates = {self.package}
        self._why_off = "enable() has not been called"
        self._why_unsupported: str | None = None

    def watch_modules(self, entry: ModuleType) -> None:
        """Runs once the host is imported and its version fits. It may ``watch`` further modules."""
        self.patch_ops("patch", entry)

    def wanted_ops(self, settings: Settings) -> Collection[str] | str:
        """The ops to patch, or why the host is left as it is."""
        if self.package not in settings.hosts:
            return "not among the hosts given to enable()"
        return [op for op in self.ops if not settings.leaves_alone(op)]

    def why_nothing_to_patch(self) -> Reason | None:
        """As far as can be told before the host is imported."""
        return None

    def version(self) -> str | None:
        return getattr(sys.modules.get(self.package), "__version__", None)

    def apply(self, settings: Settings) -> None:
        wanted = self.wanted_ops(settings)
        if isinstance(wanted, str):
            self.remove(wanted)
        elif self._patches is None or self._patches.keys() != set(wanted):
            self.remove("")
            with self._lock:
                self._patches = {op: Patches() for op in wanted}
                self._why_unsupported = None
            self.watch(self.entry or self.package, self._on_entry)

    def remove(self, why: str) -> None:
        with self._lock:
            self._restore()
            self._patches, self._why_off = None, why
            self._handled.clear()

    def patch_ops(self, hook: str, module: ModuleType) -> None:
        """Call ``hook(module, patches)`` of each op that has it. An op that fails is undone by itself."""
        for op, patches in (self._patches or {}).items():
            if not patches.active:
                continue
            try:
                patcher = importlib.import_module(f"{type(self).__module__}.{self.ops[op]}")
                if hasattr(patcher, hook):
                    getattr(patcher, hook)(module, patches)
            except Unsupported:
                raise
            except Exception as error:
                patches.restore()
                patches.note(f"{op} is left alone, because patching it raised {error!r}")

    def watch(self, name: str, patch: Callable[[ModuleType], None], is_a_gate: bool = False) -> None:
        """Patch a module now if it is imported, or else when it is."""
        import wrapt

        if is_a_gate:
            self._gates.add(name)
        is_new = name not in self._watched
        self._watched[name] = patch
        # A hook cannot be withdrawn, so there is one for each module, however often we are enabled.
        if is_new or sys.modules.get(name) is not None:
            wrapt.register_post_import_hook(lambda _: self._on_import(name), name)

    def status(self) -> HostStatus:
        if sys.modules.get(self.package) is None and not self._is_installed():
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

    def _is_installed(self) -> bool:
        return importlib.util.find_spec(self.package) is not None

    def _on_import(self, name: str) -> None:
        with self._lock:
            if self._patches is None or self._why_unsupported or name in self._handled:
                return
            self._handled.add(name)
            try:
                self._watched[name](sys.modules[name])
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
    """The top-level package that defines a function. ``functools.wraps`` cannot disguise this."""
    module = getattr(function, "__globals__", {}).get("__name__") or getattr(function, "__module__", None)
    return str(module).partition(".")[0]


def code_of(function: object) -> CodeType | None:
    return getattr(inspect.unwrap(function), "__code__", None) if inspect.isfunction(function) else None


def foreign_note(where: str, function: object) -> str:
    return f"{where} is owned by {owner_of(function)}, and left alone"


def require_parameters(function: object, where: str, *names: str) -> None:
    """Forks keep upstream's version numbers, so a function's live signature has the last word."""
    if not callable(function):
        raise Unsupported(f"{where} is missing")
    found = tuple(inspect.signature(function).parameters)
    if found[: len(names)] != names:
        raise Unsupported(f"{where} takes ({', '.join(found)}), not ({', '.join(names)}, ...)")

"""What all adapters share: waiting for imports, version guards, and the host's row in the report."""

from __future__ import annotations

import importlib.util
import inspect
import sys
import threading
from collections.abc import Callable
from types import ModuleType

from rocm_accel.adapters.patching import Patches
from rocm_accel.reporting import HostStatus


class Unsupported(Exception):
    """The host is not as we know it. The message says how."""


class Adapter:
    """A subclass names its package and versions, and says in ``watch_modules`` what to patch."""

    package: str
    versions: str
    #: The module whose import starts the patching, if it is not the package itself.
    entry: str | None = None

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._patches: Patches | None = None
        self._watched: dict[str, Callable[[ModuleType, Patches], None]] = {}
        self._handled: set[str] = set()
        self._gates = {self.package}
        self._why_off = "enable() has not been called"
        self._why_unsupported: str | None = None
        self._notes: dict[str, None] = {}

    def watch_modules(self, package: ModuleType) -> None:
        """Call ``watch`` for each module to patch. Runs once the host is imported and its version fits."""
        raise NotImplementedError

    def version(self) -> str | None:
        return getattr(sys.modules.get(self.package), "__version__", None)

    def note(self, remark: str) -> None:
        self._notes[remark] = None

    def install(self, ops: frozenset[str]) -> None:
        if self._patches is not None and self._patches.ops == ops:
            return
        self.remove("")
        with self._lock:
            self._patches = Patches(ops)
            self._why_unsupported = None
        self.watch(self.entry or self.package, self._on_package)

    def remove(self, why: str) -> None:
        with self._lock:
            if self._patches is not None:
                self._patches.restore()
            self._patches, self._why_off = None, why
            self._handled.clear()
            self._notes.clear()

    def watch(self, name: str, patch: Callable[[ModuleType, Patches], None], is_a_gate: bool = False) -> None:
        """Patch a module now if it is imported, or else when it is. A gate only leads to other modules."""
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
            return HostStatus("waiting", version, "patched once it loads its model code")
        displaced = (foreign_note(slot.describe(), value) for slot, value in self._patches.displaced())
        return HostStatus("patched", version, None, (*self._notes, *displaced))

    def _is_installed(self) -> bool:
        return importlib.util.find_spec(self.package) is not None

    def _on_import(self, name: str) -> None:
        with self._lock:
            if self._patches is None or self._why_unsupported or name in self._handled:
                return
            self._handled.add(name)
            try:
                self._watched[name](sys.modules[name], self._patches)
            except Unsupported as error:
                self._why_unsupported = str(error)
                self._patches.restore()

    def _on_package(self, package: ModuleType, patches: Patches) -> None:
        from rocm_accel.versions import is_outside

        if is_outside(self.version(), self.versions):
            raise Unsupported(f"needs a version {self.versions}")
        self.watch_modules(package)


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


def foreign_note(where: str, function: object) -> str:
    return f"{where} is owned by {owner_of(function)}, and left alone"


def require_parameters(function: object, where: str, *names: str) -> None:
    """Forks keep upstream's version numbers, so a seam's live signature has the last word."""
    if not callable(function):
        raise Unsupported(f"{where} is missing")
    found = tuple(inspect.signature(function).parameters)
    if found[: len(names)] != names:
        raise Unsupported(f"{where} takes ({', '.join(found)}), not ({', '.join(names)}, ...)")

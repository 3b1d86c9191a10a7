"""Copying into a patch just those definitions of the library that its module reaches.

The copies lie side by side in one package, and import each other relatively.
"""

from __future__ import annotations

import ast
import importlib.util
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parent.parent
_OURS = ("rocm_accel", "patch_sources")
#: A patch has no settings, vetting or report, so a small router takes the place of the library's.
_STAND_INS = {"rocm_accel.routing.router": "patch_sources._router"}
#: For modules of which a patch takes so little that their own docstring would mislead.
_DOCSTRINGS = {
    "rocm_accel.settings": "Reading switches from the environment.",
    "rocm_accel.adapters.base": "Telling whether the host's code is as expected.",
    "rocm_accel.adapters.transformer_engine.locations": "TE's name in messages.",
    "rocm_accel.adapters.transformer_engine.rope.wrappers": "``FusedRoPEFunc`` as a ``RopeCall``.",
    "rocm_accel.adapters.transformer_engine.attention.selection": "When determinism rules these kernels out.",
    "rocm_accel.adapters.transformers.hub_requests": "The requests that load the Hub's AITER attention.",
    "rocm_accel.adapters.transformers.attention.loading": "The models that have attention sinks.",
    "rocm_accel.libraries.aiter.sources": "Loading the Triton kernels of an installed AITER.",
}
#: A module, and a name in it. None is the module itself.
Reference = tuple[str, str | None]


class Module:
    def __init__(self, name: str) -> None:
        self.name = name
        path = _path_of(name)
        if path is None:
            raise ValueError(f"there is no module {name}")
        self.lines = path.read_text(encoding="utf-8").splitlines()
        self.tree = ast.parse("\n".join(self.lines), str(path))
        self._package = name if path.stem == "__init__" else name.rpartition(".")[0]
        self.foreign_imports: list[str] = []
        self.links: dict[str, Reference] = {}
        self.definitions: list[ast.stmt] = []
        for node in self.tree.body[ast.get_docstring(self.tree) is not None :]:
            is_for_types = isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
            for statement in node.body if isinstance(node, ast.If) and is_for_types else [node]:
                self._sort(statement)

    def _sort(self, node: ast.stmt) -> None:
        if not isinstance(node, ast.Import | ast.ImportFrom):
            self.definitions.append(node)
        elif (source := self._source_of(node)).partition(".")[0] not in _OURS:
            self.foreign_imports.append(ast.unparse(node))
        else:
            for alias in node.names:
                whole = f"{source}.{alias.name}"
                self.links[alias.asname or alias.name] = (
                    (_STAND_INS.get(whole, whole), None) if _path_of(whole) else (source, alias.name)
                )

    def _source_of(self, node: ast.Import | ast.ImportFrom) -> str:
        if isinstance(node, ast.Import):
            return ""
        return importlib.util.resolve_name("." * node.level + (node.module or ""), self._package)

    def span(self, node: ast.stmt) -> range:
        """A statement's line indices, with its decorators and the comments above it."""
        start = min(part.lineno for part in (node, *getattr(node, "decorator_list", ()))) - 1
        while start and self.lines[start - 1].lstrip().startswith("#"):
            start -= 1
        return range(start, node.end_lineno or 0)


class Extraction:
    def __init__(self, entry: str) -> None:
        self._entry = entry
        self._modules = {entry: Module(entry)}
        self._kept: dict[ast.stmt, Module] = {}
        self._attributes: set[str] = set()
        self._used_links: set[tuple[str, str]] = set()
        for node in self._modules[entry].definitions:
            self._keep(self._modules[entry], node)
        # A method is kept once anything names it, and may then name more.
        while waking := [
            (module, method)
            for node, module in self._kept.items()
            for method in self._optional_methods(module, node)
            if method not in self._kept and method.name in self._attributes
        ]:
            for module, method in waking:
                self._keep(module, method)

    def files(self) -> dict[str, str]:
        """By file name. Unused imports and blank lines are left for the formatter to put right."""
        stems = Counter(name.rpartition(".")[2] for name in self._modules)
        names = {}
        for name in self._modules:
            *_, parent, stem = name.split(".")
            unique = stem if stems[stem] == 1 else f"_{parent.lstrip('_')}{stem}"
            # ROCm's repositories take a file with this in its name for hipify's output, and ignore it.
            names[name] = unique.replace("_hip", "_compiled")
        names[self._entry] = "__init__"
        return {f"{names[name]}.py": self._text(module, names) for name, module in self._modules.items()}

    def _keep(self, module: Module, node: ast.stmt) -> None:
        if node in self._kept:
            return
        self._kept[node] = module
        for part in _walk(node, self._optional_methods(module, node)):
            if isinstance(part, ast.ImportFrom) and part.level:
                raise ValueError(f"{module.name}, line {part.lineno}: a patch cannot follow a late import")
            if isinstance(part, ast.Name):
                self._reach(module, part.id)
            elif isinstance(part, ast.Attribute):
                self._attributes.add(part.attr)
                source, name = module.links.get(getattr(part.value, "id", ""), ("", ""))
                if name is None:
                    self._require(source, part.attr)

    def _reach(self, module: Module, name: str) -> bool:
        if name in module.links:
            self._used_links.add((module.name, name))
            self._require(*module.links[name])
            return True
        found = [node for node in module.definitions if name in _names_bound_by(node)]
        for node in found:
            self._keep(module, node)
        return bool(found)

    def _require(self, source: str, name: str | None) -> None:
        if source not in self._modules:
            self._modules[source] = Module(source)
        if name is not None and not self._reach(self._modules[source], name):
            raise ValueError(f"{self._entry} needs {name}, which {source} does not define")

    def _optional_methods(self, module: Module, node: ast.stmt) -> list[ast.FunctionDef]:
        """Those that only our own code could call: torch and the hosts call theirs unseen."""
        if module.name == self._entry or not isinstance(node, ast.ClassDef):
            return []
        if any(ast.unparse(base).startswith(("torch.", "Tensor")) for base in node.bases):
            return []
        return [m for m in node.body if isinstance(m, ast.FunctionDef) and not m.name.startswith("__")]

    def _text(self, module: Module, names: dict[str, str]) -> str:
        lines = [module.lines[index] for index in module.span(module.tree.body[0])]
        if module.name in _DOCSTRINGS:
            lines = [f'"""{_DOCSTRINGS[module.name]}"""']
        lines += ["", *module.foreign_imports]
        for local, (source, name) in module.links.items():
            if (module.name, local) in self._used_links:
                origin, imported = ("", names[source]) if name is None else (names[source], name)
                lines.append(f"from .{origin} import {imported}" + f" as {local}" * (imported != local))
        previous_end = -1
        for node in filter(self._kept.__contains__, module.definitions):
            unused = [m for m in self._optional_methods(module, node) if m not in self._kept]
            dropped = {index for method in unused for index in module.span(method)}
            span = module.span(node)
            lines += [""] * (span.start != previous_end)
            lines += [module.lines[index] for index in span if index not in dropped]
            previous_end = span.stop
        return "\n".join(lines) + "\n"


def _path_of(module: str) -> Path | None:
    base = ROOT.joinpath(*module.split("."))
    return next((path for path in (base.with_suffix(".py"), base / "__init__.py") if path.is_file()), None)


def _names_bound_by(node: ast.stmt) -> set[str]:
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return {node.name}
    return {n.id for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}


def _walk(node: ast.AST, skipped: list[ast.FunctionDef]) -> Iterator[ast.AST]:
    yield node
    for child in ast.iter_child_nodes(node):
        if child not in skipped:
            yield from _walk(child, skipped)

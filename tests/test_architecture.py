"""The rules of docs/development.md that a reader could not check at a glance."""

import ast
import graphlib
import re

import pytest

from rocm_accel import registry
from tests.support import ROOT

PACKAGE = ROOT / "rocm_accel"
SOURCES = {path.relative_to(PACKAGE): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}
#: Each may import only from those after it.
LAYERS = (
    *("cli", "benchmarks", "measuring", "adapters", "ops"),
    *("running", "routing", "libraries", "reporting", "system"),
)
#: These record or make a call in its host's own form, which differs for each op. They need the commands'
#: switch and inputs, so they cannot lie in ``adapters/``. A new op needs no line in them.
MAKE_A_HOST_S_CALLS = {f"measuring/workloads/{name}.py" for name in ("megatron", "replay", "tracing")}


def imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_run_one_way(layer):
    above = tuple(f"rocm_accel.{name}." for name in LAYERS[: LAYERS.index(layer)])
    found = [
        (path, name) for path, tree in SOURCES.items() if path.parts[0] == layer for name in imports(tree)
    ]
    assert found
    assert [(path, name) for path, name in found if name.startswith(above)] == []


def test_there_is_no_circle_of_imports():
    """Imports inside functions count too, and those for type checking do not."""
    trees = {
        ".".join(("rocm_accel", *path.with_suffix("").parts)).removesuffix(".__init__"): tree
        for path, tree in SOURCES.items()
    }

    def at_run_time(tree):
        nodes = (
            x for x in tree.body if not (isinstance(x, ast.If) and ast.unparse(x.test) == "TYPE_CHECKING")
        )
        names = (name for node in nodes for name in imports(node))
        return {name if name in trees else name.rpartition(".")[0] for name in names} & trees.keys()

    graphlib.TopologicalSorter({name: at_run_time(tree) for name, tree in trees.items()}).prepare()


def test_routing_the_libraries_and_the_commands_name_no_op():
    def names_an_op(tree):
        texts = {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)}
        folders = tuple(f"{folder}." for folder in registry.OPS.values())
        return texts & set(registry.OPS) or any(name.startswith(folders) for name in imports(tree))

    generic = ("running", "routing", "libraries", "measuring", "cli")
    found = {
        path.as_posix() for path, tree in SOURCES.items() if path.parts[0] in generic and names_an_op(tree)
    }
    assert found == MAKE_A_HOST_S_CALLS


def test_only_bench_imports_the_benchmarks():
    importers = {
        path.parent.as_posix()
        for path, tree in SOURCES.items()
        if any(name.startswith("rocm_accel.benchmarks") for name in imports(tree))
    }
    assert importers == {"benchmarks", "cli/bench"}


def test_torch_s_private_names_are_in_one_module():
    private = re.compile(r"^(torch|Tensor)(?!\.ops\.)(\.\w+)*\._(?!_)")
    found = [
        (path, name)
        for path, tree in SOURCES.items()
        for name in (
            *imports(tree),
            *(ast.unparse(n) for n in ast.walk(tree) if isinstance(n, ast.Attribute)),
        )
        if private.match(name)
    ]
    assert found == []

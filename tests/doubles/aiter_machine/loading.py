"""Makes a process load a machine's stub modules where AITER imports compiled ones."""

import contextlib
import ctypes
import functools
import importlib
import importlib.machinery
import inspect
import os
import re
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import wrapt

from tests.doubles import current_gpu
from tests.doubles.aiter_machine import MARK, REAL, Machine

_PREFIXES = ("module_", "mha_")
#: AITER's modules between two tests. It registers torch ops, so a process can import it only once.
_kept = {}
#: The folders that those modules added to ``sys.path``.
_kept_paths = {}
#: These are patched when they are imported, here or by the code under test.
_WATCHED = ("aiter.jit", "aiter.jit.core", "aiter")
#: What each function that AITER calls through ctypes has loaded.
_library_caches = []


class _Finder:
    def __init__(self, machine, is_child):
        self.machine, self.is_child = machine, is_child

    def find_spec(self, name, path, target=None):
        last = name.rpartition(".")[2]
        if name == "pandas" and getattr(getattr(sys.modules.get("aiter"), "__spec__", 0), "_initializing", 0):
            return importlib.machinery.ModuleSpec(name, self)
        if not last.startswith(_PREFIXES) or name not in (last, f"aiter.jit.{last}"):
            return None
        files = [Path(folder, f"{last}.so") for folder in path or sys.path]
        texts = [file.read_text(errors="replace") for file in files if file.is_file()]
        flags = texts[0] if texts and texts[0].startswith(MARK) else self.machine.settings["prebuilt"]
        return flags and importlib.machinery.ModuleSpec(name, self, loader_state=flags)

    def create_module(self, spec):
        # AITER reads its tables of GEMM tunings with pandas, which nothing that we call needs.
        return mock.MagicMock(__spec__=spec) if spec.name == "pandas" else None

    def exec_module(self, module):
        if module.__spec__.name != "pandas":
            from tests.doubles.aiter_machine import modules

            modules.fill(module, self.machine, module.__spec__.loader_state, self.is_child)


def _library_opener(machine, is_child):
    """For ``ctypes.CDLL``, which opens the norm's module from 0.1.18: main's jit/core.py:1370."""

    class Library(ctypes.CDLL):
        def __new__(cls, name, *args, **options):
            is_stub = name and Path(name).name.startswith(_PREFIXES)
            if not is_stub:
                return super().__new__(cls)
            from tests.doubles.aiter_machine import modules

            return modules.library(machine, Path(name).read_text(), is_child)

    return Library


def _has_gpu():
    return Machine(os.environ["AITER_MACHINE"]).settings["has_gpu"]


def _with_the_gpu_played(function):
    """For AITER's code that asks torch for the current GPU or stream, or makes a dummy tensor there."""

    @functools.wraps(function)
    def played(*args, **kwargs):
        import torch

        empty = torch.empty

        def empty_on_the_cpu(*size, device=None, **options):
            return empty(*size, device=None if device == "cuda" else device, **options)

        with (
            mock.patch.object(torch, "empty", empty_on_the_cpu),
            mock.patch.object(torch.cuda, "current_stream", return_value=SimpleNamespace(cuda_stream=0)),
            mock.patch.object(torch.cuda, "current_device", return_value=0),
        ):
            return function(*args, **kwargs)

    return played


def _adapt_norm(rmsnorm):
    if _has_gpu() and hasattr(rmsnorm, "rms_norm_opus"):
        rmsnorm.rms_norm_opus = _with_the_gpu_played(rmsnorm.rms_norm_opus)


def _adapt_ctypes_calls(core):
    make_caller = core._ctypes_call

    def make_adapted(*args):
        import torch

        # It keeps these two for later calls: main's jit/core.py:1335-1341.
        with (
            mock.patch.object(torch._C, "_cuda_getCurrentRawStream", return_value=0, create=True),
            mock.patch.object(torch.cuda, "current_device", return_value=0),
        ):
            caller = make_caller(*args)
        _library_caches.append(inspect.getclosurevars(caller).nonlocals["_cache"])
        return caller

    core._ctypes_call = make_adapted


def _adapt_core(core):
    if core.PY == "true":
        return
    core.own_build_module = core.build_module
    # The interpreter that generates CK's sources, which takes seconds for each module.
    core.PY = "true"
    if _has_gpu() and (hooks := getattr(core, "_pybind_develop_hooks", None)):
        # The last two ask torch for the current stream and GPU.
        core._pybind_develop_hooks = lambda: (*hooks()[:2], lambda device: 0, lambda: 0)
    if _has_gpu() and hasattr(core, "_ctypes_call"):
        _adapt_ctypes_calls(core)
    if re.search(r"""0\.1\.5['"]""", (REAL / "aiter/_version.py").read_text()):
        import torch

        # Its builds ask for these, which torch has since dropped.
        for name in ("COMPILER_TYPE", "STDLIB", "BUILD_ABI"):
            vars(torch._C).setdefault(f"_PYBIND11_{name}", None)
        # Each of its ops makes a dummy tensor on the GPU.
        if _has_gpu():
            empty = torch.empty
            torch.empty = lambda *size, device=None, **options: empty(
                *size, device=None if device == "cuda" else device, **options
            )


def _tidy_up(_):
    if isinstance(sys.modules.get("pandas"), mock.MagicMock):
        del sys.modules["pandas"]
    # torch 2.13 prints a traceback at exit, when it meets the names that AITER gave its ops.
    for name in ("aiter.jit.core", "aiter.jit.utils.torch_guard", "torch_guard"):
        getattr(getattr(sys.modules.get(name), "aiter_lib", None), "_op_defs", set()).clear()


def _triton_driver(machine):
    from triton.backends.compiler import GPUTarget

    target = GPUTarget("hip", machine.settings["architecture"], 64)
    return SimpleNamespace(get_current_target=lambda: target, get_benchmarker=lambda: None)


def _watch_imports():
    wrapt.register_post_import_hook(_adapt_core, "aiter.jit.core")
    wrapt.register_post_import_hook(_adapt_norm, "aiter.ops.rmsnorm")
    wrapt.register_post_import_hook(_tidy_up, "aiter")


def in_child():
    """Run by the machine's ``sitecustomize``. If the child has rocm_accel, its CPU passes for the GPU."""
    machine = Machine(os.environ["AITER_MACHINE"])
    sys.meta_path.insert(0, _Finder(machine, is_child=True))
    ctypes.CDLL = _library_opener(machine, is_child=True)
    _watch_imports()
    wrapt.register_post_import_hook(lambda torch: current_gpu.watch().start(), "torch")

    def play_the_gpu(devices):
        devices.platform = lambda device: "rocm"
        devices.architecture = lambda device: machine.settings["architecture"]

    if machine.settings["has_gpu"]:
        wrapt.register_post_import_hook(play_the_gpu, "rocm_accel.system.devices")
        wrapt.register_post_import_hook(
            lambda triton: triton.runtime.driver.set_active(_triton_driver(machine)), "triton"
        )
    if machine.settings["read_only"]:
        # Permissions would not stop root.
        access = os.access
        os.access = lambda path, mode, **options: (
            access(path, mode, **options) and not (mode & os.W_OK and Path(path).is_relative_to(machine.site))
        )


@contextlib.contextmanager
def in_this_process(machine):
    """Puts AITER within reach of this process and its children, without importing it.

    It can be entered again, with a machine that was created anew in the same folder.
    """
    from triton.runtime import driver

    def is_aiters(name):
        return name.partition(".")[0] == "aiter"

    with (
        mock.patch.dict(os.environ, machine.variables),
        mock.patch.object(sys, "path", [str(machine.site), *sys.path]),
        mock.patch.object(driver, "_active", _triton_driver(machine)),
        mock.patch.object(ctypes, "CDLL", _library_opener(machine, is_child=False)),
        current_gpu.watch(),
    ):
        importlib.invalidate_caches()
        _watch_imports()
        sys.meta_path[:0] = finders = [_Revival(machine), _Finder(machine, is_child=False)]
        try:
            yield machine
        finally:
            sys.meta_path[:] = [finder for finder in sys.meta_path if finder not in finders]
            imported = {name: sys.modules.pop(name) for name in list(sys.modules) if is_aiters(name)}
            _kept.update(imported if machine.imports_the_real_one else {})
            _kept_paths.update(dict.fromkeys(path for path in sys.path if path.startswith(str(machine.site))))
            _forget_what_was_loaded()


class _Revival:
    """Answers ``import aiter`` with the modules that an earlier test imported."""

    def __init__(self, machine):
        self.machine = machine

    def find_spec(self, name, path, target=None):
        if name != "aiter" or not self.machine.imports_the_real_one:
            return None
        if name not in _kept:
            # An import that failed halfway has still registered torch ops, which belong to its modules.
            sys.path[:0] = _kept_paths
            self.exec_module(None)
            return None
        spec = importlib.machinery.ModuleSpec(name, self, origin=_kept[name].__file__)
        spec.submodule_search_locations = _kept[name].__path__
        return spec

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        sys.modules.update(_kept)
        for name in filter(_kept.__contains__, _WATCHED):
            wrapt.notify_module_loaded(_kept[name])


def _forget_what_was_loaded():
    for modules in (_kept, sys.modules):
        for name in [name for name in modules if name.removeprefix("aiter.jit.").startswith(_PREFIXES)]:
            del modules[name]
    for name in (*_WATCHED, "aiter.ops.rmsnorm"):
        wrapt.importer._post_import_hooks.pop(name, None)
    for cache in _library_caches:
        cache.clear()
    if core := _kept.get("aiter.jit.core"):
        core.build_module = core.own_build_module
        core.get_module.cache_clear()
        # What the import loaded stays, since a revived AITER asks for it again but would not build it.
        loaded = vars(core)["__mds"]
        for name in [name for name in loaded if not name.startswith("module_aiter_")]:
            del loaded[name]
        sys.modules["cpp_extension"].JIT_EXTENSION_VERSIONER.entries.clear()
        clear_caches(sys.modules["chip_info"], _kept["aiter.jit.utils.chip_info"])


def clear_caches(*modules):
    for module in modules:
        for function in vars(module).values():
            if isinstance(function, functools._lru_cache_wrapper):
                function.cache_clear()

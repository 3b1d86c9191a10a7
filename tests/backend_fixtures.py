"""Fixtures that put each back end's library, real or double, within reach for one test."""

import contextlib
import json
import os
import shutil
import sys
import weakref
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import rocm_accel
from rocm_accel import registry
from rocm_accel.libraries import aotriton_install, triton_runtime
from rocm_accel.libraries.aiter import builds
from rocm_accel.ops.attention.backends.aotriton import AotritonAttention
from rocm_accel.ops.attention.backends.aotriton_v3 import AotritonV3Attention
from rocm_accel.ops.attention.backends.triton_backend import TritonAttention
from rocm_accel.reporting.reasons import Code, opt_in
from rocm_accel.routing import child_trial
from rocm_accel.system import devices
from rocm_accel.system.bounded_cache import BoundedCache
from tests import real_aiter
from tests.doubles import graphs as graph_double
from tests.doubles import pyaotriton
from tests.doubles.aiter_machine import Machine, loading, modules
from tests.doubles.rocm import RELEASES, Rocm

#: Modules with stubs of further compiled functions of AITER's.
STUBS = ["tests.doubles.aiter_machine.rowwise"]
#: Each back end's fixture, and the versions to run it at. A key (op, name) comes before the name alone.
SETUPS = {
    "aiter": ("aiter", ["0.1.7", "0.1.12", "0.1.20"]),
    "aotriton": ("rocm", ["2.6", "2.13"]),
    "aotriton-v3": ("pyaotriton_double", [(0, 11, 2), (0, 13)]),
    "aiter-triton": ("aiter_triton", [None]),
    "hub": ("hub", [None]),
    ("norm", "aiter-triton"): ("aiter_triton_rows", [None]),
    # The AITER that the tests install is too old for it.
    ("glu", "aiter-triton"): (None, []),
}
_OWN_REFUSALS = TritonAttention.refusals
_HUB_KERNELS = {"aiter-rope": ("rope", "rope.rope"), "aiter-flash-attn": ("mha", "attention.mha")}


def _forget(package):
    for name in [name for name in sys.modules if name.partition(".")[0] == package]:
        del sys.modules[name]


@pytest.fixture
def fresh_backends(unvetted, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(triton_runtime, "_launchers", BoundedCache())
    registry._backends.clear()
    yield
    registry._backends.clear()


@pytest.fixture
def no_child_trial(monkeypatch):
    """A child costs seconds. Its own tests show what it does."""
    monkeypatch.setattr(child_trial, "why_failed", lambda *args, **kwargs: None)
    # AITER then builds in this process, which must ask for rounding as the child would have.
    for name, value in builds._ROUNDING.items():
        monkeypatch.setenv(name, value)


@pytest.fixture(autouse=True)
def _own_attention_only_by_name(monkeypatch):
    """As on a CPU. It would take most calls from the other back ends, and their tests could not tell."""

    def refusals(*arguments):
        return _OWN_REFUSALS(*arguments) or [opt_in("this test leaves it out")]

    monkeypatch.setattr(TritonAttention, "refusals", refusals)


@pytest.fixture
def own_attention(monkeypatch, _own_attention_only_by_name):
    """Gives our kernel its place in the default order, even in the interpreter."""
    pytest.importorskip("triton")

    def refusals(*arguments):
        return [reason for reason in _OWN_REFUSALS(*arguments) if reason.code is not Code.OPT_IN]

    monkeypatch.setattr(TritonAttention, "refusals", refusals)


@pytest.fixture
def least_keys(monkeypatch):
    """Sets the size from which transformers' masked attention is routed, on a CPU too."""

    def set_to(keys):
        sizes = {"_LEAST_KEYS": keys, "_LEAST_KEYS_TO_WAIT": keys, "_LEAST_ENTRIES_TO_WAIT": 0}
        for name, value in {"_GPUS": ("rocm", "cuda", "cpu"), **sizes}.items():
            monkeypatch.setattr(f"rocm_accel.adapters.transformers.attention.break_even.{name}", value)

    return set_to


@pytest.fixture
def graphs(monkeypatch, device, unvetted, no_child_trial):
    """Gives weak references to the graphs that steps have been captured in. A CPU gets the double."""
    if device.type == "cpu":
        graph_double.install(monkeypatch)
    from rocm_accel.adapters.transformers.decode.step_graph import StepGraph

    made, capture = [], StepGraph.capture

    def recorded(self, *arguments):
        made.append(weakref.ref(self))
        capture(self, *arguments)

    monkeypatch.setattr(StepGraph, "capture", recorded)
    return made


@pytest.fixture
def short_stages(monkeypatch):
    """A few tokens then reach a capture, and a few more the next stage."""
    monkeypatch.setattr("rocm_accel.adapters.transformers.decode.steps.CAPTURE_STEPS", 1)
    for name, value in {"_SHORTEST": 16, "_USUAL": 16, "_OVERLAP": 2}.items():
        monkeypatch.setattr(f"rocm_accel.ops.decode.stages.{name}", value)


@pytest.fixture
def amd_gpu(monkeypatch, fresh_backends):
    """Makes the CPU pass for a gfx942."""
    monkeypatch.setattr(devices, "platform", lambda device: "rocm")
    monkeypatch.setattr(devices, "architecture", lambda device: "gfx942")


@pytest.fixture
def rocm(monkeypatch, tmp_path, fresh_backends):
    with torch.library._scoped_library("aten", "IMPL") as library:

        def become(release, long_trials=False):
            # They take a CPU seconds for each kind of call.
            if not long_trials:
                monkeypatch.setattr(AotritonAttention, "long_trial_lengths", ())
            double = Rocm(RELEASES.get(release, release))
            double.install(monkeypatch, tmp_path, library, devices, aotriton_install)
            registry._backends.clear()
            return double

        yield become


@pytest.fixture
def aiter(monkeypatch, tmp_path_factory, amd_gpu):
    """Installs AITER's real Python over stubs of its compiled modules, without importing it."""
    if not real_aiter.FOLDER.is_dir():
        pytest.skip("AITER_FOLDER does not name a real AITER")
    monkeypatch.setattr(builds, "failures", {})
    builds.guard.cache_clear()
    modules.calls.clear()
    with contextlib.ExitStack() as stack:

        def install(version=None, **settings):
            folder = tmp_path_factory.getbasetemp() / "aiter-machine"
            machine = Machine.create(folder, version, **{"stubs": STUBS, **settings})
            monkeypatch.setattr(devices, "architecture", lambda device: machine.settings["architecture"])
            return stack.enter_context(loading.in_this_process(machine))

        yield install


@pytest.fixture
def pyaotriton_double(monkeypatch, amd_gpu, no_child_trial):
    def install(release=(0, 13), **options):
        monkeypatch.setattr(AotritonV3Attention, "long_trial_lengths", ())
        events = []

        def stream(name):
            return SimpleNamespace(
                name=name, wait_stream=lambda other: events.append(f"{name} waits for {other.name}")
            )

        monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream("current"))
        monkeypatch.setattr(torch.cuda, "default_stream", lambda device: stream("null"))
        monkeypatch.setattr(
            torch.cuda, "stream", lambda s: events.append(f"on {s.name}") or contextlib.nullcontext()
        )
        monkeypatch.setitem(sys.modules, "pyaotriton", module := pyaotriton.make(release, events, **options))
        return module, events

    return install


@pytest.fixture
def aiter_triton(fresh_backends):
    """Registers the real AITER's Triton side, as a program that has already imported it would have."""
    if not real_aiter.FOLDER.is_dir():
        pytest.skip("AITER_FOLDER does not name a real AITER")

    def register(architecture="gfx942"):
        _forget("aiter")
        sys.modules.update(real_aiter.stand_ins(architecture))

    register()
    yield register
    _forget("aiter")


@pytest.fixture
def aiter_triton_rows(aiter_triton, monkeypatch):
    """Its norm asks for a GPU's compute units, puts a buffer on "cuda", and gives a list as a grid."""
    if torch.cuda.is_available():
        return
    from triton.runtime.interpreter import InterpretedFunction

    run, empty = InterpretedFunction.run, torch.empty

    def run_with_a_tuple(*args, grid, **options):
        return run(*args, grid=lambda meta: tuple(grid(meta) if callable(grid) else grid), **options)

    def empty_on_the_cpu(*shape, device=None, **options):
        return empty(*shape, device="cpu" if device == "cuda" else device, **options)

    monkeypatch.setattr(InterpretedFunction, "run", run_with_a_tuple)
    monkeypatch.setattr(torch, "empty", empty_on_the_cpu)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda _: SimpleNamespace(multi_processor_count=2)
    )


@pytest.fixture
def hub(monkeypatch, tmp_path, aiter_triton):
    """Local kernel folders for the real loader.

    They hold the sources in ``HUB_KERNELS_FOLDER`` (a checkout of huggingface/kernels-community), or else
    lead to the installed AITER, from which those were cut.
    """
    kernels = pytest.importorskip("kernels", minversion="0.16")
    for repository, (submodule, new_path) in _HUB_KERNELS.items():
        name, build = repository.replace("-", "_"), tmp_path / repository / "build"
        variant = build / (
            "torch-cuda" if torch.version.cuda else "torch-rocm" if torch.version.hip else "torch-cpu"
        )
        if checkout := os.environ.get("HUB_KERNELS_FOLDER"):
            shutil.copytree(Path(checkout, repository, "torch-ext", name), variant)
            for arch_info in variant.rglob("arch_info.py"):
                arch_info.write_text(arch_info.read_text() + "\n_CACHED_ARCH = 'gfx942'\n")
            for driver_query in variant.glob("_kernels/flash_attn_triton_amd/__init__.py"):
                driver_query.write_text("flash_attn_2 = None\n")
        else:
            variant.mkdir(parents=True)
            (variant / "__init__.py").touch()
            moved = real_aiter.FOLDER.joinpath("ops/triton", *new_path.split(".")).with_suffix(".py").exists()
            source = f"aiter.ops.triton.{new_path if moved else submodule}"
            (variant / f"{submodule}.py").write_text(
                f"import sys, {source}\nsys.modules[__name__] = sys.modules[{source!r}]\n"
            )
        metadata = {"name": repository, "id": f"_{name}_{tmp_path.name}", "version": 1, "license": "MIT"}
        metadata |= {"python-depends": [], "backend": {"type": variant.name.removeprefix("torch-")}}
        (variant / "metadata.json").write_text(json.dumps(metadata))
    folders = (f"kernels-community/{repository}={tmp_path / repository}" for repository in _HUB_KERNELS)
    monkeypatch.setenv("LOCAL_KERNELS", ":".join(folders))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return kernels


def _setup(op, name):
    return SETUPS.get((op, name)) or SETUPS.get(name) or (None, [None])


def setups(op):
    return [(name, version) for name in registry.op(op).backends for version in _setup(op, name)[1]]


@pytest.fixture
def device_of(request, device, no_child_trial):
    def set_up(op, name, version):
        fixture = _setup(op, name)[0] and request.getfixturevalue(_setup(op, name)[0])
        if version is not None:
            fixture(version)
        rocm_accel.enable(hosts=[], **{op: name})
        return device if version is None else torch.device("cpu")

    return set_up

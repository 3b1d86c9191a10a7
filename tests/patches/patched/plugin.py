"""A process without ``rocm_accel``, whose CPU passes for an AMD GPU with the doubles of its libraries."""

import contextlib
import importlib
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
import torch._dynamo
import torch.utils.cpp_extension
import wrapt

from tests.doubles.rocm import RELEASES, Rocm

HOST = os.environ["PATCHED_HOST"]
AOTRITON = "transformer_engine.pytorch.attention.dot_product_attention.aotriton"
_PACKAGES = (
    *(AOTRITON, "transformer_engine.pytorch.attention.aiter_rope", "apex.transformer.functional.aiter_rope"),
    *("transformers.integrations.aiter_attention", "transformers.integrations.aiter_rope"),
)
_library = {}


@contextlib.contextmanager
def library_lent():
    """For reading the cases of the adapters' tests, and for the tests of ``enable()``."""
    del sys.modules["rocm_accel"]
    sys.modules.update(_library)
    try:
        yield importlib.import_module("rocm_accel")
    finally:
        for name in [name for name in sys.modules if name.partition(".")[0] == "rocm_accel"]:
            _library[name] = sys.modules.pop(name)
        sys.modules["rocm_accel"] = None


def _pass_for_amd(device_module):
    device_module.platform = lambda device: "rocm"
    device_module.architecture = lambda device: "gfx942"


def pytest_configure():
    sys.modules["rocm_accel"] = None
    torch.set_num_threads(1)
    torch.version.hip = "7.0"
    torch.utils.cpp_extension.ROCM_HOME = "/opt/rocm"
    for package in _PACKAGES:
        wrapt.register_post_import_hook(_pass_for_amd, f"{package}._device")
    scratch = Path(os.environ["PATCHED_SCRATCH"])
    shutil.copytree(Path(__file__).parents[2] / "doubles/aiter", scratch / "site/aiter")
    (scratch / "site/aiter/_version.py").write_text("__version__ = '0.1.20'\n")
    sys.path.insert(0, str(scratch / "site"))
    os.environ.update(AITER_JIT_DIR=str(scratch / "jit"), XDG_CACHE_HOME=str(scratch / "cache"))
    if HOST == "apex":
        from tests.adapters.apex import double

        sys.modules[double.EXTENSION] = double.extension()
        importlib.import_module(double.MODULE)
    elif HOST == "transformer_engine":
        from tests.adapters.transformer_engine import stand_in

        stand_in.prepare()
        sys.modules[stand_in.EXTENSION].fused_rope_backward = _te_rope_backward
        importlib.import_module("transformer_engine.pytorch")
    else:
        importlib.import_module("transformers.modeling_utils")


def _te_rope_backward(gradient, freqs, *_):
    from tests.adapters.transformer_engine import formulas, stand_in

    given = stand_in.arguments_of("backward")
    options = {
        name: getattr(given["ctx"], name) for name in ("tensor_format", "interleaved", "cp_size", "cp_rank")
    }
    options |= {name: given.get(name) for name in ("cu_seqlens", "start_positions")}
    with torch.enable_grad():
        t = torch.zeros_like(gradient, requires_grad=True)
        return torch.autograd.grad(formulas.rope(t, freqs, **options), t, gradient)[0]


@pytest.fixture
def aiter_calls():
    """The names of the kernels that AITER's double has run since the last look."""
    calls = importlib.import_module("aiter.jit.core").calls
    calls.clear()

    def take():
        names = [name for name, _ in calls]
        calls.clear()
        return names

    return take


@pytest.fixture
def torch_release():
    return "2.9"


@pytest.fixture(autouse=True)
def rocm(monkeypatch, tmp_path, torch_release):
    """For TE, the double of ROCm's attention ops."""
    torch.manual_seed(0)
    if HOST != "transformer_engine":
        yield None
        return
    from tests.adapters.transformer_engine import stand_in

    monkeypatch.setenv("NVTE_FLASH_ATTN", "0")
    double, patch = Rocm(RELEASES[torch_release]), sys.modules[AOTRITON]
    with torch.library._scoped_library("aten", "IMPL") as library, stand_in.cpu_as_gpu():
        double.install(monkeypatch, tmp_path, library, patch._device, patch._aotriton_install)
        patch._router.use("attention", patch.AotritonAttention())
        yield double


@pytest.fixture
def library():
    with library_lent() as rocm_accel:
        yield rocm_accel
        rocm_accel.disable()

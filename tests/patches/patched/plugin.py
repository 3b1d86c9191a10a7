"""A process without ``rocm_accel``, whose CPU passes for an AMD GPU with AITER's real Python."""

import contextlib
import importlib
import os
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch._dynamo
import torch.utils.cpp_extension
from torch.torch_version import TorchVersion

from tests.doubles.aiter_machine import Machine, loading, modules
from tests.doubles.rocm import RELEASES, Rocm

HOST = os.environ["PATCHED_HOST"]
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


def pytest_configure():
    sys.modules["rocm_accel"] = None
    torch.set_num_threads(1)
    torch.version.hip = "7.0"
    torch.utils.cpp_extension.ROCM_HOME = "/opt/rocm"
    if HOST == "apex":
        from tests.adapters.apex import double

        sys.modules[double.EXTENSION] = extension = double.extension()
        extension.forward = _with_length_check(extension.forward)
        importlib.import_module(double.MODULE)
    elif HOST == "transformer_engine":
        from tests.adapters.transformer_engine import stand_in

        stand_in.prepare()
        importlib.import_module("transformer_engine.pytorch")
    else:
        importlib.import_module("transformers.modeling_utils")
        importlib.import_module("transformers.testing_utils").require_torch_gpu = lambda test: test


def _with_length_check(kernel):
    def checked(t, freqs, transpose):
        # fwd in Apex's csrc/megatron/fused_rotary_positional_embedding.cpp
        modules.check(len(t) == len(freqs), "expected input and freqs tensor have the same sequence length")
        return kernel(t, freqs, transpose)

    return checked


@pytest.fixture
def aiter_calls():
    """The names of the compiled functions that AITER has called since the last look."""
    modules.calls.clear()

    def take():
        names = [name for name, _ in modules.calls]
        modules.calls.clear()
        return names

    return take


@pytest.fixture(autouse=True)
def gpu(request, monkeypatch):
    """The properties of the GPU that the CPU plays."""
    torch.manual_seed(0)
    monkeypatch.setattr(request.module, "DEVICE", "cpu", raising=False)
    properties = SimpleNamespace(major=9, minor=0, gcnArchName="gfx942:sramecc+:xnack-")
    with contextlib.ExitStack() as stack:
        if HOST == "transformer_engine":
            from tests.adapters.transformer_engine import stand_in

            monkeypatch.setenv("NVTE_FLASH_ATTN", "0")
            stack.enter_context(stand_in.cpu_as_gpu())
        # True for any tensor. The library would take a function of ours for a patch, and stand aside.
        stack.enter_context(mock.patch.object(torch.Tensor, "is_cuda", property(torch.is_tensor)))
        stack.enter_context(mock.patch.object(torch.cuda, "get_device_properties", return_value=properties))
        yield properties


@pytest.fixture
def play_aiter(gpu, monkeypatch):
    """Gives AITER another version and GPU, as ``Machine.create`` does, and makes the patches look again."""
    machine = Machine(os.environ["AITER_MACHINE"])
    version_file = machine.package / "_version.py"
    text, settings = version_file.read_text(), machine.settings

    def look_again():
        names = ("chip_info", "rope_aiter", "aiter_rotary", "aiter_flash_attention")
        loading.clear_caches(*(module for name, module in list(sys.modules.items()) if name.endswith(names)))

    def play(version, architecture="gfx942", python=None):
        monkeypatch.setattr(importlib.import_module("aiter._version"), "__version__", version)
        version_file.write_text(f"__version__ = {version!r}\n")
        machine.set(architecture=architecture)
        gpu.gcnArchName = f"{architecture}:xnack-"
        look_again()

    yield play
    version_file.write_text(text)
    machine.set(architecture=settings["architecture"])
    look_again()


@pytest.fixture
def torch_release():
    return "2.11"


@pytest.fixture(autouse=HOST == "transformer_engine")
def rocm(monkeypatch, tmp_path, torch_release, gpu):
    """The double of ROCm's attention ops."""
    from transformer_engine.pytorch.attention.dot_product_attention import torch_aotriton

    monkeypatch.setattr(torch_aotriton, "_TORCH_DIR", tmp_path)
    torch_aotriton._get_aotriton_version.cache_clear()
    torch_aotriton._has_kernel_images.cache_clear()
    double = Rocm(RELEASES.get(torch_release, torch_release))
    gpu.gcnArchName = f"{double.build.architecture}:xnack-"
    monkeypatch.setattr(torch_aotriton, "_TORCH_VERSION", TorchVersion("{}.{}.0".format(*double.build.torch)))
    with torch.library._scoped_library("aten", "IMPL") as library:
        double.install(monkeypatch, tmp_path, library, mock.MagicMock(), mock.MagicMock())
        yield double


@pytest.fixture
def library(monkeypatch):
    """It sees a CPU, so that its calls can be told from the patch's."""
    with library_lent() as rocm_accel:
        # A dotted name would not resolve: the start-up hook has left ``system`` under an earlier package.
        monkeypatch.setattr(
            importlib.import_module("rocm_accel.system.devices"), "platform", lambda device: "cpu"
        )
        yield rocm_accel
        rocm_accel.disable()


def import_again(module):
    """Runs a host's file again, with the patch's module that its block imports."""
    package = sys.modules[module.__package__]
    with mock.patch.dict(sys.modules), mock.patch.dict(vars(package)):
        for name in ("rope_aiter", "fused_rope_aiter", module.__name__.rpartition(".")[2]):
            sys.modules.pop(f"{module.__package__}.{name}", None)
            vars(package).pop(name, None)
        return importlib.import_module(module.__name__)


@pytest.fixture(params=["absent", "unrelated", "broken"])
def unusable_aiter(request, monkeypatch, tmp_path):
    """Returns what a message about it must say."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "aiter"]:
        monkeypatch.delitem(sys.modules, name)
    (tmp_path / "aiter.py").write_text("raise KeyError('gfx803')" if request.param == "broken" else "")
    monkeypatch.syspath_prepend(tmp_path)
    with mock.patch.dict(sys.modules, {"aiter": None} if request.param == "absent" else {}):
        yield {"absent": "ModuleNotFoundError", "unrelated": "has no RoPE|not a package", "broken": "gfx803"}[
            request.param
        ]

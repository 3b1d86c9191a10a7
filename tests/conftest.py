import gc
import importlib.metadata
import os
import sys

import pytest
import torch

if not torch.cuda.is_available():
    # Read when Triton is first imported.
    os.environ["TRITON_INTERPRET"] = "1"
# Liger would compile some 200 variants of its experts' kernels to choose among, which takes minutes.
os.environ["LIGER_FUSED_MOE_AUTOTUNE"] = "0"
if importlib.metadata.version("transformers").startswith("4."):
    # Trainer imports it if it is there, and the one that TRL brings needs a newer huggingface_hub.
    sys.modules["datasets"] = None

import rocm_accel
from rocm_accel.ops.attention import readback
from rocm_accel.routing import verdicts, vetting
from tests.support import Routes, shrink_heap

pytest_plugins = ["tests.backend_fixtures", "tests.compile_fixtures", "tests.quick_interpreter"]
torch.set_num_threads(1)


def pytest_collection_finish():
    """The collector would otherwise walk all of torch and transformers again and again."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def _small_heap():
    shrink_heap()


@pytest.fixture(autouse=True)
def _clean_slate(monkeypatch):
    for name in [
        name for name in os.environ if name.startswith(("ROCM_ACCEL", "NVTE_USE_AITER", "USE_ROCM_AITER"))
    ]:
        monkeypatch.delenv(name)
    rocm_accel.disable()
    torch.manual_seed(0)
    yield
    rocm_accel.disable()


@pytest.fixture
def device():
    """The GPU where there is one, so that the same suite checks real kernels."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture
def routes():
    return Routes()


@pytest.fixture
def unvetted(monkeypatch):
    """Forget all verdicts, and keep this test's from the others."""
    monkeypatch.setattr(verdicts, "in_process", {})
    monkeypatch.setattr(vetting, "_warned", set())


@pytest.fixture
def waits(monkeypatch):
    """One entry for each time that we wait for a device to hand over values."""
    seen, read = [], readback._read
    monkeypatch.setattr(readback, "_read", lambda requests: seen.append(len(requests)) or read(requests))
    return seen

"""These tests need Megatron Core. A few also need Transformer Engine, as in the tests of its adapter."""

import contextlib
import importlib.util

import pytest
import torch

from rocm_accel.benchmarks.megatron import one_rank
from rocm_accel.measuring import session
from tests.adapters.transformer_engine import stand_in

if importlib.util.find_spec("megatron") is None:
    collect_ignore_glob = ["test_*.py"]
elif importlib.util.find_spec("transformer_engine") and not torch.cuda.is_available():
    stand_in.prepare()


@pytest.fixture
def groups():
    with one_rank(session.best_device()):
        yield


@pytest.fixture
def models_run(monkeypatch):
    """Megatron's models insist on CUDA, compile their activations, and reject TE's variables."""
    from megatron.core.tensor_parallel import random

    for name in ("NVTE_FLASH_ATTN", "NVTE_FUSED_ATTN", "NVTE_UNFUSED_ATTN"):
        monkeypatch.delenv(name, raising=False)
    if not torch.cuda.is_available():
        monkeypatch.setattr(torch.cuda, "current_device", lambda: "cpu")
        monkeypatch.setattr(
            "megatron.core.fusions.fused_softmax.get_default_causal_mask",
            lambda length: torch.ones(length, length, dtype=torch.bool).triu(1),
        )
        monkeypatch.setattr(random, "_get_cuda_rng_state", lambda *_, **__: torch.get_rng_state())
        monkeypatch.setattr(random, "_set_cuda_rng_state", lambda *_, **__: None)
        monkeypatch.setattr(random.CudaRNGStatesTracker, "fork", lambda *_: contextlib.nullcontext())
    with torch.compiler.set_stance("force_eager"):
        yield

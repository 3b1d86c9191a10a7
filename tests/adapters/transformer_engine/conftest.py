"""These tests need Transformer Engine: the whole of it on a GPU, and its Python package alone on a CPU."""

import contextlib
import importlib.util
import re
import sys
from collections import Counter

import pytest
import torch

from tests.adapters.transformer_engine import stand_in

if importlib.util.find_spec("transformer_engine") is None:
    collect_ignore_glob = ["test_*.py", "*/test_*.py"]
elif not torch.cuda.is_available():
    stand_in.prepare()


@pytest.fixture(autouse=True)
def _host(monkeypatch):
    import transformer_engine.pytorch  # noqa: F401

    for name in ("NVTE_FUSED_ATTN", "NVTE_UNFUSED_ATTN"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("NVTE_FLASH_ATTN", "0")
    # On a GPU, calls as small as the tests' would stay with TE.
    monkeypatch.setattr("rocm_accel.adapters.transformer_engine.rope.wrappers._BREAK_EVEN", {})
    with contextlib.nullcontext() if torch.cuda.is_available() else stand_in.cpu_as_gpu():
        yield


@pytest.fixture
def kernel_calls(monkeypatch):
    """Counts the calls of each of TE's own kernels."""
    calls, extension = Counter(), sys.modules[stand_in.EXTENSION]

    def counted(name, kernel):
        return lambda *args: calls.update([name]) or kernel(*args)

    for name in ("fused_attn_fwd", "fused_attn_bwd", "fused_rope_forward"):
        monkeypatch.setattr(extension, name, counted(name, getattr(extension, name)))
    return calls


@pytest.fixture
def fork(monkeypatch):
    """TE's kernels refuse what the AOTriton path of ROCm's fork refuses, when asked and when called."""
    extension = sys.modules[stand_in.EXTENSION]
    select = extension.get_fused_attn_backend

    def refuses(given, grouped, same_heads, bias_type):
        mask, (left, right) = given["attn_mask_type"], given["window_size"]
        return (
            grouped
            or not same_heads
            or re.search("padding|bottom_right", mask)
            or (mask == "causal" and given["max_seqlen_q"] != given["max_seqlen_kv"])
            or left >= 0
            or right > 0
            or bias_type != "no_bias"
            or given.get("softmax_type", "vanilla") != "vanilla"
        )

    def selector(*args):
        given = stand_in.arguments_of("get_attention_backend")
        grouped, same = (
            given["num_heads"] != given["num_gqa_groups"],
            given["head_dim_qk"] == given["head_dim_v"],
        )
        if not refuses(given, grouped, same, given["core_attention_bias_type"]):
            return select(*args)
        none = extension.NVTE_Fused_Attn_Backend.NVTE_No_Backend
        return (none, "refused") if len(args) == 1 else none

    def guarded(name, kernel):
        def run(*args):
            given = stand_in.arguments_of(name)
            q, v = given["q"].shape, given["v"].shape
            if refuses(given, q[-2] != v[-2], q[-1] == v[-1], given["attn_bias_type"]):
                raise RuntimeError(
                    "Invalid combination of data type and sequence length for rocm fused attention"
                )
            return kernel(*args)

        return run

    monkeypatch.setattr(extension, "get_fused_attn_backend", selector)
    for name in ("fused_attn_fwd", "fused_attn_bwd"):
        monkeypatch.setattr(extension, name, guarded(name, getattr(extension, name)))

import importlib.util
import inspect
from itertools import accumulate
from types import SimpleNamespace
from unittest import mock

import megatron.core
import pytest
import torch
from megatron.core import parallel_state
from megatron.core.models.common.embeddings import rope_utils

# This name is taken before any enable(), as Megatron's attention takes it.
from megatron.core.models.common.embeddings.rope_utils import apply_rotary_pos_emb
from packaging.version import Version

import rocm_accel
from tests.support import assert_as_accurate, assert_near, results_and_gradients

RELEASE = Version(megatron.core.__version__).release[:2]
YARN = 1.3466
needs_te = pytest.mark.skipif(
    importlib.util.find_spec("transformer_engine") is None, reason="needs Transformer Engine"
)
_PARAMETERS = inspect.signature(apply_rotary_pos_emb).parameters


def since(*release):
    return pytest.mark.skipif(release > RELEASE, reason="this Megatron is too old")


def group_of(size, rank):
    return SimpleNamespace(size=lambda: size, rank=lambda: rank)


def rotate(t, freqs, bounds=None, *, interleaved=False, latent=False, fused=False, group=None, **options):
    """Calls Megatron's entry point as a model of this release would."""
    config = SimpleNamespace(
        apply_rope_fusion=fused,
        rotary_interleaved=interleaved,
        multi_latent_attention=latent,
        mrope_section=None,
    )
    group = group or group_of(1, 0)
    if "mla_rotary_interleaved" in _PARAMETERS:
        options["mla_rotary_interleaved"] = latent
    if "cp_group" in _PARAMETERS:
        return apply_rotary_pos_emb(t, freqs, config, bounds, cp_group=group, **options)
    place = {"get_context_parallel_world_size": group.size, "get_context_parallel_rank": group.rank}
    with mock.patch.multiple(parallel_state, **place):
        return apply_rotary_pos_emb(t, freqs, config, bounds, **options)


def dense(*args, **kwargs):
    return rope_utils._apply_rotary_pos_emb_bshd(*args, **kwargs)


def bounds_of(lengths, device):
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)


def against_stock(function, inputs, **settings):
    """Compares results, gradients, dtypes and strides with stock's and float64's. We stay enabled."""
    rocm_accel.disable()
    stock, exact = (results_and_gradients(function, inputs, dtype) for dtype in (None, torch.float64))
    rocm_accel.enable(**{"anywhere": True, "rope": "triton", **settings})
    ours = results_and_gradients(function, inputs)
    assert [(x.dtype, x.shape) for x in ours] == [(x.dtype, x.shape) for x in stock]
    assert _strides(ours[0]) == _strides(stock[0])
    if inputs[0].dtype == torch.float32:
        assert_near(ours, exact, 1e-6)
    else:
        assert_as_accurate(ours, stock, exact)


def _strides(x):
    return [stride for stride, size in zip(x.stride(), x.shape, strict=True) if size > 1]

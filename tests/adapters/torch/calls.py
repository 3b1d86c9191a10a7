"""Calls of SDPA that torch runs on its math kernel on any device, and their comparison with stock."""

import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

import rocm_accel
from tests.support import ATTENTION, assert_as_accurate, results_and_gradients

__all__ = ["ATTENTION", "compare", "inputs", "on_math", "rows_of_torch", "sdpa"]


def inputs(device, query=(2, 4, 24, 16), key=None, value=None, dtype=torch.float16):
    shapes = query, key or query, value or key or query
    return [torch.randn(shape, device=device).to(dtype) for shape in shapes]


def on_math(query, key, value, *args, **kwargs):
    """No fused kernel takes five axes. This SDPA was imported before any ``enable()``."""
    return sdpa(query[None], key[None], value[None], *args, **kwargs)[0]


def compare(function, tensors, **settings):
    """Leaves rocm_accel enabled."""
    rocm_accel.disable()
    stock = results_and_gradients(function, tensors)
    exact = results_and_gradients(function, tensors, torch.float64)
    rocm_accel.enable(**{"anywhere": True, **settings})
    ours = results_and_gradients(function, tensors)
    assert_as_accurate(ours, stock, exact)
    return ours, stock


def rows_of_torch():
    rows = rocm_accel.report().to_dict()["routes"]
    return sum(row["calls"] for row in rows if row["host"] == "torch")

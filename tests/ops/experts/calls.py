"""Arguments of ``rocm_accel.experts``, and what it must compute, written out for one token at a time."""

import torch
from torch.nn import functional

import rocm_accel
from tests.support import assert_near, results_and_gradients

GPT_OSS = {"interleaved": True, "limit": 1.0, "alpha": 1.702, "up_offset": 1.0}


def swiglu(projected):
    gate, up = projected.chunk(2, -1)
    return functional.silu(gate) * up


def gpt_oss_gate(projected):
    gate, up = projected[..., ::2].clamp(max=1), projected[..., 1::2].clamp(-1, 1)
    return gate * torch.sigmoid(1.702 * gate) * (up + 1)


def random_index(device, tokens=12, experts=4, top_k=2):
    return torch.rand(tokens, experts, device=device).topk(top_k).indices


def random_tensors(index, experts=4, width=32, intermediate=16, gated=True, dtype=torch.float32):
    """x, the routing weights, both weights and both biases."""
    projected = 2 * intermediate if gated else intermediate
    tensors = (
        torch.randn(len(index), width),
        torch.rand(index.shape),
        torch.randn(experts, projected, width) / width**0.5,
        torch.randn(experts, width, intermediate) / intermediate**0.5,
        torch.randn(experts, projected),
        torch.randn(experts, width),
    )
    return [tensor.to(index.device, dtype) for tensor in tensors]


def ours(index, **options):
    def function(x, routing_weights, up, down, up_bias, down_bias):
        biases = {"up_bias": up_bias, "down_bias": down_bias}
        return rocm_accel.experts(x, index, routing_weights, up, down, **biases, **options)

    return function


def formula(index, gate=swiglu):
    def function(x, routing_weights, up, down, up_bias, down_bias):
        is_routed = (index >= 0) & (index < len(up))
        expert = index.where(is_routed, 0)
        hidden = gate(torch.einsum("tkoi,ti->tko", up[expert], x) + up_bias[expert])
        outputs = torch.einsum("tkoi,tki->tko", down[expert], hidden) + down_bias[expert]
        return (outputs * (routing_weights * is_routed)[..., None]).sum(1)

    return function


def assert_right(index, tensors, gate=swiglu, **options):
    """Gives the result and the gradients."""
    results = results_and_gradients(ours(index, **options), tensors)
    exact = results_and_gradients(formula(index, gate), tensors, torch.float64)
    assert_near(results, exact, max(2 * torch.finfo(tensors[0].dtype).eps, 1e-5))
    return results

"""A call like an earlier one takes a shortcut, which must notice whatever has changed."""

import pytest
import torch
from transformers.models.llama import modeling_llama

import rocm_accel
from tests.support import assert_near

Q, K = torch.randn(2, 3, 3, 8), torch.randn(2, 3, 3, 8)
COS, SIN = torch.randn(2, 2, 3, 8)


@pytest.mark.parametrize(
    ("call", "backend"),
    [
        (lambda rotate: rotate(K, Q, SIN, COS), "torch"),
        (lambda rotate: rotate(Q, K, COS, SIN, unsqueeze_dim=2), "torch"),
        (lambda rotate: rotate(Q, K, sin=COS, cos=SIN), "torch"),
        (lambda rotate: rotate(Q.double(), K.double(), COS, SIN), "torch"),
        (lambda rotate: rotate(Q, K[:1], COS, SIN), "host"),
        (lambda rotate: rotate(Q, K, COS, torch.complex(COS, SIN).conj().imag), "host"),
        (lambda rotate: torch.vmap(lambda q: rotate(q, K, COS, SIN)[0])(torch.stack([Q, K])), "host"),
    ],
)
def test_another_call_of_the_same_shapes(routes, call, backend):
    stock = call(modeling_llama.apply_rotary_pos_emb)
    rocm_accel.enable(anywhere=True, rope="torch")
    for _ in range(2):
        modeling_llama.apply_rotary_pos_emb(Q, K, COS, SIN)
    assert routes.calls("rope") == {"torch": 2}
    routes.reset()
    for _ in range(2):
        assert_near(call(modeling_llama.apply_rotary_pos_emb), stock, 1e-6)
    assert routes.calls("rope") == {backend: 2}


def test_other_settings(routes):
    for options in ({}, {"anywhere": True, "rope": "torch"}, {"anywhere": True, "rope": "aiter"}, {}):
        rocm_accel.enable(**options)
        routes.reset()
        for _ in range(3):
            modeling_llama.apply_rotary_pos_emb(Q, K, COS, SIN)
        assert routes.calls("rope") == {"torch" if options.get("rope") == "torch" else "host": 3}

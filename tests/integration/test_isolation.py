"""What a token or channel must not influence, it does not influence at all. No tolerance can show that."""

import pytest
import torch
from transformers.models.phi3 import modeling_phi3

import rocm_accel
from tests.adapters.transformers.models import LENGTH, VOCABULARY, WINDOW, batch, build
from tests.ops.attention.cases import Case
from tests.support import ATTENTION


def moved_by(model, inputs, row, position):
    """The positions in that row whose logits change with one token."""
    tokens = inputs["input_ids"].clone()
    tokens[row, position] = tokens[row, position] % (VOCABULARY - 1) + 1
    with torch.no_grad():
        before, after = (
            model(**given, use_cache=False).logits for given in (inputs, {**inputs, "input_ids": tokens})
        )
    rows, positions = (before != after).any(-1).nonzero().T.tolist()
    assert set(rows) == {row}
    return positions


@pytest.mark.parametrize(
    ("model_type", "form", "position", "reached"),
    [
        pytest.param("llama", "left", 9, range(9, LENGTH), id="causal"),
        pytest.param("llama", "left", 1, [1], id="left padding"),
        pytest.param("llama", "right", 12, [12], id="right padding"),
        pytest.param("llama", "packed", 2, range(2, 5), id="packed"),
        pytest.param("mistral", "plain", 3, range(3, 3 + WINDOW), id="window"),
    ],
)
def test_a_token_reaches_only_those_that_see_it(device, routes, enable, model_type, form, position, reached):
    enable(rope="torch")
    model = build(model_type, device, num_hidden_layers=1)
    assert moved_by(model, batch(form, device), 0, position) == list(reached)
    assert routes.calls("attention") == {ATTENTION: 2}


@pytest.mark.parametrize(
    ("name", "version"),
    [
        ("aiter", "0.1.20"),
        ("aotriton", "2.8"),
        ("aotriton", "2.13"),
        ("aotriton-v3", (0, 13)),
        ("torch", None),
    ],
    ids=str,
)
def test_keys_outside_the_window_get_no_gradient(device_of, routes, name, version):
    device = device_of("attention", name, version)
    case = Case(40, 40, (2, 2), (16, 16), options={"causal": True, "window": (15, 0)})
    q, k, v = (x.requires_grad_() for x in case.inputs(device, torch.bfloat16))
    last = case.ours(q, k, v)[:, -1]
    for gradient in torch.autograd.grad(last, (k, v), torch.randn_like(last)):
        assert gradient.transpose(0, 1).flatten(1).any(1).tolist() == [False] * 24 + [True] * 16
    assert routes.calls("attention") == {name: 1}


@pytest.mark.parametrize(("head_dim", "width"), [(128, 32), (80, 20)])
def test_unrotated_channels_pass_through_exactly(device, routes, head_dim, width):
    q, k, *grads = torch.randn(4, 1, 2, 3, head_dim, device=device)
    cos, sin = torch.randn(2, 1, 3, width, device=device)
    rocm_accel.enable(anywhere=True)
    outs = modeling_phi3.apply_rotary_pos_emb(q.requires_grad_(), k.requires_grad_(), cos, sin)
    for result, source in zip(
        (*outs, *torch.autograd.grad(outs, (q, k), grads)), (q, k, *grads), strict=True
    ):
        assert torch.equal(result[..., width:], source[..., width:])
        assert (result[..., :width] != source[..., :width]).all()
    assert routes.calls("rope") == {"triton": 1}

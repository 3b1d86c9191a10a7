"""Arguments of the public ops that a kernel would misread. Each is computed rightly, or named in an error."""

import sys

import pytest
import torch

import rocm_accel
from tests import formulas
from tests.ops.attention.cases import Case
from tests.support import ATTENTION, assert_near, results_and_gradients

X, TABLE, BOUNDS = torch.zeros(2, 5, 2, 8), torch.zeros(5, 8), torch.tensor([0, 2, 5])
JAGGED = torch.nested.nested_tensor_from_jagged(X[0], BOUNDS)
PACKED = dict.fromkeys("qkv", X[0])


@pytest.mark.parametrize("scale", [0.0, -0.2])
def test_a_scale_that_is_not_positive(device, routes, scale):
    ours, _, exact = Case(9, 9, options={"causal": True, "scale": scale}).run(device, torch.float32)
    assert_near(ours, exact, 2e-5)
    assert routes.reasons("attention") == "the scale is not positive"


@pytest.mark.parametrize("backend", [ATTENTION, "host"])
def test_the_largest_integer_as_a_window(device, routes, backend):
    rocm_accel.enable(hosts=[], attention=backend)
    ours, _, exact = Case(9, 5, options={"window": (sys.maxsize, sys.maxsize)}).run(device, torch.float32)
    assert_near(ours, exact, 2e-5)
    assert routes.calls("attention") == {backend: 1}


@pytest.mark.parametrize(
    ("keys", "values"),
    [(slice(192), slice(192, 320)), (slice(128), slice(132, 260))],
    ids=["narrow", "unaligned"],
)
def test_values_that_need_a_copy_stay_laid_out_like_their_keys(rocm, routes, keys, values):
    """As views of one projection they start with equal strides, which AOTriton needs on gfx942."""

    def split(function):
        return lambda q, fused: function(q, fused[..., keys], fused[..., values])

    rocm("2.9")
    inputs = torch.randn(2, 9, 2, keys.stop).half(), torch.randn(2, 9, 2, 320).half()
    exact = results_and_gradients(split(formulas.attend), inputs, torch.float64)
    assert_near(results_and_gradients(split(rocm_accel.attention), inputs), exact, 2**-9)
    assert routes.calls("attention") == {"aotriton": 1}


def test_sines_from_a_conjugate(device, routes):
    """Their memory holds the opposite sign."""
    x, angles = torch.randn(2, 5, 2, 8, device=device), torch.randn(5, 4, device=device)
    turns = torch.polar(torch.ones_like(angles), angles).conj()
    exact = formulas.rotate(x.double(), angles.cos()[:, None], -angles.sin()[:, None])
    assert_near([rocm_accel.rope(x, cos=turns.real, sin=turns.imag)], [exact], 1e-6)
    assert "lazily negated" in routes.reasons("rope")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": X.to_sparse()}, "q must be a dense tensor"),
        ({"k": JAGGED}, "k must be a dense tensor"),
        ({"layout": list("bshd")}, "layout must be one of"),
        ({"interleaved": "false"}, "interleaved must be True or False"),
        ({"rotary_dim": torch.tensor([4, 8])}, "rotary_dim must be an integer"),
        ({"cp_size": torch.tensor(1, device="meta")}, "cp_size must be an integer"),
        ({"angles": TABLE.to_sparse()}, "angles must be a dense tensor"),
        ({"angles": TABLE.to("meta")}, "angles is on meta"),
        ({"angles": None, "cos": TABLE, "sin": TABLE.to("meta")}, "sin is on meta"),
        ({"offsets": BOUNDS[:2].to("meta")}, "offsets is on meta"),
        ({"offsets": BOUNDS[:2].to_sparse()}, "offsets must be a dense tensor"),
        ({"q": X[0], "layout": "thd", "cu_seqlens": BOUNDS.to("meta")}, "cu_seqlens is on meta"),
        ({"q": X[0], "layout": "thd", "cu_seqlens": BOUNDS[None]}, "cu_seqlens must be a vector"),
    ],
)
def test_rope_names_the_argument(routes, change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rocm_accel.rope(**{"q": X, "angles": TABLE, **change})
    assert not routes.calls("rope")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k": X.to_sparse()}, "k must be a dense tensor"),
        ({"bias": JAGGED}, "bias must be a dense tensor"),
        ({"bias": torch.zeros(5, 5, device="meta")}, "bias is on meta"),
        ({"sinks": torch.zeros(2, device="meta")}, "sinks is on meta"),
        ({"scale": torch.tensor(0.3, requires_grad=True)}, "scale gets no gradient"),
        ({"scale": "0.3"}, "scale must be a number"),
        ({"scale": torch.ones(2)}, "scale must be one real number"),
        ({"causal": "false"}, "causal must be True or False"),
        ({"causal": torch.ones(5, 5).bool()}, "causal must be True or False"),
        ({"align": ["top_left"]}, "align must be one of"),
        ({"dropout": torch.zeros(2)}, "dropout must be one real number"),
        ({"dropout": None}, "dropout must be a number"),
        ({**PACKED, "cu_seqlens_q": BOUNDS.to("meta")}, "cu_seqlens_q is on meta"),
        ({**PACKED, "cu_seqlens_q": BOUNDS, "cu_seqlens_k": BOUNDS + 1}, "cu_seqlens_k must run from 0"),
    ],
)
def test_attention_names_the_argument(routes, change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rocm_accel.attention(**{**dict.fromkeys("qkv", X), **change})
    assert not routes.calls("attention")


@pytest.mark.parametrize(
    ("op", "shapes"),
    [
        ("rope", {"q": (2, 5, 4, 8), "k": (2, 5, 2, 8), "cos": (2, 5, 8), "sin": (2, 5, 8)}),
        (
            "attention",
            {"q": (2, 5, 4, 8), "k": (2, 7, 2, 8), "v": (2, 7, 2, 8), "bias": (2, 4, 5, 7), "sinks": (4,)},
        ),
    ],
)
def test_every_axis_that_is_one_too_long_is_noticed(routes, op, shapes):
    free = {"rope": {("q", 2), ("k", 2)}, "attention": {("v", 3)}}[op]
    for name, shape in shapes.items():
        for axis in (axis for axis in range(len(shape)) if (name, axis) not in free):
            longer = [size + (number == axis) for number, size in enumerate(shape)]
            arguments = {key: torch.zeros(size) for key, size in {**shapes, name: longer}.items()}
            # The message names one of the two arguments that disagree.
            with pytest.raises(ValueError, match=rf"^({'|'.join(shapes)}) "):
                getattr(rocm_accel, op)(**arguments)
    assert not routes.calls(op)

"""One grid for every back end, generated from its declared limits.

Inside them it must serve the call and be right. Just outside, it must refuse and say so.
"""

import pytest
import torch

from rocm_accel import registry
from rocm_accel.ops.rope import runner
from rocm_accel.ops.rope.call import RopeCall, RopeForm, shape_in_layout
from rocm_accel.ops.rope.reference import reference_rope
from rocm_accel.routing.limits import ATTENTION_FEATURES, ROPE_FEATURES, UP_TO_DOUBLE
from tests.backend_fixtures import setups
from tests.ops.attention.cases import CASES, CAUSAL, Case
from tests.support import assert_near, results_and_gradients

INTERPRETED = ("triton", "aiter-triton", "hub")
#: One example of each feature that a back end may lack, then forms that all must serve.
ROPE_CASES = {
    "start offsets": {"offsets": True},
    "context parallelism": {"cp_size": 2, "cp_rank": 1},
    "packed sequences with cos and sin": {"layout": "thd", "packed": True},
    "interleaved pairs written as halves": {"interleaved": True},
    "reversed rotation": {"reverse": True},
    "a result of another dtype": {"dtype": torch.float16, "out_dtype": torch.float32},
    "two-dimensional positions": {"image_width": 3, "width": 8},
    "a head size that is no power of two": {"head_dim": 24},
    "rotating other than all or half of a head": {"width": 4},
    "one tensor, angles": {"heads": (3,), "angles": True, "layout": "sbhd"},
    "two tensors, angles": {"angles": True, "per_pair": True},
    "one tensor, neighbours": {"heads": (2,), "interleaved": True, "interleaved_out": True},
    "equal heads, no power of two": {"heads": (3, 3), "layout": "bhsd"},
    "the last half": {"width": 8, "trailing": True, "per_pair": True},
    "one sequence": {"layout": "thd"},
    "packed angles": {"layout": "thd", "packed": True, "angles": True},
    **{f"rows in {layout}": {"layout": layout, "per_row": True} for layout in ("bshd", "sbhd", "bhsd")},
}
ATTENTION_CASES = {
    "packed sequences": CASES["packed-unequal-causal"],
    "windows that are not causal": Case(9, 9, options={"window": (4, 2)}),
    "a bias": CASES["bias-by-key"]._replace(options=CAUSAL),
    "dropout": Case(9, 9, options={"dropout": 1e-9}),
    **{name: CASES[name] for name in ("wide-causal", "wide-full", "decode-causal", "tall-causal-top-left")},
    **{
        name: CASES[name]._replace(queries=9, keys=9)
        for name in ("odd-head-size", "narrow-values", "one-key-head")
    },
    "sinks": Case(9, 9, sinks=True, options=CAUSAL),
}


def tolerance(dtype):
    return max(2 * torch.finfo(dtype).eps, 2e-5)


def dtypes_for(name, device):
    return [
        d for d in UP_TO_DOUBLE if not (d == torch.bfloat16 and name in INTERPRETED and device.type == "cpu")
    ]


def rope_call(
    device, dtype=torch.float32, heads=(4, 2), head_dim=16, layout="bshd", out_dtype=None, **options
):
    angles, per_row, packed, offsets = (
        options.pop(key, False) for key in ("angles", "per_row", "packed", "offsets")
    )
    form = RopeForm(layout, options.pop("width", head_dim), **options)
    tensors = [
        torch.randn(shape_in_layout(layout, 2, 6, n, head_dim), device=device).to(dtype) for n in heads
    ]
    # Longer and wider than the call needs.
    cos, sin = torch.randn(2, *[2] * per_row, 15, form.width, device=device).to(dtype)
    bounds, starts = (torch.tensor(values, device=device) for values in ([0, 2, 2, 6], [1, 3]))
    extras = bounds if packed else None, starts if offsets else None
    return RopeCall(tuple(tensors), cos, None if angles else sin, form, out_dtype or dtype, None, *extras)


def test_every_feature_has_a_case():
    assert ROPE_CASES.keys() >= ROPE_FEATURES.keys()
    assert ATTENTION_CASES.keys() >= ATTENTION_FEATURES.keys()


@pytest.mark.parametrize(("name", "version"), setups("rope"), ids=str)
def test_rope(device_of, routes, name, version):
    device = device_of("rope", name, version)
    limits = registry.load("rope", name).limits
    grid = [(label, options, label not in limits.lacks) for label, options in ROPE_CASES.items()]
    grid += [(str(dtype), {"dtype": dtype}, dtype in limits.dtypes) for dtype in dtypes_for(name, device)]
    for label, options, inside in grid:
        routes.reset()
        call = rope_call(device, **options)
        if not inside:
            assert runner.run("test", call) is None, label
            assert f"{name}: does not take {label}" in routes.reasons("rope")
            continue
        ours = results_and_gradients(
            lambda *xs, call=call: runner.run("test", call._replace(tensors=xs)), call.tensors
        )
        exact = results_and_gradients(
            lambda *xs, call=call: reference_rope(call._replace(tensors=xs)), call.tensors, torch.float64
        )
        assert routes.calls("rope") == {name: 1}, label
        assert ours[0].dtype == call.out_dtype
        assert ours[0].stride() == call.tensors[0].stride()
        assert_near(ours, exact, tolerance(call.tensors[0].dtype))


@pytest.mark.parametrize(("name", "version"), setups("attention"), ids=str)
def test_attention(device_of, routes, name, version):
    device = device_of("attention", name, version)
    limits = registry.load("attention", name).limits_on(device)
    small = Case(5, 5, heads=(2, 1), options=CAUSAL)
    grid = [
        (label, case, torch.float16, label not in limits.lacks) for label, case in ATTENTION_CASES.items()
    ]
    grid += [(str(dtype), small, dtype, dtype in limits.dtypes) for dtype in dtypes_for(name, device)]
    if most := limits.max_head_dim:
        grid.append((f"heads of {most + 8}", small._replace(dims=(most + 8,) * 2), torch.float16, False))
        grid.append(("the widest heads", small._replace(dims=(256, 256)), torch.float16, True))
    for label, case, dtype, inside in grid:
        routes.reset()
        inputs = case.inputs(device, dtype)
        exact = results_and_gradients(case.formula, inputs, torch.float64)
        assert_near(results_and_gradients(case.ours, inputs), exact, tolerance(dtype))
        assert routes.calls("attention") == {name if inside else "host": 1}, (
            label,
            routes.reasons("attention"),
        )
        assert inside or f"{name}: does not take {label}" in routes.reasons("attention")

"""Over random shapes, strides, dtypes and options, each back end either refuses a call or matches float64."""

import pytest
import torch

import rocm_accel
from rocm_accel import registry
from rocm_accel.ops.shared.precision import UP_TO_DOUBLE
from rocm_accel.routing import samples
from tests.integration import random_calls
from tests.support import error, results_and_gradients

#: Most kernels take only half precision, and Triton's interpreter only this kind of it.
DTYPES = [*UP_TO_DOUBLE, *[torch.float16] * 4]
#: Op, back end, version, and how many calls it must serve. Triton's interpreter is slow.
SAMPLES = [
    ("rope", "aiter", "0.1.9", 25),
    ("rope", "aiter", "0.1.20", 25),
    ("rope", "triton", None, 20),
    ("rope", "aiter-triton", None, 8),
    ("rope", "torch", None, 25),
    ("attention", "aiter", "0.1.20", 40),
    ("attention", "aotriton", "2.6", 40),
    ("attention", "aotriton", "2.9", 40),
    ("attention", "aotriton", "2.13", 40),
    ("attention", "aiter-triton", None, 6),
    ("attention", "aotriton-v3", (0, 13), 40),
    ("attention", "torch", None, 40),
]


@pytest.mark.parametrize(("op", "name", "version", "count"), SAMPLES, ids=str)
def test_a_back_end_refuses_or_is_right(device_of, unvetted, routes, monkeypatch, op, name, version, count):
    # A trial would turn a missing guard into a refusal, so vetting only prepares the back end.
    monkeypatch.setattr(
        samples, "run_trial", lambda op, name, kind, tiles=(): registry.backend(op, name).prepare(kind)
    )
    device = device_of(op, name, version)
    for number in range(10 * count):
        draw = random_calls.Draw(f"{name} {version} {number}", device, DTYPES)
        call = getattr(random_calls, op)(draw)
        before = [x.clone() for x in call.inputs]
        results = zip(
            results_and_gradients(call.ours, call.inputs),
            results_and_gradients(call.formula, call.inputs),
            results_and_gradients(call.formula, call.inputs, torch.float64),
            strict=True,
        )
        for ours, unfused, exact in results:
            largest = max([1.0, *exact.abs().flatten().tolist()])
            rounding = max(2 * torch.finfo(draw.dtype).eps, 2e-5) * largest
            # A gradient that is a sum of cancelling terms is less exact than its size suggests.
            assert error(ours, exact) <= max(rounding, 2 * error(unfused, exact)), call.description
            assert ours.dtype == draw.dtype, call.description
        assert all(map(torch.equal, call.inputs, before)), call.description
        if routes.calls(op).get(name) == count:
            break
    assert routes.calls(op)[name] == count


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_no_bounds_or_offsets_reach_outside_the_table(device, routes, backend):
    """RoPE cannot check them without waiting for the device. The table lies amid values that would show."""
    rocm_accel.enable(hosts=[], rope=backend)
    cos, sin = torch.full((2, 64, 8), 1e6, device=device)[:, 30:34].uniform_(-1, 1)
    x = torch.rand(9, 2, 8, device=device)
    wild = [*range(-6, 15), -(2**63), -(2**31), 2**31 - 1, 2**32, 2**63 - 1]
    for seed in range(10):
        draw = random_calls.Draw(seed, device, DTYPES)
        bounds, offsets = (torch.tensor(draw.choices(wild, k=count), device=device) for count in (4, 3))
        out = rocm_accel.rope(x, cos=cos, sin=sin, layout="thd", cu_seqlens=bounds, offsets=offsets)
        assert (out.isnan() | (out.abs() <= 2)).all(), (bounds, offsets)
    assert routes.calls("rope") == {backend: 10}

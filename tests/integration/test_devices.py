"""Streams and GPUs other than the current ones."""

import contextlib

import pytest
import torch

import rocm_accel
from rocm_accel.ops.attention import schedules
from rocm_accel.system import devices
from tests import formulas
from tests.adapters.transformers.models import batch, build, logits_and_gradients
from tests.ops.attention.cases import CASES
from tests.support import ATTENTION, assert_near, needs_gpu, results_and_gradients

needs_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
#: Its tokens are gathered, so its plan holds tensors on the device.
CASE = CASES["packed-unequal-causal"]
BUSY_CYCLES = 10**8


def both_ops(angles):
    bounds = {"cu_seqlens_q": torch.tensor(CASE.queries), "cu_seqlens_k": torch.tensor(CASE.keys)}

    def ours(q, k, v):
        q = rocm_accel.rope(q, angles=angles, layout="thd")
        return rocm_accel.attention(q, k, v, **bounds, **CASE.options)

    def formula(q, k, v):
        return CASE.formula(formulas.rotate(q, angles.cos()[:, None], angles.sin()[:, None]), k, v)

    return ours, formula


def test_each_stream_uploads_its_own_schedule(routes, monkeypatch):
    """An upload waits for nothing, and its memory is recycled in the order of that one stream."""
    uploads, packed_schedule = [], schedules.packed_schedule
    monkeypatch.setattr(
        schedules, "packed_schedule", lambda *args: uploads.append(stream) or packed_schedule(*args)
    )
    inputs = CASE.inputs("cpu", torch.float32)
    first, second = object(), object()
    for stream in (first, second, first):
        monkeypatch.setattr(devices, "current_stream", lambda device, stream=stream: stream)
        assert_near([CASE.ours(*inputs)], [CASE.formula(*(x.double() for x in inputs))], 2e-5)
    assert uploads == [first, second]
    assert routes.calls("attention") == {"torch": 3}


@needs_gpu
def test_work_stays_on_a_side_stream(device, routes, unvetted):
    """The inputs arrive late on that stream, so a launch on any other would read NaN."""
    inputs, angles = CASE.inputs(device, torch.float16), torch.randn(17, 32, device=device)
    ours, formula = both_ops(angles)
    exact = results_and_gradients(formula, inputs, torch.float64)
    # The first round compiles and vets, which takes longer than the stream is kept busy.
    for stream in [torch.cuda.Stream() for _ in range(3)]:
        late = [torch.full_like(x, torch.nan) for x in inputs]
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(BUSY_CYCLES)
            results = results_and_gradients(ours, [*map(torch.Tensor.copy_, late, inputs)])
        stream.synchronize()
        assert_near(results, exact, 2**-8)
    assert (routes.calls("rope"), routes.calls("attention")) == ({"triton": 3}, {ATTENTION: 3})


@needs_two_gpus
def test_the_ops_on_a_gpu_other_than_the_current_one(routes, unvetted):
    for current, device in ((0, 1), (1, 1), (1, 0)):
        with torch.cuda.device(current):
            inputs = CASE.inputs(device, torch.float16)
            ours, formula = both_ops(torch.randn(17, 32, device=device))
            results = results_and_gradients(ours, inputs)
            assert torch.cuda.current_device() == current
        assert {x.device.index for x in results} == {device}
        assert_near(results, results_and_gradients(formula, inputs, torch.float64), 2**-8)
    assert (routes.calls("rope"), routes.calls("attention")) == ({"triton": 3}, {ATTENTION: 3})


@pytest.mark.parametrize(
    "place", [pytest.param("side stream", marks=needs_gpu), pytest.param("other GPU", marks=needs_two_gpus)]
)
def test_a_model_elsewhere(routes, enable, unvetted, place):
    device = torch.device("cuda", int(place == "other GPU"))
    model, inputs = build("llama", device), batch("left", device)
    stock = logits_and_gradients(model, inputs)
    torch.cuda.synchronize(device)
    enable()
    with torch.cuda.stream(torch.cuda.Stream()) if place == "side stream" else contextlib.nullcontext():
        ours = logits_and_gradients(model, inputs)
    torch.cuda.synchronize(device)
    assert_near(ours, stock, 1e-4)
    assert (routes.calls("rope"), routes.calls("attention")) == ({"triton": 2}, {ATTENTION: 2})

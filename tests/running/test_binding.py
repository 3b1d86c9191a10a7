import pytest
import torch

import rocm_accel
from rocm_accel import glu, registry, rms_norm
from rocm_accel.libraries import triton_runtime
from rocm_accel.ops.norm.call import NormCall, NormForm
from rocm_accel.routing import router
from rocm_accel.running import binding


@pytest.fixture
def bound(device, monkeypatch):
    """What each binding would compile for. Nothing is launched."""
    rocm_accel.enable(hosts=[], norm="triton", glu="triton")
    _step(device, 3)
    variants = []

    def record(kernel, programs, warps, example, arguments):
        varying = getattr(kernel, "do_not_specialize", None) or kernel.kwargs["do_not_specialize"]
        fixed = [arguments[name] for name in kernel.arg_names[len(example) :] if name not in varying]
        variants.append((kernel, warps, *fixed))
        return lambda pointers: None

    monkeypatch.setattr(triton_runtime, "bind", record)
    return variants


def _step(device, length):
    x = torch.ones(2, length, 2, 32, device=device, requires_grad=True).transpose(1, 2)
    out = glu(rms_norm(x, torch.ones(32, device=device, requires_grad=True)))
    out.backward(torch.ones(out.shape, device=device))


def test_a_repeated_call_is_neither_routed_nor_bound_again(device, bound, routes, monkeypatch):
    _step(device, 5)
    assert len(bound) == 5
    routes.reset()
    monkeypatch.delattr(router, "choose")
    _step(device, 5)
    assert (len(bound), routes.calls("norm"), routes.calls("glu")) == (5, {"triton": 1}, {"triton": 1})


def test_new_lengths_compile_nothing_and_leave_little_behind(device, bound):
    for length in range(4, 604):
        _step(device, length)
    assert len(set(bound)) == 5
    assert len(binding._bindings) <= 512


def test_rows_are_counted_in_32_bits_and_elements_are_not():
    def objection(*shape):
        call = NormCall(torch.empty(shape, device="meta"), None, NormForm(0, torch.float32))
        return registry.backend("norm", "triton").check_call(call)

    assert objection(58300, 36864) is None
    assert "2^30 rows" in objection(2**31, 2).text

"""Order, strictness and vetting, shown with faulty back ends put in front of the real ones."""

import importlib
import threading

import pytest
import torch

import rocm_accel
from rocm_accel import registry
from rocm_accel.ops.attention.backends.pytorch import TorchAttention
from rocm_accel.ops.rope.backends.pytorch import TorchRope
from rocm_accel.reporting.reasons import unsupported
from rocm_accel.system import devices
from tests import formulas
from tests.support import assert_near, needs_gpu, truncated

X, ANGLES = torch.randn(2, 3, 2, 8), torch.randn(3, 8)


def rotate_and_check(x=X):
    expected = formulas.rotate(x.double(), ANGLES.cos()[:, None], ANGLES.sin()[:, None])
    assert_near([rocm_accel.rope(x, angles=ANGLES)], [expected], 1e-5)


@pytest.fixture
def put_first(monkeypatch, unvetted):
    def put(op, backend):
        package = importlib.import_module(registry.OPS[op])
        backends = {"suspect": "", "torch": package.OP.backends["torch"]}
        monkeypatch.setattr(package, "OP", package.OP._replace(backends=backends))
        monkeypatch.setitem(registry._backends, (op, "suspect"), backend)

    return put


class Suspect(TorchRope):
    def __init__(self, tamper=lambda call, results: results):
        self.tamper, self.threads = tamper, []

    def reference(self, call):
        self.threads.append(threading.current_thread())
        return self.tamper(call, super().reference(call))


def fail_with(error):
    def tamper(call, results):
        raise error

    return tamper


@pytest.mark.parametrize(
    ("tamper", "reason"),
    [
        (lambda call, results: tuple(y * 0 for y in results), "the output is off by"),
        (lambda call, results: tuple(y * torch.nan for y in results), "the output is off by nan"),
        (lambda call, results: tuple(y[:1].expand_as(y) for y in results), "the output is off by"),
        (
            lambda call, results: call.tensors() if call.form.transposed else results,
            "the query gradient is off by",
        ),
        (fail_with(FileNotFoundError("no config")), "FileNotFoundError: no config"),
    ],
)
def test_a_wrong_back_end_is_barred_with_one_warning(put_first, routes, tamper, reason):
    put_first("rope", Suspect(tamper))
    with pytest.warns(RuntimeWarning, match="'suspect' is barred") as warned:
        _ = [rotate_and_check(x) for x in (X, X, X.double())]
    assert len(warned) == 1
    assert routes.calls("rope") == {"torch": 3}
    assert f"suspect: failed vetting: {reason}" in routes.reasons("rope")


def test_a_wrong_attention_gradient_is_barred(put_first, routes):
    class SwappedGradients(TorchAttention):
        def backward(self, *arguments):
            gradients = super().backward(*arguments)
            return gradients._replace(key=gradients.value)

    put_first("attention", SwappedGradients())
    with pytest.warns(RuntimeWarning, match="the key gradient is off by"):
        rocm_accel.attention(X, X, X)
    assert routes.calls("attention") == {"torch": 1}


def test_a_back_end_that_truncates_is_barred(put_first, routes):
    class Truncating(TorchRope):
        def reference(self, call):
            exact = super().reference(call._replace(out_dtype=torch.float32))
            return tuple(map(truncated, exact))

    put_first("rope", Truncating())
    with pytest.warns(RuntimeWarning, match="too small, as if it were truncated"):
        rocm_accel.rope(X.bfloat16(), angles=ANGLES)
    assert routes.calls("rope") == {"torch": 1}


def test_vetting_runs_once_on_its_own_thread_and_generator(put_first, routes):
    put_first("rope", suspect := Suspect())
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16), torch.device("meta"):
        rotate_and_check()
    rocm_accel.enable(hosts=[])
    rotate_and_check()
    assert [thread is threading.current_thread() for thread in suspect.threads] == [False, False, True, True]
    assert torch.equal(state, torch.get_rng_state())
    assert routes.calls("rope") == {"suspect": 2}


def test_running_out_of_memory_bars_nothing(put_first, routes):
    put_first("rope", suspect := Suspect(fail_with(torch.OutOfMemoryError())))
    with pytest.raises(torch.OutOfMemoryError):
        rotate_and_check()
    suspect.tamper = lambda call, results: results
    rotate_and_check()
    assert routes.calls("rope") == {"suspect": 1}


def test_vetting_waits_for_graph_capture_to_end(put_first, routes, monkeypatch):
    put_first("rope", suspect := Suspect())
    for capturing in (True, False):
        assert not suspect.threads
        monkeypatch.setattr(devices, "is_stream_capturing", lambda device, answer=capturing: answer)
        rotate_and_check()
    assert routes.calls("rope") == {"host": 1, "suspect": 1}
    assert "during graph capture" in routes.reasons("rope")


@needs_gpu
def test_a_captured_graph_replays_both_ops(device, routes):
    x, angles = torch.randn(2, 9, 2, 16, device=device).half(), torch.randn(9, 16, device=device)

    def both():
        return rocm_accel.attention(*rocm_accel.rope(x, x, angles=angles), x, causal=True)

    both()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = both()
    x.normal_()
    graph.replay()
    assert torch.equal(out, both())
    assert "host" not in routes.backends("rope") | routes.backends("attention")


def test_a_limit_on_strides_moves_one_call_only(put_first, routes):
    class Picky(TorchRope):
        def check_call(self, call):
            return None if call.first.is_contiguous() else unsupported("needs contiguous input")

    put_first("rope", Picky())
    for x in (X, X.transpose(0, 2), X):
        rotate_and_check(x)
    assert routes.calls("rope") == {"suspect": 2, "torch": 1}
    assert routes.reasons("rope") == "suspect: needs contiguous input"


def test_the_named_order_is_followed(routes):
    for order in ("triton, torch", "triton", "triton,host", "torch,triton"):
        rocm_accel.enable(hosts=[], rope=order)
        rotate_and_check(X.double())
    assert routes.calls("rope") == {"torch": 2, "host": 2}


def test_strict_raises_with_every_reason():
    rocm_accel.enable(hosts=[], strict=True)
    with pytest.raises(RuntimeError, match=r"(?s)aotriton: needs an AMD GPU.*torch: does not take dropout"):
        rocm_accel.attention(X, X, X, dropout=0.1)


def test_strict_raises_where_no_gpu_kernel_is_left(amd_gpu, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    rocm_accel.enable(hosts=[], strict=True)
    with pytest.raises(RuntimeError, match=r"(?s)triton: does not take torch.float64.*torch: no faster"):
        rotate_and_check(X.double())


def test_the_ops_follow_the_environment_without_enable(routes, monkeypatch):
    for variable, value in (("ROCM_ACCEL_ROPE", "torch"), ("ROCM_ACCEL", "off")):
        monkeypatch.setenv(variable, value)
        rocm_accel.disable()
        rotate_and_check()
    assert routes.calls("rope") == {"torch": 1, "host": 1}

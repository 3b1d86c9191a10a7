"""AITER's norms and activations through its real Python: HIP over stubs, Triton in the interpreter."""

from types import SimpleNamespace

import pytest
import torch

import rocm_accel
from rocm_accel import glu, registry, rms_norm
from rocm_accel.libraries.aiter import installation
from rocm_accel.ops.norm.call import NormCall, NormForm
from tests.doubles.aiter_machine import ROUNDS, TRUNCATES
from tests.ops.glu.test_api import plain as plain_glu
from tests.ops.norm.test_api import LAYOUTS
from tests.ops.norm.test_api import plain as plain_norm
from tests.support import assert_near, results_and_gradients

pytestmark = pytest.mark.usefixtures("no_child_trial")
_FITTING = ("transposed heads", "heads of a fused projection", "every other channel", "expanded", "one row")


def _inputs(device="cpu"):
    """Views that the kernels would misread, the last of which starts at an odd address."""
    x = torch.randn(2, 3, 4, 32, device=device).half()
    for view in (*(LAYOUTS[layout](x) for layout in _FITTING), x.flatten()[1:65].view(2, 32)):
        yield view, torch.randn(2 * view.shape[-1], device=device).half()[::2]


def _assert_right(ours, plain, inputs):
    found = results_and_gradients(lambda *xs: ours(*xs).mul_(2), inputs)
    assert_near(found, results_and_gradients(lambda *xs: 2 * plain(*xs), inputs, torch.float64), 2e-3)
    assert found[0].is_contiguous() == plain(*inputs).is_contiguous()


def test_the_hip_kernels_get_dense_rows_and_our_backward(aiter, routes):
    machine = aiter(prebuilt=ROUNDS)
    rocm_accel.enable(hosts=[], norm="aiter", glu="aiter")
    for x, weight in _inputs():
        _assert_right(rms_norm, plain_norm, (x, weight))
        _assert_right(glu, plain_glu, (x,))
    assert routes.calls("norm") == routes.calls("glu") == {"aiter": 6}
    rms_norm(x, weight, cast_first=True)
    function = "rms_norm_opus" if machine.release >= (0, 1, 18) else "rmsnorm2d_fwd"
    assert machine.launches()[-1] == f"{function} like_llama=1"


def test_what_the_hip_kernels_would_get_wrong_is_refused(aiter, routes):
    aiter("0.1.12", prebuilt=ROUNDS)
    rocm_accel.enable(hosts=[], norm="aiter", glu="aiter")
    x, weight = torch.randn(7, 2 * 769).half(), torch.randn(769).half()
    rms_norm(x[:, :768], weight[:768])
    rms_norm(x[:, :769], weight)
    for dtype in (torch.float32, torch.bfloat16):
        rms_norm(x[:, :768], weight[:768].to(dtype))
    glu(x)
    glu(x[:, :768], x[:, :768])
    assert (routes.calls("norm"), routes.calls("glu")) == ({"aiter": 1, "host": 3}, {"host": 2})
    assert all(text in routes.reasons("norm") for text in ("rows of 769", "mixed dtypes"))
    assert all(text in routes.reasons("glu") for text in ("rows of 769", "two tensors"))
    huge = torch.empty(58300, 36864, dtype=torch.bfloat16, device="meta")
    assert (
        "32-bit"
        in registry.backend("norm", "aiter").check_call(NormCall(huge, None, NormForm(0, huge.dtype))).text
    )


@pytest.mark.parametrize("name", ["aiter", "aiter-triton"])
def test_gates_and_groups_are_refused(aiter, routes, name):
    if name == "aiter-triton" and torch.cuda.is_available():
        pytest.skip("AITER's stubs need CPU tensors, which Triton takes only in its interpreter")
    aiter(prebuilt=ROUNDS)
    rocm_accel.enable(hosts=[], norm=name)
    x, weight = torch.ones(7, 64).half(), torch.ones(64).half()
    rms_norm(x, weight, gate=x)
    rms_norm(x, weight, group_size=32)
    assert routes.calls("norm") == {"host": 2}
    assert all(text in routes.reasons("norm") for text in ("a norm with a gate", "rows in 2 groups"))


@pytest.mark.parametrize("op", ["norm", "glu"])
def test_a_build_that_truncates_bf16_fails_vetting(aiter, routes, op):
    aiter(prebuilt=TRUNCATES)
    rocm_accel.enable(hosts=[], **{op: "aiter"})
    x = torch.randn(3, 4096).bfloat16()
    with pytest.warns(RuntimeWarning, match="as if it were truncated"):
        rms_norm(x, x[0]) if op == "norm" else glu(x)
    assert routes.calls(op) == {"host": 1}


def test_the_triton_norm_in_both_passes(aiter_triton_rows, routes, device):
    rocm_accel.enable(hosts=[], norm="aiter-triton")
    for inputs in _inputs(device):
        _assert_right(rms_norm, plain_norm, inputs)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.contiguous(), lambda x: x):
        _assert_right(rms_norm, plain_norm, next(_inputs(device)))
    assert routes.calls("norm") == {"aiter-triton": 7}


@pytest.mark.parametrize(("width", "is_tiled"), [(128, True), (2048, True), (2056, False)])
def test_narrow_rows_take_the_tiled_triton_norm(
    aiter_triton_rows, routes, monkeypatch, device, width, is_tiled
):
    module, name = registry.backend("norm", "aiter-triton").source.load(), "_rmsnorm_forward_large_m_small_n"
    if installation.find().version.release < (0, 1, 10):
        # The rule is that of main's aiter/ops/triton/normalization/rmsnorm.py:160.
        rule, plain = (lambda rows, width: rows > 8192 and width <= 2048), module._rmsnorm_forward
        vars(module).update({"_should_use_large_m_small_n": rule, name: lambda *args, **_: plain(*args)})
    kernel, widths = getattr(module, name), set()

    def tiled(x, weight, eps, return_rsigma=False):
        widths.add(x.shape[1])
        return kernel(x, weight, eps, return_rsigma=return_rsigma)

    monkeypatch.setattr(module, name, tiled)
    rocm_accel.enable(hosts=[], norm="aiter-triton")
    _assert_right(
        rms_norm, plain_norm, [torch.randn(shape, device=device).half() for shape in ((35, width), (width,))]
    )
    assert (routes.calls("norm"), widths) == ({"aiter-triton": 1}, {width} if is_tiled else set())


def _has_the_triton_activation():
    return installation.find().version.release >= (0, 1, 15)


def test_the_triton_activation(aiter_triton_rows, routes, monkeypatch, device):
    if not _has_the_triton_activation():
        pytest.skip("needs AITER 0.1.15")
    # Its module names an fp8 dtype, and it asserts that its input is on a GPU.
    monkeypatch.setattr("aiter.dtypes", SimpleNamespace(fp8=torch.float8_e4m3fnuz), raising=False)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    rocm_accel.enable(hosts=[], glu="aiter-triton")
    for x, _ in _inputs(device):
        _assert_right(glu, plain_glu, (x,))
    assert routes.calls("glu") == {"aiter-triton": 6}


def test_an_aiter_without_the_triton_activation_is_named(aiter_triton_rows, routes, device):
    if _has_the_triton_activation():
        pytest.skip("needs an AITER before 0.1.15")
    rocm_accel.enable(hosts=[], glu="aiter-triton")
    glu(torch.randn(3, 16, device=device))
    assert routes.calls("glu") == {"host": 1}
    assert "upgrade to 0.1.15" in routes.reasons("glu")

"""One broken part of a back end's library costs that part alone."""

import importlib
import os

import pytest
import torch

import rocm_accel
from tests import formulas
from tests.doubles.rocm import Build
from tests.ops.attention.cases import CAUSAL, Case
from tests.support import assert_near, results_and_gradients

X, ANGLES = torch.randn(2, 3, 2, 8), torch.randn(3, 8)
CASE = Case(9, 9, options=CAUSAL)
SWITCH = "TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL"


def check_rope():
    def formula(x):
        return formulas.rotate(x, ANGLES.cos()[:, None], ANGLES.sin()[:, None])

    ours = results_and_gradients(lambda x: rocm_accel.rope(x, angles=ANGLES), [X])
    assert_near(ours, results_and_gradients(formula, [X], torch.float64), 1e-6)


def check_attention():
    ours, _, exact = CASE.run("cpu", torch.float16)
    assert_near(ours, exact, 2**-9)


@pytest.mark.parametrize("kernel", ["rope_fwd_impl", "rope_bwd_impl"])
def test_a_kernel_that_lacks_a_file(aiter, no_child_trial, routes, monkeypatch, kernel):
    aiter()
    attempts = []

    def broken(*arguments):
        attempts.append(kernel)
        raise FileNotFoundError("no config")

    module = importlib.import_module("aiter.ops.rope")
    broken.__wrapped__ = getattr(module, kernel)
    monkeypatch.setattr(module, kernel, broken)
    rocm_accel.enable(hosts=[], rope="aiter,torch", attention="aiter")
    with pytest.warns(RuntimeWarning, match="FileNotFoundError: no config") as warned:
        _ = [check() for check in (check_rope, check_attention) * 2]
    assert (len(warned), attempts) == (1, [kernel])
    assert (routes.calls("rope"), routes.calls("attention")) == ({"torch": 2}, {"aiter": 2})


@pytest.mark.parametrize("error", ["RuntimeError", "KeyError"])
@pytest.mark.filterwarnings("ignore:.*is barred")
def test_an_import_that_raises_is_a_fallback_or_a_strict_error(aiter, no_child_trial, routes, error):
    aiter().break_import(f"raise {error}('gfx000')")
    rocm_accel.enable(hosts=[], rope="aiter")
    check_rope()
    assert routes.calls("rope") == {"host": 1}
    rocm_accel.enable(hosts=[], rope="aiter", strict=True)
    with pytest.raises(RuntimeError, match=f"(?s)is strict.*aiter: .*{error}: .?gfx000"):
        check_rope()


@pytest.mark.parametrize("value", [None, "0", "1"])
def test_the_experimental_switch_is_the_user_s_to_set(rocm, routes, monkeypatch, value):
    monkeypatch.setenv(SWITCH, value) if value else monkeypatch.delenv(SWITCH, raising=False)
    rocm(Build((2, 9), (0, 11, 0), "gfx1100")).selector_accepts = value == "1"
    check_attention()
    assert routes.calls("attention") == {"aotriton" if value == "1" else "host": 1}
    assert (SWITCH in routes.reasons("attention")) == (value != "1")
    assert os.environ.get(SWITCH) == value

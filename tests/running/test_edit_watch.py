"""An op keeps its input where the host's code keeps a copy. An edit must never give a wrong gradient."""

import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import rocm_accel
from tests.ops.experts import calls
from tests.support import assert_near, results_and_gradients


@pytest.fixture(params=["norm", "experts"])
def op(request, device, routes):
    """Its name, our function, the formula, and their inputs."""
    rocm_accel.enable(hosts=[], **{request.param: "torch"})
    index = calls.random_index(device)
    tensors = calls.random_tensors(index)
    if request.param == "norm":
        formula = lambda x, weight: torch.nn.functional.rms_norm(x, (32,), weight, 1e-6)  # noqa: E731
        yield "norm", functools.partial(rocm_accel.rms_norm, eps=1e-6), formula, [tensors[0], tensors[5][0]]
    else:
        yield "experts", calls.ours(index), calls.formula(index), tensors
    assert routes.backends(request.param) == {"torch"}


def residual(function, in_place=True, then=torch.cos):
    def block(x, *others):
        h = x * 2
        return then((h.add_ if in_place else h.add)(function(h, *others).sin()))

    return block


def checkpointed(function):
    return functools.partial(checkpoint, function, use_reentrant=False)


@pytest.mark.parametrize("around", [lambda function: function, checkpointed], ids=["plain", "checkpointed"])
def test_the_error_names_the_op_and_the_setting(op, around):
    name, ours, _, inputs = op
    with pytest.raises(RuntimeError, match=rf"'{name}' kept its input.*enable\({name}=.host.\)"):
        results_and_gradients(around(residual(ours)), inputs)


def test_an_edit_that_the_recomputation_never_reaches_is_harmless(op):
    _, ours, formula, inputs = op
    exact = results_and_gradients(residual(formula, False, torch.neg), inputs, torch.float64)
    assert_near(results_and_gradients(checkpointed(residual(ours, True, torch.neg)), inputs), exact, 1e-5)


def test_so_is_one_that_hooks_have_copied_the_input_before(op):
    _, ours, formula, inputs = op
    exact = results_and_gradients(residual(formula, False), inputs, torch.float64)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().clone(), lambda x: x):
        assert_near(results_and_gradients(residual(ours), inputs), exact, 1e-5)


def test_an_input_from_inference_mode_is_copied(op):
    _, ours, formula, (x, *others) = op
    exact = results_and_gradients(functools.partial(formula, x.double()), others, torch.float64)
    with torch.inference_mode():
        x = x.clone()
    assert_near(results_and_gradients(functools.partial(ours, x), others), exact, 1e-5)


@pytest.mark.parametrize("op", ["experts"], indirect=True)
def test_a_compiled_block_may_edit_it(op, fresh_compiler):
    _, ours, formula, inputs = op
    exact = results_and_gradients(residual(formula, False), inputs, torch.float64)
    compiled = torch.compile(residual(ours), backend="aot_eager", fullgraph=True)
    assert_near(results_and_gradients(compiled, inputs), exact, 1e-5)

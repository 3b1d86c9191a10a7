import pytest
import torch

import rocm_accel
from tests.ops.experts.calls import GPT_OSS, formula, gpt_oss_gate, ours, random_index, random_tensors
from tests.support import assert_near, results_and_gradients

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def _compiled(recorder, **options):
    def function(index, *tensors):
        return ours(index, **GPT_OSS)(*tensors)

    return torch.compile(function, backend=recorder.backend, fullgraph=True, **options)


def _assert_right(compiled, index):
    tensors = random_tensors(index)
    exact = results_and_gradients(formula(index, gpt_oss_gate), tensors, torch.float64)
    assert_near(results_and_gradients(lambda *xs: compiled(index, *xs), tensors), exact, 1e-5)


def test_one_graph_serves_every_length_and_routing(backend, device, recorder, routes):
    compiled = _compiled(recorder, dynamic=True)
    for tokens in (9, 40):
        _assert_right(compiled, random_index(device, tokens, experts=5))
    assert len(recorder.forward) == 1
    assert recorder.count("experts_up") == recorder.count("experts_down") == 1
    assert routes.calls("experts") == {backend: 2}


def test_dynamo_does_not_trace_our_autograd_functions(device):
    """In torch 2.11 that silently loses their gradients."""
    rocm_accel.enable(experts="torch")
    index, graphs = random_index(device), []
    compiled = torch.compile(ours(index), backend=lambda graph, _: graphs.append(graph.code) or graph)
    compiled(*(x.requires_grad_() for x in random_tensors(index)))
    [code] = graphs
    assert "experts_down" in code
    assert "autograd_function_apply" not in code


def test_a_compiled_transform_gets_the_plain_formula(device, routes):
    index = random_index(device)
    x, *others = random_tensors(index)
    actual, expected = (
        torch.func.grad(lambda x, f=f: f(x, *others).square().sum()) for f in (ours(index), formula(index))
    )
    assert_near([torch.compile(actual, backend="eager", fullgraph=True)(x)], [expected(x)], 1e-5)
    assert routes.calls("experts") == {"host": 1}


def test_the_graph_follows_the_settings_and_stays_whole_without_a_back_end(device, recorder, routes):
    compiled = _compiled(recorder)
    for name in ("torch", "host"):
        rocm_accel.enable(experts=name)
        _assert_right(compiled, random_index(device))
    assert routes.calls("experts") == {"torch": 1, "host": 1}


def test_weights_of_symbolic_size(device, routes):
    rocm_accel.enable(experts="torch")
    index = random_index(device)
    x, routing_weights, up, down, *_ = random_tensors(index)
    compiled = torch.compile(rocm_accel.experts, backend="aot_eager", fullgraph=True, dynamic=True)
    arguments = x, index, routing_weights, up, down
    assert_near([compiled(*arguments)], [rocm_accel.experts(*arguments)], 1e-5)
    assert routes.calls("experts") == {"torch": 2}

import pytest
import torch

import rocm_accel
from rocm_accel import linear_cross_entropy
from tests.ops.loss.test_api import operands, stock
from tests.support import assert_near, results_and_gradients

pytestmark = pytest.mark.usefixtures("fresh_compiler")


@pytest.mark.parametrize(("reduction", "backend"), [("mean", "triton"), ("none", "torch"), ("sum", "host")])
def test_one_graph_serves_all_lengths_and_holds_no_logits(device, routes, recorder, reduction, backend):
    rocm_accel.enable(hosts=[], loss=backend)

    def loss(hidden, weight, bias, labels, function=linear_cross_entropy):
        return function(hidden, weight, labels, bias, reduction=reduction, scale=3.0, softcap=2.0)

    compiled = torch.compile(loss, fullgraph=True, dynamic=True, backend=recorder.backend)
    for tokens in (7, 10):
        hidden, weight, labels = operands(device, tokens)
        labels[1:3] = -100
        inputs = hidden, weight, torch.randn(15, device=device)
        ours = results_and_gradients(lambda *xs, y=labels: compiled(*xs, y), inputs)
        exact = results_and_gradients(lambda *xs, y=labels: loss(*xs, y, stock), inputs, torch.float64)
        assert_near(ours, exact, 2e-6)
    assert recorder.count("linear_cross_entropy") == len(recorder.forward) == 1
    assert recorder.count("mm") == 0
    assert routes.calls("loss") == {backend: 2}

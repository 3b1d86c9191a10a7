"""Real graphs beside the rest of a process."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from rocm_accel.libraries.graphs import Graph
from tests.support import needs_gpu

pytestmark = needs_gpu


def captured(step):
    graph = Graph(torch.device("cuda", 0))
    graph.warm_up(step)
    return graph, graph.capture(step)


@pytest.mark.parametrize(
    "call",
    [
        lambda: torch.rand(4, device="cuda").tolist(),
        lambda: torch.cuda.synchronize(),
        lambda: torch.cuda.empty_cache(),
    ],
)
def test_another_thread_may_use_the_gpu_during_a_capture(call):
    x, graph, calls = torch.ones(8, device="cuda"), Graph(torch.device("cuda", 0)), []

    def step():
        calls.append(pool.submit(call))
        threading.Event().wait(0.2)
        return x * 2

    with ThreadPoolExecutor(1) as pool:
        result = graph.capture(step)
        calls[0].result()
    graph.replay()
    assert result.tolist() == [2] * 8


def test_a_failed_capture_leaves_the_generator_and_the_allocator_working():
    torch.manual_seed(0)
    wanted = torch.rand(4, device="cuda")
    torch.manual_seed(0)
    with pytest.raises(RuntimeError):
        Graph(wanted.device).capture(lambda: (wanted * 2).sum().item())
    assert torch.equal(torch.rand(4, device="cuda"), wanted)
    torch.empty(2**30, device="cuda")
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() - torch.cuda.memory_allocated() < 2**32


def test_freeing_one_graph_leaves_the_others_their_workspace():
    x, y = (torch.randn(16, 2**17, device="cuda", dtype=torch.bfloat16) for _ in range(2))
    graph, result = captured(lambda: x @ y.T)
    captured(lambda: x @ y.T)
    gc.collect()
    torch.cuda.empty_cache()
    assert graph.is_intact()
    graph.replay()
    torch.testing.assert_close(result, x @ y.T)

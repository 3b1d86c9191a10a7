import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition


class Recorder:
    """A compiler that keeps its graphs, and runs them as they are."""

    def __init__(self):
        self.forward, self.backward = [], []
        self.backend = aot_autograd(
            fw_compiler=lambda graph, _: self._keep(self.forward, graph),
            bw_compiler=lambda graph, _: self._keep(self.backward, graph),
            partition_fn=min_cut_rematerialization_partition,
        )

    @staticmethod
    def _keep(graphs, graph):
        graph.graph.eliminate_dead_code()
        graph.recompile()
        graphs.append(graph)
        return make_boxed_func(graph)

    def count(self, op):
        return sum(op in str(node.target) for graph in self.forward for node in graph.graph.nodes)

    def shapes(self):
        values = [node.meta.get("val") for graph in self.forward for node in graph.graph.nodes]
        return {tuple(value.shape) for value in values if isinstance(value, torch.Tensor)}


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def recorder():
    return Recorder()

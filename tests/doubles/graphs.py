"""A graph on a CPU: it records torch's ops and our Triton launches, and replays them with no other Python.

It copies these rules from "CUDA Graphs" in torch's docs/source/notes/cuda.rst:

- "Constraints": a replay reads and writes the same addresses, and CPU work is left out of it.
- "Constraints": an op that synchronises the CPU with the GPU, such as ``item``, is prohibited.
- "Why CUDA Graphs?", with "PyTorch API": work does not run while it is captured, so outputs hold no result.
"""

import functools
import threading

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from rocm_accel.libraries import graphs, triton_runtime

_READS = {"tolist", "numpy", "item", "__bool__", "__int__", "__float__", "__index__"}
_capturing = threading.local()


def _addresses(tree):
    """An alias keeps today's memory, even if the tensor is later given other data."""
    return tree_map_only(torch.Tensor, torch.Tensor.detach, tree)


def _run_again(op, args, kwargs, results):
    for old, new in zip(tree_leaves(results), tree_leaves(op(*args, **kwargs)), strict=True):
        if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
            old.copy_(new)


class _Recorder(TorchDispatchMode):
    # Our ops step aside for any other package's mode, and a real capture is no mode.
    __module__ = "rocm_accel.double"

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        results = op(*args, **(kwargs or {}))
        if not op.is_view and "empty" not in op.__name__:
            _capturing.nodes.append(
                functools.partial(_run_again, op, *_addresses((args, kwargs or {}, results)))
            )
        return results


class _NoReads(TorchFunctionMode):
    __module__ = "rocm_accel.double"

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if getattr(function, "__name__", "") in _READS:
            raise RuntimeError("operation not permitted when stream is capturing")
        return function(*args, **(kwargs or {}))


class Graph:
    size = 0

    def __init__(self, device):
        self.nodes = []

    def warm_up(self, step):
        return step()

    def capture(self, step):
        _capturing.nodes = self.nodes
        try:
            with _NoReads(), _Recorder():
                result = step()
        finally:
            _capturing.nodes = None
        for output in tree_leaves(result):
            if isinstance(output, torch.Tensor) and output.is_floating_point():
                output.fill_(torch.nan)
        return result

    def replay(self):
        with torch.autocast("cpu", enabled=False):
            for node in self.nodes:
                node()

    def is_intact(self):
        return True

    is_still_intact = is_intact


def install(monkeypatch):
    bind = triton_runtime.bind

    def bind_recorded(*args, **kwargs):
        launch = bind(*args, **kwargs)

        def recorded(pointers):
            # The interpreter's own tensor ops are no part of the step.
            with _disable_current_modes(), torch._C.DisableTorchFunction():
                if getattr(_capturing, "nodes", None) is not None:
                    _capturing.nodes.append(functools.partial(launch, _addresses(pointers)))
                launch(pointers)

        return recorded

    monkeypatch.setattr(triton_runtime, "bind", bind_recorded)
    monkeypatch.setattr(graphs, "Graph", Graph)
    monkeypatch.setattr(graphs, "exist_on", lambda device: True)
    monkeypatch.setattr(graphs, "total_memory", lambda device: 2**34)
    monkeypatch.setattr(graphs, "free_memory", lambda device: 2**34)

import gc
import multiprocessing
import os
import subprocess
import sys
import textwrap
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import rocm_accel

ROOT = Path(__file__).parent.parent
#: The attention back end that this machine's best device has.
ATTENTION = "aotriton" if torch.version.hip and torch.cuda.is_available() else "torch"
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
needs_bias_by_position = pytest.mark.skipif(
    torch.__version__ < "2.7", reason="torch 2.6's own linear layer refuses a bias with two axes"
)
needs_fsdp_on_cpu = pytest.mark.skipif(torch.__version__ < "2.7", reason="torch 2.6's FSDP2 needs a GPU")
routes_when_compiled = pytest.mark.skipif(
    torch.__version__ < "2.8", reason="compiled attention is routed from torch 2.8"
)


class Routes:
    """The report's routes since this object was made. Equal results alone never show what ran."""

    def __init__(self):
        self.reset()

    def reset(self):
        self._start = self._counts()

    @staticmethod
    def _counts():
        rows = rocm_accel.report().to_dict()["routes"]
        return Counter({(r["host"], r["op"], r["backend"], tuple(r["reasons"])): r["calls"] for r in rows})

    def calls(self, op):
        calls = Counter()
        for (_, row_op, backend, _), count in (self._counts() - self._start).items():
            if row_op == op:
                calls[backend] += count
        return dict(calls)

    def backends(self, op):
        return set(self.calls(op))

    def reasons(self, op):
        return "\n".join(
            r for _, row_op, _, reasons in self._counts() - self._start if row_op == op for r in reasons
        )


class Scaling(TorchDispatchMode):
    """A user's mode that changes the first result of the given aten ops, if it holds floats."""

    def __init__(self, *ops):
        super().__init__()
        self.ops, self.seen = ops, set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen.add(op.overloadpacket)
        out = op(*args, **(kwargs or {}))
        first = out[0] if isinstance(out, tuple) else out
        if op.overloadpacket in self.ops and first.is_floating_point():
            first.mul_(1.5)
        return out


class Products(TorchDispatchMode):
    """It counts the operations of matrix products. torch's counter would hook every module."""

    # A mode from any other module would stop all routing.
    __module__ = "torch.testing"
    flops = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.addmm_):
            self.flops += 2 * args[-2].numel() * args[-1].shape[1]
        return op(*args, **(kwargs or {}))


def shrink_heap():
    """``enable()`` walks the heap, to find models that were built before it. It skips what is frozen."""
    gc.collect()
    gc.freeze()


def run_python(code, *, check=True, **variables):
    path = os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH"))))
    environment = {**os.environ, "PYTHONPATH": path, **variables}
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        env=environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert not check or result.returncode == 0, result.stderr
    return result


def run_on_two_ranks(function, *args, start="fork"):
    """Calls ``function(rank, *args)`` twice. Forks keep our imports and patches, but cannot use a GPU."""
    context = multiprocessing.get_context(start)
    ranks = [context.Process(target=function, args=(rank, *args)) for rank in range(2)]
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
        for process in ranks:
            process.start()
    for process in ranks:
        process.join(60 if start == "fork" else 300)
        process.kill()
    assert [process.exitcode for process in ranks] == [0, 0]


def results_and_gradients(function, inputs, dtype=None, seed=1):
    """The outputs, then the inputs' gradients for random output gradients that any dtype holds exactly."""
    leaves = [x.detach().to(dtype or x.dtype).requires_grad_() for x in inputs]
    outs = function(*leaves)
    outs = [outs] if isinstance(outs, torch.Tensor) else list(outs)
    generator = torch.Generator().manual_seed(seed)
    grads = [(torch.randn(out.shape, generator=generator) * 16).round().div(16).to(out) for out in outs]
    return [*(out.detach() for out in outs), *torch.autograd.grad(outs, leaves, grads)]


def truncated(x):
    """Goes from fp32 to bf16 by cutting off the low bits, as a kernel that does not round would."""
    return (x.view(torch.int32) & -(2**16)).view(torch.float32).bfloat16()


def error(actual, exact):
    assert actual.shape == exact.shape
    return float((actual.double() - exact.double()).abs().max()) if exact.numel() else 0.0


def assert_as_accurate(ours, host, exact):
    """The library's promise: at most twice the host's error, plus one unit in the last place."""
    for number, (actual, baseline, wanted) in enumerate(zip(ours, host, exact, strict=True)):
        assert actual.dtype == baseline.dtype
        last_place = torch.finfo(actual.dtype).eps * float(wanted.abs().max())
        assert error(actual, wanted) <= 2 * error(baseline, wanted) + last_place, f"result {number}"


def assert_near(ours, exact, tolerance):
    for number, (actual, wanted) in enumerate(zip(ours, exact, strict=True)):
        scale = max(float(wanted.abs().max()), 1.0) if wanted.numel() else 1.0
        assert error(actual, wanted) <= tolerance * scale, f"result {number}"

"""Every op's timed sample cases, both passes: its default back end beside plain PyTorch."""

from __future__ import annotations

from functools import partial

from rocm_accel import registry
from rocm_accel.benchmarks.comparison import OURS, Cases, Comparison, Setup
from rocm_accel.measuring import session
from rocm_accel.measuring.timing import Contender, Work
from rocm_accel.measuring.workloads import direct
from rocm_accel.routing.samples import Case, Inputs, ModelShape


def cases(setup: Setup) -> Cases:
    model = ModelShape().shrunk() if setup.small else ModelShape()
    for op in registry.OPS:
        for name, case in registry.cases(op).timed(model).items():
            label = name.replace(", ", "-").replace(" ", "-")
            yield f"sample-{op}-{label}", partial(_comparison, setup, op, case)


def _comparison(setup: Setup, op: str, case: Case) -> Comparison:
    def work(widen: bool = False) -> Work:
        return direct.work(op, case, setup.length(2048), Inputs(setup.device, setup.dtype, 0, widen))

    unrouted = partial(session.under, session.only(op, registry.HOST_BACKEND, hosts=()))
    with unrouted():
        expected = [y.detach().cpu() for y in work(widen=True)()]
    contenders = [Contender("plain PyTorch", work, unrouted), Contender(OURS, work, session.enabled)]
    return Comparison(contenders, "step", expected)

"""Every op's timed sample cases, both passes: its default back end beside plain PyTorch."""

from __future__ import annotations

import functools
from collections.abc import Callable

from rocm_accel import registry
from rocm_accel.benchmarks.peers import OURS
from rocm_accel.measuring import session
from rocm_accel.measuring.comparison import Comparison, Contender, Setup
from rocm_accel.measuring.workloads import direct
from rocm_accel.registry import HOST_BACKEND
from rocm_accel.routing.samples import Inputs, ModelShape

_LENGTH = 2048


def _comparison(op: str, name: str, setup: Setup) -> Comparison:
    model = ModelShape().shrunk() if setup.small else ModelShape()
    work = functools.partial(direct.work, op, registry.cases(op).timed(model)[name], setup.length(_LENGTH))
    unrouted = functools.partial(session.under, session.only(op, HOST_BACKEND)._replace(hosts=()))
    with unrouted():
        expected = [y.detach().cpu() for y in work(Inputs(setup.device, setup.dtype, 0, widen=True))()]
    contenders = [
        Contender.of(label, lambda: work(Inputs(setup.device, setup.dtype, 0)), within)
        for label, within in (("plain PyTorch", unrouted), (OURS, session.enabled))
    ]
    return Comparison(contenders, "step", expected)


def cases() -> dict[str, Callable[[Setup], Comparison]]:
    return {
        f"sample-{op}-{name}".replace(", ", "-").replace(" ", "-"): functools.partial(_comparison, op, name)
        for op in registry.OPS
        for name in registry.cases(op).timed(ModelShape())
    }

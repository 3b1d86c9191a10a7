"""RoPE on 512 tokens through Transformer Engine, both passes. Python takes longer than the kernel."""

from __future__ import annotations

from collections.abc import Callable

from rocm_accel.benchmarks.peers import OURS, is_installed
from rocm_accel.measuring import session
from rocm_accel.measuring.comparison import Comparison, Contender, Setup, Work
from rocm_accel.measuring.workloads import megatron
from rocm_accel.routing.samples import Inputs, ModelShape

_LENGTH = 256


def _comparison(setup: Setup) -> Comparison:
    def work(widen: bool = False) -> Work:
        inputs = Inputs(setup.device, setup.dtype, 0, widen)
        return megatron.rope_work(megatron.transformer_engine, ModelShape(), "dense", _LENGTH, inputs)

    contenders = [Contender.of("TE fused", work), Contender.of(OURS, work, session.enabled)]
    return Comparison(contenders, "call", [y.detach() for y in work(widen=True)()], rounds=10)


def cases() -> dict[str, Callable[[Setup], Comparison]]:
    return {"rope-small-call": _comparison} if is_installed("transformer_engine", Setup.best()) else {}

"""Every back end of every op, on the op's sample cases.

Inside its declared limits it must serve the call and be right. Outside, it must refuse and say so.
"""

import pytest
import torch

from rocm_accel import registry
from rocm_accel.libraries.aiter import installation
from rocm_accel.ops.shared.precision import UP_TO_DOUBLE
from rocm_accel.routing import router, samples
from tests.backend_fixtures import setups
from tests.support import assert_near

INTERPRETED = ("triton", "aiter-triton", "hub")


def gaps(name, version):
    """The features that only some versions of a library lack. The back end's own tests cover these."""
    if name in ("aiter-triton", "hub") and installation.find().version.release < (0, 1, 12):
        return {"window"}
    return {"heads over 256"} if (name, version) == ("aotriton", "2.6") else set()


def rows(op, name, device):
    """Every case in fp16, and the first in each other dtype."""
    cases = registry.cases(op).CASES
    # The interpreter gets bf16 wrong.
    skipped = (torch.float16, *[torch.bfloat16] * (name in INTERPRETED and device.type == "cpu"))
    yield from ((label, case, torch.float16) for label, case in cases.items())
    yield from ((str(d), next(iter(cases.values())), d) for d in UP_TO_DOUBLE if d not in skipped)


@pytest.mark.parametrize(
    ("op", "name", "version"), [(op, *setup) for op in registry.OPS for setup in setups(op)], ids=str
)
def test_a_back_end_serves_just_what_it_declares(device_of, monkeypatch, op, name, version):
    device = device_of(op, name, version)
    # Vetting would run each case a second time.
    monkeypatch.setattr(registry.cases(op), "trial", lambda *_: ())
    limits = registry.backend(op, name).limits_on(device)
    for label, case, dtype in rows(op, name, device):
        sample = case.shrunk().sample(samples.Inputs(device, dtype, seed=0), 8)
        if registry.op(op).words_of(call.kind() for call in sample.calls) & gaps(name, version):
            continue
        route = router.find("test", op, sample.calls)
        if broken := [reason for call in sample.calls for reason in limits.broken_by(call.kind())]:
            assert route.name == "host", label
            assert set(broken) <= set(route.reasons_against(name)), label
            continue
        assert route.name == name, (label, route.reasons)
        exact = samples.exact_results(sample)
        ours = samples.both_passes(
            lambda *xs, s=sample, r=route: s.run(r.backend, *xs), sample.inputs.values()
        )
        assert_near(ours, exact, min(sample.tolerance, max(2 * torch.finfo(dtype).eps, 2e-5)))


@pytest.mark.parametrize("op", registry.OPS)
def test_each_feature_that_a_back_end_lacks_has_a_case(op):
    cpu = torch.device("cpu")
    cases = registry.cases(op).CASES.values()
    calls = [call for case in cases for call in case.sample(samples.Inputs(cpu, torch.float16), 16).calls]
    for name in registry.op(op).backends:
        for word, feature in registry.backend(op, name).limits_on(cpu).lacks.items():
            assert any(feature.is_in(call.kind()) for call in calls), word

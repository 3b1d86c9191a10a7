"""The aotriton-v3 back end against a strict double. None of this runs on an AMD GPU."""

import pytest
import torch

import rocm_accel
from rocm_accel.system import devices
from tests.doubles.pyaotriton import Error
from tests.ops.attention.cases import CASES, Case
from tests.support import assert_near

pytestmark = pytest.mark.filterwarnings("ignore:.*is barred")


@pytest.fixture
def served_by(routes):
    def run(case):
        routes.reset()
        rocm_accel.enable(hosts=[], attention="aotriton-v3")
        ours, _, exact = case.run("cpu", torch.float32)
        assert_near(ours, exact, 1e-5)
        return routes.reasons("attention") or "aotriton-v3"

    return run


@pytest.mark.parametrize(("release", "lazy"), [((0, 11, 2), "delta"), ((0, 12), "eager_delta")])
def test_every_dense_call(pyaotriton_double, served_by, release, lazy):
    _, events = pyaotriton_double(release)
    for name, case in CASES.items():
        if not case.bias and isinstance(case.queries, int):
            assert served_by(case) == "aotriton-v3", name
    assert events[-6] == lazy
    assert events[-4:] == ["null waits for current", "on null", "launch", "current waits for null"]
    torch.use_deterministic_algorithms(True)
    try:
        assert served_by(Case()) == "aotriton-v3"
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    ("options", "tamper", "reason"),
    [
        ({"release": (0, 10)}, {}, "it has no lazy_tensor"),
        ({"extra_field": "varlen_mode"}, {}, "a field varlen_mode that we do not know"),
        ({}, {"get_name_suffix": str}, "build it with AOTRITON_NAME_SUFFIX"),
        (
            {},
            {"result": Error.hipErrorNoBinaryForGpu},
            "hipErrorNoBinaryForGpu: it was not built for this GPU",
        ),
    ],
)
def test_a_build_that_cannot_serve(pyaotriton_double, served_by, options, tamper, reason):
    vars(pyaotriton_double(**options)[0]).update(tamper)
    assert reason in served_by(Case())


def test_vetting_finds_the_windowed_backward_that_no_version_number_shows(pyaotriton_double, served_by):
    pyaotriton_double((0, 11, 1))
    assert served_by(CASES["wide-causal"]) == "aotriton-v3"
    assert "gradient is off" in served_by(CASES["square-window"])


def test_an_unknown_parameter_version(pyaotriton_double, served_by):
    module, events = pyaotriton_double()
    module.v3.flash.attn_bwd_params.kVersion = 7
    assert "its parameter versions are (3, 7)" in served_by(Case())
    assert not events


def test_graph_capture_is_refused(pyaotriton_double, served_by, monkeypatch):
    pyaotriton_double()
    assert served_by(Case()) == "aotriton-v3"
    monkeypatch.setattr(devices, "is_stream_capturing", lambda device: True)
    assert "cannot be captured" in served_by(Case())

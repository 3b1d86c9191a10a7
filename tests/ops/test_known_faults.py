"""The library's side of ``tests/known_faults.py``. None of this runs on an AMD GPU."""

import pytest
import torch

import rocm_accel
from rocm_accel import registry
from rocm_accel.libraries.aiter.installation import Trait
from rocm_accel.ops.attention.backends import aiter_hip as hip_attention
from rocm_accel.ops.attention.call import AttentionCall
from rocm_accel.ops.rope.backends import aiter_hip as hip_rope
from rocm_accel.ops.rope.call import RopeCall, RopeForm
from tests import known_faults
from tests.doubles.aiter_machine import ROUNDS
from tests.known_faults import each


@pytest.fixture
def machine(row, aiter, no_child_trial, monkeypatch):
    # They take a CPU about a second for each kind of call.
    monkeypatch.setattr(hip_attention.AiterAttention, "picks_kernels_by_length", False)
    machine = aiter(row.machine.version, architecture=row.machine.architecture, prebuilt=ROUNDS)
    rocm_accel.enable(hosts=[], rope="aiter", attention="aiter")
    return machine


def assert_route(op, row, routes, machine):
    """A rule must refuse the call: vetting would meet the fault, and may miss it."""
    is_served = "library" in row.served_by
    assert routes.backends(op) == {"aiter" if is_served else "host"}
    assert "vetting" not in routes.reasons(op)
    assert bool(machine.launches()) == is_served


@each(known_faults.AITER_ATTENTION)
def test_aiter_attention(row, machine, routes):
    row.check(row.case.ours)
    assert_route("attention", row, routes, machine)


@each(known_faults.AITER_ROPE)
def test_aiter_rope(row, machine, routes):
    row.check(lambda x, angles: rocm_accel.rope(x, angles=angles))
    assert_route("rope", row, routes, machine)


def assert_size(op, call, row):
    objection = registry.backend(op, "aiter").check_call(call)
    assert objection is None if "library" in row.served_by else "32-bit offsets" in objection.text


@each(known_faults.AITER_ATTENTION_SIZES)
def test_sizes_of_aiter_attention(row, machine):
    assert_size("attention", AttentionCall(*[row.tensor()] * 3, 1.0), row)


@each(known_faults.AITER_ROPE_SIZES)
def test_sizes_of_aiter_rope(row, machine):
    x, angles = row.tensor(), torch.empty(row.tokens, 2, device="meta")
    assert_size("rope", RopeCall.of((x,), angles, None, RopeForm("bshd", 2), x.dtype), row)


@each(known_faults.AOTRITON)
def test_aotriton(row, rocm, routes):
    double = rocm(row.machine)
    row.check(row.case.ours)
    assert "vetting" not in routes.reasons("attention")
    assert ("flash" in double.launches) == ("library" in row.served_by)


@pytest.mark.parametrize(
    ("module", "tables"),
    [
        (hip_attention, known_faults.AITER_ATTENTION | known_faults.AITER_ATTENTION_SIZES),
        (hip_rope, known_faults.AITER_ROPE),
    ],
    ids=["attention", "rope"],
)
def test_each_fault_that_the_library_guards_has_rows(module, tables):
    """So a guard that is added to the library alone fails the patches' tests."""
    traits = [name for name, value in vars(module).items() if isinstance(value, Trait)]
    assert traits
    assert {name.strip("_").lower().replace("_", " ") for name in traits} <= tables.keys()

"""Reading a plan, and following it."""

import json
import os

import pytest
import torch

import rocm_accel
from rocm_accel.adapters.transformers.attention import break_even
from rocm_accel.libraries import triton_runtime
from rocm_accel.routing.machine import describe
from tests.adapters.transformers import models

ROPE = {"host": "direct", "op": "rope", "kind": "float32, heads to 64, bshd, angles"}


def plan(*choices, **machine):
    """Format 1, which every later release has to read."""
    here = describe(torch.device("cpu"))
    return {"format_version": 1, "machine": here | machine, "choices": list(choices)}


@pytest.fixture
def use(monkeypatch, tmp_path):
    def enable(content, **options):
        path = tmp_path / "plan.json"
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        monkeypatch.setenv("ROCM_ACCEL_PLAN", f" '{path}' ")
        rocm_accel.enable(anywhere=True, **options)

    return enable


@pytest.fixture
def backend_at(routes):
    def rotate(elements):
        routes.reset()
        rocm_accel.rope(torch.ones(1, elements // 2, 1, 2), angles=torch.ones(elements // 2, 2))
        (backend,) = routes.backends("rope")
        return backend

    return rotate


LADDER = plan({**ROPE, "size": 8, "backend": "host"}, {**ROPE, "size": 128, "backend": "torch"})


def test_the_nearest_size_by_ratio_decides(use, backend_at):
    use(LADDER, strict=True)
    assert [backend_at(size) for size in (2, 30, 34, 2000)] == ["host", "host", "torch", "torch"]


def test_a_choice_says_nothing_about_a_far_larger_call(use, backend_at, routes):
    use(plan({**ROPE, "size": 2, "backend": "host"}))
    assert (backend_at(32) == "host", backend_at(34) == "host") == (True, False)
    assert "plan: it has no choice for this call" in routes.reasons("rope")


def test_naming_beats_the_plan(use, backend_at):
    use(LADDER, rope="torch")
    assert backend_at(8) == "torch"


def test_a_planned_back_end_that_cannot_serve_is_passed_over(use, backend_at, routes):
    use(plan({**ROPE, "size": 8, "backend": "aiter"}))
    assert backend_at(8) in ("triton", "torch")
    assert "aiter: needs an AMD GPU" in routes.reasons("rope")


def test_a_plan_starts_no_build(aiter, use, backend_at, routes):
    machine = aiter()
    use(plan({**ROPE, "size": 8, "backend": "aiter"}))
    # Only Triton's interpreter takes CPU tensors, and a machine with a GPU does not run it.
    next_best = "triton" if triton_runtime.is_interpreted() else "host"
    with pytest.warns(RuntimeWarning, match="is not built"):
        assert (backend_at(8), machine.builds()) == (next_best, [])
    assert "is not built" in routes.reasons("rope")


@pytest.mark.parametrize("difference", [{"architecture": "gfx950"}, {"torch": "2.6.0"}, {"aiter": "0.1.9"}])
def test_another_machine_s_is_ignored_with_one_warning(use, backend_at, difference):
    use(plan({**ROPE, "size": 8, "backend": "host"}, **difference))
    ((name, was),) = difference.items()
    with pytest.warns(RuntimeWarning, match=f"is ignored, since {name} was {was} and is"):
        assert backend_at(8) != "host"
    assert backend_at(16) != "host"


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.upper().replace("NULL", "null").encode(),
        lambda text: text.replace("bshd, angles", " angles ,bshd").encode(),
    ],
)
def test_one_edited_by_hand_loads_the_same(use, backend_at, edit):
    use(edit(json.dumps(LADDER, indent=2)))
    assert [backend_at(8), backend_at(128)] == ["host", "torch"]


@pytest.mark.parametrize(
    ("content", "place"),
    [
        (b'{"format_version": 1,\n "machine": {,', "line 2, column 14 is not JSON"),
        (b"", "line 1, column 1"),
        (b'{"a": "\xe9"}', "byte 7 is not text"),
        (b"[" * 10**5, "nested too deeply"),
        (b" " * (10**7 + 1), "at most 10 MB"),
        ([], "the top level must be an object"),
        ({"format_version": 2}, "format_version is 2"),
        ({"format_version": 1, "machine": {"torch": 2.6}}, "machine.torch must be a string, not 2.6"),
        ({"format_version": 1, "machine": {}}, "choices is missing"),
        (plan(LADDER["choices"][0], 3), r"choices\[1\] must be an object"),
        (plan({**ROPE, "size": 0, "backend": "host"}), r"choices\[0\].size must be at least 1"),
        (plan({**ROPE, "size": 10**400, "backend": "host"}), r"choices\[0\].size must be"),
        (plan({**ROPE, "size": "8", "backend": "host"}), r"choices\[0\].size must be a whole number"),
        (plan({**ROPE, "size": 8, "backend": "aotriton"}), r"choices\[0\].backend: unknown name 'aotriton'"),
        (plan({**ROPE, "kind": "bf16", "size": 8}), r"choices\[0\].kind: unknown name 'bf16'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_one_names_the_place_and_changes_nothing(use, content, place):
    with pytest.raises(ValueError, match=f"ROCM_ACCEL_PLAN=.*plan.json.*{place}"):
        use(content)
    assert rocm_accel.report().to_dict()["hosts"]["transformers"]["state"] == "off"


def test_a_pipe_is_not_waited_for(monkeypatch, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    monkeypatch.setenv("ROCM_ACCEL_PLAN", str(tmp_path / "pipe"))
    with pytest.raises(ValueError, match="there is no such file"):
        rocm_accel.enable()


def test_it_lifts_the_break_even_size_for_the_kinds_that_won(use, routes, monkeypatch):
    monkeypatch.setitem(break_even._BREAK_EVEN, "cpu", break_even._BREAK_EVEN["rocm"])
    kind = "float32, heads to 64, causal, square, grouped, packed, host masked"
    choice = {"host": "transformers", "op": "attention", "kind": kind, "size": 500, "backend": "torch"}
    model = models.build("llama")
    for choices, form, backend in (
        ([], "packed", "host"),
        ([choice], "packed", "torch"),
        ([choice], "right", "host"),
    ):
        use(plan(*choices), rope="host")
        routes.reset()
        model(**models.batch(form), use_cache=False)
        assert routes.calls("attention") == {backend: 2}
        assert ("too small" in routes.reasons("attention")) == (backend == "host")

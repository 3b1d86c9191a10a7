"""Reading a plan, and following it."""

import json
import os

import pytest
import torch

import rocm_accel
from rocm_accel.libraries import triton_runtime
from rocm_accel.routing import plan_file
from rocm_accel.routing.machine import describe
from tests.adapters.transformers import models
from tests.ops.experts import calls

ROPE = {"host": "direct", "op": "rope", "kind": "float32, heads to 64, bshd, angles"}
# Only Triton's interpreter takes CPU tensors, and a machine with a GPU does not run it.
DEFAULT = "triton" if triton_runtime.is_interpreted() else "torch"
TILE = {"m": 32, "n": 32, "k": 16, "warps": 2, "stages": 2}
KERNEL = {"op": "experts", "backend": "triton", "dtype": "float32", "kernel": "short product"}


def tiled(tile=TILE, machine=None, **changes):
    return plan(**machine or {}) | {"tiles": [{**KERNEL, "tile": tile, **changes}]}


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
    assert (backend_at(32), backend_at(34)) == ("host", DEFAULT)
    assert "plan: it has no choice for this call" in routes.reasons("rope")


def test_naming_beats_the_plan(use, backend_at):
    use(LADDER, rope="torch")
    assert backend_at(8) == "torch"


def test_a_planned_back_end_that_cannot_serve_is_passed_over(use, backend_at, routes):
    use(plan({**ROPE, "size": 8, "backend": "aiter"}))
    assert backend_at(8) == DEFAULT
    assert "aiter: needs an AMD GPU" in routes.reasons("rope")


def test_a_plan_starts_no_build(aiter, use, backend_at, routes):
    machine = aiter()
    use(plan({**ROPE, "size": 8, "backend": "aiter"}))
    next_best = "triton" if triton_runtime.is_interpreted() else "host"
    with pytest.warns(RuntimeWarning, match="is not built"):
        assert (backend_at(8), machine.builds()) == (next_best, [])
    assert "is not built" in routes.reasons("rope")


@pytest.mark.parametrize("difference", [{"architecture": "gfx950"}, {"torch": "2.6.0"}, {"aiter": "0.1.9"}])
def test_another_machine_s_is_ignored_with_one_warning(use, backend_at, difference):
    use(plan({**ROPE, "size": 8, "backend": "host"}, **difference))
    ((name, was),) = difference.items()
    with pytest.warns(RuntimeWarning, match=f"is ignored, since {name} was {was} and is"):
        assert backend_at(8) == DEFAULT
    assert backend_at(16) == DEFAULT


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
        (plan() | {"tiles": {}}, "tiles must be a list"),
        (tiled(op="norm"), r"tiles\[0\].op: unknown name 'norm'"),
        (tiled(backend="torch"), r"tiles\[0\].backend: unknown name 'torch'"),
        (tiled(kernel="product"), r"tiles\[0\].kernel: unknown name 'product'"),
        (tiled({"m": 16}), r"tiles\[0\].tile.n is missing"),
        (tiled(TILE | {"m": 0}), r"tiles\[0\].tile.m must be from 1 to 1024"),
        (tiled(TILE | {"n": 48}), r"tiles\[0\].tile.n must be a power of two"),
        (tiled(TILE | {"kpack": "2"}), r"tiles\[0\].tile.kpack must be a whole number"),
        (tiled(TILE | {"debug": 1}), r"tiles\[0\].tile: unknown name 'debug'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_one_names_the_place_and_changes_nothing(use, content, place):
    with pytest.raises(ValueError, match=f"ROCM_ACCEL_PLAN=.*plan.json.*{place}"):
        use(content)
    assert rocm_accel.report().to_dict()["hosts"]["transformers"]["state"] == "off"


@pytest.fixture
def heights(monkeypatch, fresh_backends):
    """Of the experts' products that have been compiled."""
    seen, bind = set(), triton_runtime.bind

    def record(kernel, programs, warps, example, arguments, **options):
        if "GATHER" in arguments:
            seen.add(arguments["BLOCK_M"])
        return bind(kernel, programs, warps, example, arguments, **options)

    monkeypatch.setattr(triton_runtime, "bind", record)
    return seen


@pytest.mark.filterwarnings("ignore:.*is ignored")
@pytest.mark.parametrize(
    ("changes", "short"), [({}, 32), ({"dtype": "float16"}, 16), ({"machine": {"torch": "2.0"}}, 16)]
)
def test_its_tiles_are_vetted_and_run_for_their_dtype_and_machine(
    use, device, routes, heights, changes, short
):
    use(tiled(**changes | {"machine": describe(device) | changes.get("machine", {})}), experts="triton")
    index = calls.random_index(device, tokens=5)
    calls.assert_right(index, calls.random_tensors(index))
    assert (routes.calls("experts"), heights) == ({"triton": 1}, {short, 64, 128})
    assert ("plan: its tiles are used" in routes.reasons("experts")) == (short == 32)


def test_a_backward_pass_keeps_the_tiles_that_sorted_its_rows(use, device, heights):
    use(tiled(machine=describe(device)), experts="triton")
    index = calls.random_index(device, tokens=30).clamp(max=1)
    tensors = [x.requires_grad_() for x in calls.random_tensors(index)]
    out, expected = calls.ours(index)(*tensors), calls.formula(index)(*tensors)
    rocm_accel.disable()
    grad = torch.randn_like(out)
    gradients = (torch.autograd.grad(y, tensors, grad) for y in (out, expected))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)
    assert heights == {32, 64, 128}


def test_a_tile_that_cannot_run_fails_vetting(use, device, routes, fresh_backends, monkeypatch):
    # No tile that a plan may hold is too large for Triton's interpreter.
    read = plan_file._tile
    monkeypatch.setattr(plan_file, "_tile", lambda *args: (read(*args)[0], read(*args)[1]._replace(m=24)))
    use(tiled(TILE, describe(device)), experts="triton,torch")
    index = calls.random_index(device)
    with pytest.warns(RuntimeWarning, match="failed vetting.*try without the plan's tiles"):
        calls.assert_right(index, calls.random_tensors(index))
    assert routes.calls("experts") == {"torch": 1}


def test_a_pipe_is_not_waited_for(monkeypatch, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    monkeypatch.setenv("ROCM_ACCEL_PLAN", str(tmp_path / "pipe"))
    with pytest.raises(ValueError, match="there is no such file"):
        rocm_accel.enable()


def test_it_lifts_the_break_even_size_for_the_kinds_that_won(use, routes, least_keys):
    least_keys(256)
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


@pytest.mark.filterwarnings("ignore:(overflow|invalid value) encountered")
@pytest.mark.skipif(
    DEFAULT != "triton", reason="the plan is for a CPU, where our kernel needs the interpreter"
)
@pytest.mark.parametrize("backend", ["torch", "host"])
def test_a_choice_for_the_launches_of_a_call_holds_against_our_kernel(use, routes, own_attention, backend):
    kind = "float16, heads to 64, full, causal, square, unequal, grouped, packed, host masked"
    choice = {"host": "transformers", "op": "attention", "kind": kind, "size": 500, "backend": backend}
    model = models.build("llama", dtype=torch.float16, num_hidden_layers=1)
    for choices, expected in (([], "triton"), ([choice], backend)):
        use(plan(*choices), rope="host")
        routes.reset()
        model(**models.batch("right"), use_cache=False)
        assert routes.calls("attention") == {expected: 1}

"""The search for tiles, on an op that ``tune`` has never heard of, and on the experts' real kernels."""

import json
from pathlib import Path

import pytest
import torch

import rocm_accel
from rocm_accel import registry
from rocm_accel.cli import tune
from rocm_accel.cli.main import main
from rocm_accel.libraries import triton_runtime
from rocm_accel.libraries.tile import Tile
from rocm_accel.libraries.triton_runtime import refusals
from rocm_accel.measuring import session, workloads
from rocm_accel.measuring.workloads import megatron, replay
from rocm_accel.ops.experts.backends import triton_tiles
from rocm_accel.routing import router
from tests import toy_op
from tests.toy_op.api import Call
from tests.toy_op.backends.multiply import Multiply

pytestmark = pytest.mark.filterwarnings("ignore:.*is barred")
DEFAULT, FAST, WRONG, WRONG_WHEN_LARGE, TOO_BIG = (Tile(m, 16, 16, 4, 2) for m in (256, 128, 64, 32, 16))


@pytest.fixture(autouse=True)
def _lower_tiles_are_faster(monkeypatch, in_process):
    def wall_seconds(work, device):
        work()
        backends = [route.backend for route in router.routes_so_far() if route.backend]
        return min((tile.m for backend in backends for _, tile in backend.tiles), default=1000)

    monkeypatch.setattr(session, "wall_seconds", wall_seconds)
    for module in (megatron, replay):
        monkeypatch.setattr(module, "workloads", lambda *_: [])


@pytest.fixture
def toy(monkeypatch):
    """Gives the tile of each call."""
    ran = []

    def forward(self, call):
        ran.append(tile := dict(self.tiles).get("square", DEFAULT))
        if tile == TOO_BIG:
            raise RuntimeError("out of resource: shared memory")
        is_wrong = tile == WRONG or (tile == WRONG_WHEN_LARGE and call.x.shape[1] > 32)
        return call.x * call.x * (1 + is_wrong)

    monkeypatch.setattr(registry, "OPS", {"toy": "tests.toy_op"})
    monkeypatch.setattr(toy_op, "OP", toy_op.OP._replace(tiled_kernels={"torch": ("square",)}))
    monkeypatch.setattr(Multiply, "bind_forward", lambda self, *_: lambda x: (forward(self, Call(x)),))
    tiles = [DEFAULT, FAST, WRONG, WRONG_WHEN_LARGE, TOO_BIG]
    monkeypatch.setattr(Multiply, "tile_choices", lambda *_: {"square": tiles})
    yield ran
    vars(rocm_accel).pop("square", None)


def test_the_fastest_tile_that_is_right_is_stored_and_then_runs(command, toy, monkeypatch, device):
    code, results = command("tune", "--small", "--dtype", "float32")
    (search,) = results["tiles"]
    assert (code, search["planned"], set(search["seconds"])) == (0, str(FAST), {str(DEFAULT), str(FAST)})
    problems = search["problems"]
    assert "failed vetting: the output is off" in problems[str(WRONG)]
    assert problems[str(WRONG_WHEN_LARGE)].startswith("wrong: relative error")
    assert "out of resource" in problems[str(TOO_BIG)]
    kernel = {"op": "toy", "backend": "torch", "dtype": "float32", "kernel": "square"}
    tile = {"m": 128, "n": 16, "k": 16, "warps": 4, "stages": 2}
    assert json.loads(Path("rocm-accel-plan.json").read_text())["tiles"] == [{**kernel, "tile": tile}]

    monkeypatch.setenv("ROCM_ACCEL_PLAN", "rocm-accel-plan.json")
    toy.clear()
    rocm_accel.square(torch.randn(4, 16, device=device))
    assert set(toy) == {FAST}


def test_the_table_shows_the_winner_and_why_a_tile_was_left_out(toy, capsys):
    assert main(["tune", "--small", "--dtype", "float32"]) == 0
    output = capsys.readouterr().out
    assert f"toy on torch in float32, square: {FAST}" in output
    assert f"  {WRONG_WHEN_LARGE}: wrong: relative error" in output


def test_the_search_spends_no_time_on_the_host(command, toy, monkeypatch):
    timed = set()

    def wall_seconds(work, device, original=session.wall_seconds):
        timed.update(router.settings().named["toy"])
        return original(work, device)

    def search(*arguments, original=tune._search_tiles):
        with monkeypatch.context() as searching:
            searching.setattr(session, "wall_seconds", wall_seconds)
            return original(*arguments)

    monkeypatch.setattr(tune, "_search_tiles", search)
    code, results = command("tune", "--small", "--dtype", "float32")
    assert (code, timed) == (0, {"torch"})
    assert all("host" in case["seconds"] for case in results["cases"])


def test_the_experts_products_are_searched(command, monkeypatch):
    def two(*arguments, candidates=triton_tiles.candidates):
        return [default := candidates(*arguments)[0], default._replace(m=default.m // 2)]

    monkeypatch.setattr(registry, "OPS", {"experts": registry.OPS["experts"]})
    monkeypatch.setattr(triton_runtime, "refusals", refusals)
    monkeypatch.setattr(triton_tiles, "candidates", two)
    monkeypatch.setattr(workloads, "_TINY_LENGTHS", (40,))
    # Vetting has its own tests, and takes the interpreter long.
    monkeypatch.setattr(registry.cases("experts"), "trial", lambda *_: ())
    code, results = command("tune", "--small", "--dtype", "float32", "--backend", "triton")
    assert (code, [search["problems"] for search in results["tiles"]]) == (0, [{}] * 3)
    stored = json.loads(Path("rocm-accel-plan.json").read_text())["tiles"]
    assert [(x["kernel"], x["tile"]["m"]) for x in stored] == [
        ("short product", 8),
        ("weight gradient", 64),
        ("middle product", 32),
    ]

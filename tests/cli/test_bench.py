import json
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from xml.etree import ElementTree

import pytest
import torch

from rocm_accel.cli import bench
from rocm_accel.cli.bench import plot
from rocm_accel.cli.main import main
from rocm_accel.measuring import session
from rocm_accel.ops.rope.backends.pytorch import TorchRope
from rocm_accel.ops.rope.backends.triton_backend import TritonRope
from tests.support import ATTENTION, shrink_heap

#: The cases are dealt out to this many tests, which can run side by side.
PARTS = 8


@pytest.mark.parametrize("part", range(PARTS))
def test_bench_runs_and_checks_every_case(capsys, monkeypatch, part):
    monkeypatch.setattr("rocm_accel.ops.loss.runner._FEWEST_LOGITS", 0)
    assert main(["bench", "--list"]) == 0
    names = capsys.readouterr().out.split()
    names = [name for name in names if not torch.cuda.is_available() or "transformers" not in name]
    # These run in other processes, and give only their times.
    names = [name for name in names if name not in ("generate-first-call", "first-lora-step")]
    for name in names[part::PARTS]:
        shrink_heap()
        stays_with_the_host = name.startswith(("fallback", "sdpa-fused"))
        with monkeypatch.context() as patch:
            if torch.cuda.is_available() and not stays_with_the_host:
                # Or tiny calls would stay with the host too.
                patch.setenv("ROCM_ACCEL_ATTENTION", ATTENTION)
            code = main(["bench", "--small", "--json", "--exact", name])
        (case,) = json.loads(capsys.readouterr().out)["cases"]
        assert (code, case["name"]) == (0, name), case
        (ours,) = (row for row in case["results"] if row["name"] == "rocm_accel")
        assert ours["time_over_baseline"] == ours["seconds"] / case["results"][0]["seconds"]
        assert ours["error"] is not None
        assert any("host" not in route for route in ours["routes"]) != stays_with_the_host, case


def test_bench_gives_no_time_for_a_wrong_result(capsys, monkeypatch):
    for backend in (TorchRope, TritonRope):
        # Right at the size of a vetting trial, so that only the benchmark's own check can tell.
        def bind(self, call, wanted, original=backend.bind_forward):
            return (lambda x, *_: ((x,),)) if len(call.first) > 100 else original(self, call, wanted)

        monkeypatch.setattr(backend, "bind_forward", bind)
    assert main(["bench", "--small", "rope-sbhd-8x128-forward"]) == 1
    (row,) = (line for line in capsys.readouterr().out.splitlines() if " rocm_accel " in line)
    assert row.split()[1] == "-"
    assert "wrong: relative error" in row


def test_the_chart_shows_each_contender_the_ceiling_and_the_device(command):
    code, results = command("bench", "--small", "rope-sbhd-8x128", "step-padded", "--plot", "charts/a.SVG")
    texts = {text.text for text in ElementTree.parse("charts/a.SVG").iterfind(".//{*}text")}
    ratios = {case["name"]: case["results"][1]["time_over_baseline"] for case in results["cases"]}
    kernel, step = ratios["rope-sbhd-8x128-forward"], ratios["step-padded"]
    assert code == 0
    assert {f"{kernel:.2f}", "rocm_accel", "rope-sbhd-8x128-backward"} <= texts
    # A GPU measures a step's memory, so its bar shows a time and not a ratio.
    shown = f"({step:.0%})" if torch.cuda.is_available() else f"{1 / step:.2f}"
    assert any(text.endswith(shown) for text in texts)
    assert any(text.startswith(f"Measured on {results['device']}") for text in texts)
    assert any("device copy, which is the ceiling" in text for text in texts)


def step_case(name, **figures):
    rows = [
        {"name": who, "seconds": seconds, "peak_bytes": size and size * 2**30}
        for who, (seconds, size) in figures.items()
    ]
    return {"name": name, "baseline": "stock", "results": rows}


def test_the_chart_shows_time_beside_memory_and_who_failed():
    cases = [
        step_case("large", stock=(None, None), rocm_accel=(0.25, 3)),
        step_case("long", stock=(6, 60), rocm_accel=(4.5, 15)),
    ]
    plot.write(Path("a.svg"), {"cases": cases, "small": False, "device": "a GPU", "dtype": "bfloat16"})
    texts = "|".join(text.text for text in ElementTree.parse("a.svg").iterfind(".//{*}text"))
    assert "stock|rocm_accel|stock|rocm_accel" in texts
    assert "failed|250.0 ms|large|6.00 s|4.50 s  (75%)|long" in texts
    assert "failed|3.00 GiB|60.00 GiB|15.00 GiB  (25%)" in texts


def test_a_long_case_does_not_shrink_the_bars_of_a_short_one():
    short = step_case("short", stock=(0.125, 2), rocm_accel=(0.0625, 4))
    ((time, memory),) = plot._panels([short, step_case("long", stock=(6, 60), rocm_accel=(4.5, 15))])
    lengths = [
        bar.length for panel in (time, memory) for bars in panel.bars.values() for bar in bars.values()
    ]
    assert lengths == [1, 0.5, 1, 0.75, 0.5, 1, 1, 0.25]


def test_a_name_is_a_prefix_unless_it_is_said_to_be_exact(capsys):
    def listed(*arguments):
        assert main(["bench", "--list", *arguments]) == 0
        return capsys.readouterr().out.split()

    assert listed("loss-2048x128256") == ["loss-2048x128256", "loss-2048x128256-prompts"]
    assert listed("--exact", "loss-2048x128256", "generate") == ["generate", "loss-2048x128256"]


def test_each_way_to_generate_has_its_peak_memory(command, monkeypatch):
    monkeypatch.setattr(session, "peak_memory", lambda device: 5)
    _, results = command("bench", "--small", "generate-llama-3.2-1b-one-row")
    peaks = {row["name"]: row["peak_bytes"] for row in results["cases"][0]["results"]}
    assert peaks == {"stock": 5, "static cache, compiled": 5, "rocm_accel": 5}


@pytest.mark.parametrize(
    ("kernels", "names", "text"),
    [
        (None, [], "none"),
        (SimpleNamespace(get_loaded_kernels=list), [], "none"),
        (
            SimpleNamespace(get_loaded_kernels=lambda: [SimpleNamespace(module=ModuleType("_rotary_cuda"))]),
            ["_rotary_cuda"],
            "_rotary_cuda",
        ),
        (SimpleNamespace(), None, "unknown"),
    ],
)
def test_the_output_says_which_hub_kernels_were_loaded(command, monkeypatch, kernels, names, text):
    # transformers imports the real package along with the cases, so they come first.
    assert main(["bench", "--list"]) == 0
    monkeypatch.setitem(sys.modules, "kernels", kernels)
    monkeypatch.setattr(bench, "installed_version", {"kernels": "1.2", "fla-core": "3.4"}.get)
    _, results = command("bench", "--small", "rope-sbhd-8x128-forward")
    assert results["hub_kernels"] == names
    assert f"kernels 1.2, fla-core 3.4\nHub kernels loaded in this process: {text}" in bench._as_text(results)

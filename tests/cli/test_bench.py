import json
from pathlib import Path
from xml.etree import ElementTree

import torch

from rocm_accel.cli.bench import plot
from rocm_accel.cli.main import main
from rocm_accel.ops.rope.backends.pytorch import TorchRope
from rocm_accel.ops.rope.backends.triton_backend import TritonRope
from tests.support import ATTENTION


def test_bench_runs_and_checks_every_case(capsys, monkeypatch):
    if torch.cuda.is_available():
        # Or tiny calls would stay with the host.
        monkeypatch.setenv("ROCM_ACCEL_ATTENTION", ATTENTION)
    assert main(["bench", "--list"]) == 0
    names = capsys.readouterr().out.split()
    names = [name for name in names if not torch.cuda.is_available() or "transformers" not in name]
    # This one runs in other processes, and gives only their times.
    names = [name for name in names if name != "generate-first-call"]
    assert main(["bench", "--small", "--json", *names]) == 0
    results = json.loads(capsys.readouterr().out)
    assert [case["name"] for case in results["cases"]] == names
    for case in results["cases"]:
        (ours,) = (row for row in case["results"] if row["name"] == "rocm_accel")
        assert ours["time_over_baseline"] == ours["seconds"] / case["results"][0]["seconds"]
        assert ours["error"] is not None
        assert any("host" not in route for route in ours["routes"]) != case["name"].startswith("fallback")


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
    assert {f"{kernel:.2f}  rocm_accel", f"{1 / step:.2f}  rocm_accel", "rope-sbhd-8x128-backward"} <= texts
    assert any(text.startswith(f"Measured on {results['device']}") for text in texts)
    assert any("device copy, which is the ceiling" in text for text in texts)


def test_the_chart_shows_time_beside_memory_and_who_failed():
    rows = [
        {"name": "stock", "seconds": None, "peak_bytes": None, "time_over_baseline": None},
        {"name": "rocm_accel", "seconds": 0.25, "peak_bytes": 3 * 2**30, "time_over_baseline": None},
    ]
    case = {"name": "model", "baseline": "stock", "results": rows}
    plot.write(Path("a.svg"), {"cases": [case], "small": False, "device": "a GPU", "dtype": "bfloat16"})
    texts = [text.text for text in ElementTree.parse("a.svg").iterfind(".//{*}text")]
    assert {"250.0  rocm_accel", "3.0  rocm_accel", "failed  stock"} <= set(texts)

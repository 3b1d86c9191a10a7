import json

import torch

import rocm_accel
from rocm_accel.reporting.report import HostStatus, RouteCount
from tests.support import run_python

ONE_CALL = """
    import rocm_accel, torch
    rocm_accel.enable(rope="torch")
    rocm_accel.rope(torch.ones(1, 1, 1, 2), angles=torch.ones(1, 2))
"""
ITS_ROUTE = {"host": "direct", "op": "rope", "backend": "torch", "calls": 1, "reasons": []}


def test_the_report_is_json_and_a_table():
    x = torch.ones(1, 2, 1, 8)
    rocm_accel.attention(x, x, x)
    report = rocm_accel.report()
    data = report.to_dict()
    assert json.loads(json.dumps(data)) == data
    assert data["format_version"] == 1
    assert list(data["hosts"]) == ["transformers", "peft", "transformer_engine", "apex", "megatron", "torch"]
    assert all(host.keys() >= {"state", "version", "reason"} for host in data["hosts"].values())
    assert ["direct", "attention", "torch"] in [line.split()[:3] for line in str(report).splitlines()]
    assert str(report).count("aiter: needs an AMD GPU") == 1
    rocm_accel.attention(x, x, x)
    assert report.to_dict() == data != rocm_accel.report().to_dict()


def test_the_text_sums_up_then_leads_with_what_to_do():
    unbuilt, far = (
        "aiter: its kernels are not built: run rocm-accel warmup",
        "triton: " + "far too long " * 20,
    )
    routes = [
        RouteCount("transformer_engine", "attention", "host", 2, (far, unbuilt)),
        RouteCount("transformer_engine", "attention", "aiter-triton", 10**9, (unbuilt,)),
        RouteCount("transformers", "loss", "host", 1, (far,)),
        RouteCount("transformers", "rope", "triton", 4, (unbuilt,)),
    ]
    hosts = {"transformers": HostStatus("patched", "5.0", None, ("a note " * 30,))}
    text = str(rocm_accel.Report(hosts, routes, {unbuilt: "run rocm-accel warmup"}, []))
    assert text.splitlines()[:5] == [
        "Routed: rope. Partly routed: attention. Not routed: loss.",
        "",
        "What you can do",
        "  1. aiter: its kernels are not built",
        "     -> run rocm-accel warmup",
    ]
    assert ["transformer_engine", "attention", "host", "2", "1,", "2"] in map(str.split, text.splitlines())
    assert (text.count("not built"), text.count("triton: far")) == (1, 1)
    assert max(map(len, text.splitlines())) <= 100


def test_a_remedy_reaches_the_json(amd_gpu):
    rocm_accel.enable(hosts=[], rope="aiter,torch")
    rocm_accel.rope(torch.ones(1, 1, 1, 2), angles=torch.ones(1, 2))
    remedies = rocm_accel.report().to_dict()["remedies"]
    (reason,) = (reason for reason in remedies if reason.startswith("aiter: AITER is not installed"))
    assert reason.endswith(remedies[reason])
    assert "pip install" in remedies[reason]


def test_python_m_is_the_command():
    code = "import runpy, sys; sys.argv[1:] = ['run', '--rope', 'x', 'true']; runpy.run_module('rocm_accel')"
    result = run_python(code, check=False)
    assert (result.returncode, result.stderr.partition(";")[0]) == (2, "rocm-accel: rope: unknown name 'x'")


def test_printed_at_exit():
    result = run_python(ONE_CALL, ROCM_ACCEL_REPORT="yes")
    assert ["direct", "rope", "torch", "1"] in [line.split() for line in result.stderr.splitlines()]
    assert not result.stdout


def test_one_file_for_each_rank(tmp_path):
    run_python(ONE_CALL, ROCM_ACCEL_REPORT=str(tmp_path / "new folder/out.json"), RANK="3")
    (saved,) = (tmp_path / "new folder").iterdir()
    assert saved.name == "out.rank3.json"
    assert json.loads(saved.read_text())["routes"] == [ITS_ROUTE]


def test_an_idle_launcher_keeps_its_child_s_report(tmp_path):
    launcher = f"""
        import rocm_accel, subprocess, sys, textwrap
        rocm_accel.enable()
        subprocess.run([sys.executable, "-c", textwrap.dedent({ONE_CALL!r})], check=True)
    """
    run_python(launcher, ROCM_ACCEL_REPORT=str(tmp_path / "out.json"))
    assert json.loads((tmp_path / "out.json").read_text())["routes"] == [ITS_ROUTE]


def test_a_report_that_cannot_be_saved_is_printed(tmp_path):
    (tmp_path / "file").touch()
    result = run_python(
        "import rocm_accel; rocm_accel.enable()", ROCM_ACCEL_REPORT=str(tmp_path / "file/out.json")
    )
    assert "could not write" in result.stderr
    assert "No calls so far" in result.stderr

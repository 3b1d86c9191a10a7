import json

import torch

import rocm_accel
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
    assert list(data["hosts"]) == ["transformers", "transformer_engine", "apex"]
    assert all(host.keys() >= {"state", "version", "reason"} for host in data["hosts"].values())
    assert any(
        line.split()[:3] == ["direct", "attention", "torch"] and line.endswith("aiter: needs an AMD GPU")
        for line in str(report).splitlines()
    )
    rocm_accel.attention(x, x, x)
    assert report.to_dict() == data != rocm_accel.report().to_dict()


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

import getpass
import json
import signal
from pathlib import Path

import pytest
import torch

import rocm_accel
from rocm_accel import registry
from rocm_accel.cli import verify
from rocm_accel.cli.main import main
from rocm_accel.cli.verify.redaction import redact
from rocm_accel.ops.attention import cases
from rocm_accel.ops.attention.backends.aiter_hip import AiterAttention
from rocm_accel.ops.attention.backends.pytorch import TorchAttention
from rocm_accel.ops.attention.reference import reference_attention
from rocm_accel.ops.decode.cases import DecodeCase
from rocm_accel.ops.rope.backends.pytorch import TorchRope
from rocm_accel.routing import verdicts
from rocm_accel.routing.machine import describe
from rocm_accel.routing.samples import Inputs
from rocm_accel.routing.tolerance import WrongResult, expect_close, expect_close_throughout
from rocm_accel.system.files import cache_folder

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*is barred"),
    pytest.mark.skipif(torch.cuda.is_available(), reason="plays machines on the CPU"),
]
CPU = torch.device("cpu")


def statuses(results, op):
    return {(r["dtype"], r["size"]): r["status"] for r in results["rows"] if r["op"] == op}


def attend(dtype, **options):
    """As a new process would."""
    verdicts.in_process.clear()
    rocm_accel.disable()
    q, k = (torch.randn(2, 9, heads, 96).to(dtype) for heads in (4, 2))
    rocm_accel.attention(q, k, k, **options)


def beyond_limits(op, backend):
    limits, inputs = registry.backend(op, backend).limits_on(CPU), Inputs(CPU, torch.bfloat16)
    for name, case in registry.cases(op).CASES.items():
        if any(limits.broken_by(call.kind()) for call in case.sample(inputs, 37).calls):
            yield op, name


@pytest.mark.parametrize("backend", ["aotriton", "aiter"])
def test_the_whole_grid_on_doubles(command, in_process, request, monkeypatch, backend):
    monkeypatch.setattr(verify, "DTYPES", ("bfloat16",))
    monkeypatch.setattr(AiterAttention, "picks_kernels_by_length", False)
    if backend == "aiter":
        request.getfixturevalue("aiter")()
        assert main(["warmup", "--arch", "gfx942", "--skip", "float16"]) == 0
    else:
        request.getfixturevalue("rocm")("2.11")
    code, results = command("verify", "--small", "--backend", backend)
    passed = [row for row in results["rows"] if row["status"] == "passed"]
    assert (code, {row["status"] for row in results["rows"]} - {"refused"}) == (0, {"passed"})
    assert {row["op"] for row in passed} == {row["op"] for row in results["rows"]}
    refused = {(row["op"], row["case"]) for row in results["rows"] if row["status"] == "refused"}
    assert refused == {pair for op in {row["op"] for row in passed} for pair in beyond_limits(op, backend)}
    assert all(0 < row["error"] < 0.02 for row in passed)
    assert json.loads(Path("rocm-accel-verify.json").read_text()) == results


def test_a_fault_at_training_size_bars_its_kind_until_it_passes(
    command, in_process, typical_cases_only, monkeypatch, routes
):
    def launcher(self, call, original=TorchAttention.launcher):
        launch = original(self, call)

        def forward(call):
            result = launch(call)
            if call.query.dtype == torch.float16:
                result.out[:, 100:] = 0
            return result

        return forward

    with monkeypatch.context() as faulty:
        faulty.setattr(TorchAttention, "launcher", launcher)
        code, results = command("verify", "--backend", "torch")
    failed = [key for key, status in statuses(results, "attention").items() if status != "passed"]
    assert (code, failed) == (1, [("float16", "training")])

    routes.reset()
    attend(torch.float16, causal=True)
    assert routes.calls("attention") == {"host": 1}
    assert "torch: failed rocm-accel verify on this machine: causal at training size" in routes.reasons(
        "attention"
    )
    attend(torch.float16)
    attend(torch.bfloat16, causal=True)
    assert routes.calls("attention") == {"host": 1, "torch": 2}
    assert "barred" in [finding["code"] for finding in command("doctor")[1]["findings"]]

    for arguments, backend in ((["--small"], "host"), ([], "torch")):
        verdicts.in_process.clear()
        assert command("verify", "--backend", "torch", *arguments)[0] == 0
        routes.reset()
        attend(torch.float16, causal=True)
        assert routes.calls("attention") == {backend: 1}


def test_a_bar_is_for_these_versions_and_a_damaged_file_bars_nothing(routes, monkeypatch):
    machine = describe(torch.device("cpu"))
    bar = {"attention on torch: float32, heads to 128, full, square, grouped": "wrong"}
    verdicts.update_verify_failures({**machine, "torch": "2.6.0"}, bar)
    attend(torch.float32)
    verdicts.update_verify_failures(machine, bar)
    attend(torch.float32)
    assert routes.calls("attention") == {"torch": 1, "host": 1}
    verdicts.verify_path(machine).write_text('{"bars": [')
    attend(torch.float32)
    assert routes.calls("attention") == {"torch": 2, "host": 1}


def test_an_abort_and_a_hang_are_failed_rows(command, typical_cases_only, in_children):
    in_children("""
        import os, time, torch
        from rocm_accel.ops.rope.backends.pytorch import TorchRope

        def forward(self, call, original=TorchRope.reference):
            if call.out_dtype == torch.bfloat16:
                print("Memory access fault in", os.path.expanduser("~/kernel.co"), flush=True)
                os.abort()
            time.sleep(100 * (call.out_dtype == torch.float16))
            return original(call)

        TorchRope.reference = forward
    """)
    code, results = command("verify", "--small", "--backend", "torch", "--timeout", "4")
    details = [row["detail"] for row in results["rows"] if row["op"] == "rope"]
    assert details == [
        "the process ended (Aborted: Memory access fault in ~/kernel.co)",
        "no answer in 4 s",
        None,
    ]
    assert (code, {*statuses(results, "attention").values()}) == (1, {"passed"})


def test_a_broken_back_end_is_given_up_and_no_memory_bars_nothing(command, in_process, monkeypatch, capsys):
    tried = []

    def raising(error):
        def fail(self, call):
            tried.append(type(error))
            raise error

        return fail

    monkeypatch.setattr(verify, "DTYPES", ("float32",))
    monkeypatch.setattr(TorchRope, "reference", raising(KeyError("gfx000")))
    monkeypatch.setattr(TorchAttention, "launcher", raising(torch.OutOfMemoryError("HIP out of memory")))
    assert main(["verify", "--small", "--backend", "torch"]) == 1
    output = capsys.readouterr().out
    assert output.count("KeyError: 'gfx000'") == 5
    assert "its first 5 rows failed" in output
    assert "out of memory" in output
    assert tried.count(torch.OutOfMemoryError) == 5
    (file,) = (cache_folder() / "bars").iterdir()
    bars = json.loads(file.read_text())["bars"]
    assert all(name.startswith("rope") for name in bars)
    assert "untried" in bars["rope on torch: float32, heads to 128, thd, angles, packed"]


def test_a_usable_back_end_that_passed_no_row_is_not_verified(
    in_process, typical_cases_only, monkeypatch, capsys
):
    def forward(self, call):
        raise torch.OutOfMemoryError("HIP out of memory")

    monkeypatch.setattr(TorchAttention, "launcher", forward)
    assert main(["verify", "--small", "--backend", "torch", "--backend", "aotriton"]) == 1
    assert "Not verified, since no row passed: attention on torch." in capsys.readouterr().out
    report = json.loads(Path("rocm-accel-verify.json").read_text())
    assert report["unverified"] == [{"op": "attention", "backend": "torch"}]
    assert "failed" not in {row["status"] for row in report["rows"]}


@pytest.mark.parametrize(("number", "jobs"), [(signal.SIGINT, 1), (signal.SIGTERM, 2)])
def test_an_interrupted_run_keeps_and_shows_its_rows(in_children, monkeypatch, capsys, number, jobs):
    in_children(f"""
        import os, time, torch
        from rocm_accel.ops.rope.backends.pytorch import TorchRope

        def forward(self, call, original=TorchRope.reference):
            if call.form.layout == "bshd":
                # As a scheduler does, to each process of a job.
                os.kill(os.getppid(), {int(number)})
                if {number == signal.SIGTERM}:
                    os.kill(os.getpid(), {int(number)})
                time.sleep(1000)
            return tuple(y * (1 + call.form.reverse) for y in original(call))

        TorchRope.reference = forward
    """)
    monkeypatch.setattr(verify, "DTYPES", ("float32",))
    monkeypatch.setattr(registry, "OPS", {"rope": registry.OPS["rope"]})
    if jobs > 1:
        # The wrong row might still be running when the other worker reached the signal.
        others = {name: x for name, x in registry.cases("rope").CASES.items() if not x.form.reverse}
        monkeypatch.setattr(registry.cases("rope"), "CASES", others)
    handler = signal.getsignal(number)
    assert main(["verify", "--small", "--backend", "torch", "--jobs", str(jobs)]) == 128 + number
    assert signal.getsignal(number) == handler
    assert "The run was interrupted" in capsys.readouterr().out
    report = json.loads(Path("rocm-accel-verify.json").read_text())
    rows = {row["case"]: row for row in report["rows"]}
    assert report["interrupted"]
    assert "passed" in [row["status"] for row in report["rows"]]
    assert rows["batch first"]["detail"] == "the run was interrupted"
    failed = [name for name, row in rows.items() if row["status"] == "failed"]
    assert failed == ["transformers, reversed"] * (jobs == 1)
    assert len(verdicts.verify_failures(describe(CPU))) == len(failed)


def test_workers_share_the_rows_and_one_that_lacked_memory_runs_again(
    command, typical_cases_only, in_children
):
    in_children("""
        import os, pathlib, signal, torch
        from rocm_accel.ops.rope.backends.pytorch import TorchRope

        def forward(self, call, original=TorchRope.reference):
            if not (mark := pathlib.Path(str(call.out_dtype))).exists():
                mark.touch()
                if call.out_dtype == torch.bfloat16:
                    raise torch.OutOfMemoryError("HIP out of memory")
                # Only the system sends SIGKILL. An abort is the kernel's fault, even if it would not recur.
                os.kill(os.getpid(), signal.SIGKILL if call.out_dtype == torch.float16 else signal.SIGABRT)
            return original(call)

        TorchRope.reference = forward
    """)
    code, results = command("verify", "--small", "--backend", "torch", "--jobs", "2")
    others = [
        (row["op"], row["dtype"], row["status"]) for row in results["rows"] if row["status"] != "passed"
    ]
    assert (code, others) == (1, [("rope", "float32", "failed")])
    assert len(results["rows"]) == 3 * len(registry.OPS)


def test_a_failure_of_the_reference_bars_nothing(command, in_process, typical_cases_only, monkeypatch):
    def attention(call, *args, dtype=torch.float64, original=reference_attention, **options):
        if dtype == torch.float64:
            raise RuntimeError("HIPBLAS_STATUS_ALLOC_FAILED")
        return original(call, *args, dtype=dtype, **options)

    monkeypatch.setattr(cases, "reference_attention", attention)
    assert {*statuses(command("verify", "--small", "--backend", "torch")[1], "attention").values()} == {
        "skipped"
    }
    assert not (cache_folder() / "bars").exists()


def test_a_small_last_tile_cannot_hide_behind_large_first_ones():
    expected = torch.randn(1, 4096, 4, 128, dtype=torch.float64) / torch.arange(1, 4097)[:, None, None].sqrt()
    actual, tolerance = expected.bfloat16(), cases.tolerance(torch.bfloat16)
    expect_close_throughout("it", actual, expected, tolerance)
    actual[:, -4:] = 0
    expect_close("it", actual, expected, tolerance)
    with pytest.raises(WrongResult, match="part of it is off"):
        expect_close_throughout("it", actual, expected, tolerance)


def test_the_first_rows_of_a_causal_bias_are_not_judged_by_themselves():
    """They hold three elements, which may be as small as their rounding error."""
    expected = torch.randn(256, 4096, dtype=torch.float64).tril()
    expected[:2] *= 0.01
    actual, tolerance = expected.clone(), cases.tolerance(torch.float16)
    actual[1, :2] += 0.003
    expect_close_throughout("it", actual, expected, tolerance)
    actual[200, 300:] = 0.1
    with pytest.raises(WrongResult, match="part of it is off"):
        expect_close_throughout("it", actual, expected, tolerance)


def test_it_builds_nothing_and_fails_if_nothing_ran(command, in_process, typical_cases_only, aiter):
    machine = aiter()
    code, results = command("verify", "--backend", "aiter")
    assert {row["detail"] for row in results["rows"] if row["status"] == "skipped"} == {
        "its kernels are not built: run rocm-accel warmup"
    }
    assert (code, machine.builds()) == (1, [])


def test_the_report_names_nobody(monkeypatch):
    monkeypatch.setenv("HOME", "/data/people/jo.li")
    monkeypatch.setattr(getpass, "getuser", lambda: "jli7")
    text = "/data/people/jo.li/.aiter/a.so, /home/other/x, /scratch/jli7/y, /tmp/torchinductor_jli7"
    assert redact(text) == "~/.aiter/a.so, ~/x, /scratch/USER/y, /tmp/torchinductor_USER"


@pytest.mark.parametrize("name", ["verify", "tune"])
@pytest.mark.parametrize(("out", "message"), [(".", "is a folder"), ("file/x.json", "cannot write")])
def test_a_bad_destination_is_found_before_the_work(capsys, name, out, message):
    Path("file").touch()
    assert main([name, "--out", out]) == 2
    assert message in capsys.readouterr().err


def test_a_graph_that_fails_verify_is_barred_until_it_passes(command, in_process, graphs, monkeypatch):
    monkeypatch.setattr(registry.cases("decode"), "CASES", {"tiny": DecodeCase(2, 32)})

    def states():
        rows = command("verify", "--backend", "graph")[1]["rows"]
        return {row["status"] for row in rows}

    def state_in_doctor():
        verdicts.in_process.clear()
        with monkeypatch.context() as patch:
            patch.setattr(registry, "OPS", {})
            (row,) = command("doctor")[1]["backends"]
        return row["op"], row["state"], str(row["reason"]).partition(":")[0]

    with monkeypatch.context() as patch:
        patch.setattr("rocm_accel.libraries.graphs.Graph.replay", lambda self: None)
        assert "passed" not in states()
    assert state_in_doctor() == ("decode", "failed", "failed rocm-accel verify on this machine")
    verdicts.in_process.clear()
    assert states() == {"passed"}
    assert state_in_doctor() == ("decode", "usable", "None")

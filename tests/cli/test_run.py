"""Its programs count calls through the router, since a real model would cost each process seconds."""

import json
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT

RUN = [sys.executable, "-c", "import sys; from rocm_accel.cli.main import main; sys.exit(main())", "run"]
ENVIRONMENT = {"PYTHONPATH": str(ROOT)}
COUNT = """
import sys
router = sys.modules["rocm_accel.routing.router"]

def count(calls):
    for _ in range(calls):
        router.leave("transformers", "rope", "counted")
"""


def start(*arguments, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([*RUN, *arguments], env=os.environ | ENVIRONMENT, **pipes | options)


def run(*arguments):
    with start(*arguments) as process:
        out, err = process.communicate(timeout=60)
    return process.returncode, out, err


@pytest.mark.parametrize(
    "program", [["a job.py"], ["-m", "job"], [sys.executable, "job.py"], ["--", "job.py"]]
)
def test_arguments_settings_and_the_exit_code_pass_through(program):
    source = COUNT + "count(3); print(sys.argv[1:], router.settings()[:3]); sys.exit(7)"
    for name in ("a job.py", "job.py"):
        Path(name).write_text(source)
    words = ["--strict", "-m", "--", "$HOME; *", "", "--r", "-h"]
    code, out, err = run("--anywhere", "--rope", "torch", *program, *words)
    assert (code, out) == (7, f"{words} (True, False, {{'rope': ('torch',)}})\n")
    assert ["transformers", "rope", "host", "3", "1"] in [line.split() for line in err.splitlines()]


@pytest.mark.parametrize(
    ("source", "variables", "code"),
    [
        ("count(2)", {}, 1),
        ("import os; os._exit(0)", {}, 1),
        ("count(2); sys.exit(7)", {}, 7),
        ("count(2); router.counts.counter('direct', 'rope', 'torch', ()).calls += 1", {}, 0),
        ("count(2)", {"ROCM_ACCEL_STRICT": "1"}, 1),
    ],
)
def test_strict_fails_when_nothing_was_routed(source, variables, code, monkeypatch):
    Path("job.py").write_text(COUNT + source)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    got, _, err = run(*([] if variables else ["--strict"]), "job.py")
    assert (got, "no call was routed" in err) == (code, code == 1)


def test_the_master_switch_overrules_strict(monkeypatch):
    monkeypatch.setenv("ROCM_ACCEL", "0")
    assert run("--strict", "true")[0] == 0


def test_unpad_reaches_the_program():
    Path("job.py").write_text("from rocm_accel.routing import router; print(router.settings().unpad)")
    assert run("--unpad", "job.py")[:2] == (0, "True\n")


def test_the_report_sums_every_kind_of_worker_once():
    workers = """
if __name__ == "__main__":
    import multiprocessing, subprocess
    count(1)
    for method, calls in (("spawn", 10), ("fork", 100), ("forkserver", 1000)):
        worker = multiprocessing.get_context(method).Process(target=count, args=(calls,))
        worker.start()
        worker.join()
    subprocess.run([sys.executable, "-c", "import job; job.count(10000)"])
"""
    Path("job.py").write_text(COUNT + workers)
    code, out, err = run("--json", "--report", "out/report.json", "job.py")
    report = json.loads(err)
    assert (code, out, [route["calls"] for route in report["routes"]]) == (0, "", [11111])
    assert json.loads(Path("out/report.json").read_text()) == report


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP])
def test_a_signal_reaches_the_program(number):
    handler = f"import signal, time; signal.signal({number}, lambda n, _: sys.exit(100 + n))"
    Path("job.py").write_text(f"{COUNT}{handler}; count(1); print(flush=True); time.sleep(60)")
    with start("job.py") as process:
        process.stdout.readline()
        process.send_signal(number)
        assert process.wait(30) == 100 + number
        assert "counted" in process.stderr.read()


@pytest.mark.parametrize("own_group", [False, True])
def test_each_signal_arrives_once_however_it_was_sent(own_group):
    Path("job.py").write_text(f"""
import os, signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
if {own_group}:
    os.setsid()
print(flush=True)
for _ in range(3):
    signal.sigtimedwait([signal.SIGTERM], 10) or os._exit(1)
    print("twice" if signal.sigtimedwait([signal.SIGTERM], 0.3) else "once", flush=True)
""")
    with start("job.py", start_new_session=True) as process:
        process.stdout.readline()
        for send in (os.killpg, os.kill, os.killpg):
            send(process.pid, signal.SIGTERM)
            assert process.stdout.readline() == "once\n"
        assert process.wait(30) == 0


def test_ctrl_c_reaches_it_once():
    Path("job.py").write_text("""
import signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
print(flush=True)
signal.sigwait([signal.SIGINT])
sys.exit(5 if signal.sigtimedwait([signal.SIGINT], 0.5) is None else 6)
""")
    keyboard, terminal = pty.openpty()

    def own_the_terminal():
        os.close(os.open(os.ttyname(terminal), os.O_RDWR))

    with start("job.py", stdin=terminal, start_new_session=True, preexec_fn=own_the_terminal) as process:
        process.stdout.readline()
        os.write(keyboard, b"\x03")
        assert process.wait(30) == 5
    os.close(keyboard)
    os.close(terminal)


def test_a_program_killed_by_a_signal_ends_it_the_same_way():
    code, _, err = run("sh", "-c", "kill -SEGV $$")
    assert code == -signal.SIGSEGV
    assert f"no process left a report: the program was killed by signal {signal.SIGSEGV:d}" in err


def test_a_report_that_cannot_be_written_is_printed_with_the_cause():
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (9, 9))"
    Path("job.py").write_text(f"{COUNT}count(3); {limit}")
    code, _, err = run("job.py")
    assert code == 0
    assert "could not leave its report" in err
    assert "File too large" in err
    assert ["transformers", "rope", "host", "3", "1"] in [line.split() for line in err.splitlines()]


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ([], 2, "run needs a script"),
        (["-m"], 2, "-m needs the name of a module"),
        (["absent.py"], 2, "there is no script 'absent.py'"),
        (["no-such-command"], 127, "cannot run 'no-such-command'"),
        (["./"], 126, "cannot run './'"),
        (["--rope", "fast", "touch", "ran"], 2, "rope: unknown name 'fast'"),
        (["--plan", "absent.json", "touch", "ran"], 2, "there is no such file"),
        (["--report", ".", "touch", "ran"], 2, "is a folder"),
    ],
)
def test_a_mistake_stops_before_the_program(arguments, code, message):
    result = run(*arguments)
    assert (result[0], result[2].count("\n")) == (code, 1)
    assert message in result[2]
    assert not Path("ran").exists()


def test_without_the_start_up_hook_it_brings_its_own(tmp_path, monkeypatch, capfd):
    from rocm_accel.cli import run as cli_run
    from rocm_accel.cli.main import main

    Path("sitecustomize.py").write_text("print('theirs')")
    Path("job.py").write_text("import sitecustomize\n" + COUNT + "count(2)")
    monkeypatch.setattr(cli_run, "_has_start_up_hook", lambda: False)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), str(ROOT), *sys.path]))
    bare_python = os.path.realpath(sys.executable)
    assert main(["run", "--json", bare_python, "job.py"]) == 0
    out, err = capfd.readouterr()
    assert (out, json.loads(err)["routes"][0]["calls"]) == ("theirs\n", 2)

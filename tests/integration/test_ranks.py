"""Jobs of several processes."""

import importlib.util
import json
import multiprocessing
import socket
import threading

import pytest
import torch
import torch.distributed as distributed

import rocm_accel
from rocm_accel.ops.attention.call import AttentionCall
from rocm_accel.reporting.reasons import Code, Reason
from rocm_accel.routing import ranks
from rocm_accel.system import torch_internals
from tests.adapters.transformers.models import batch, build
from tests.support import assert_near, run_python

needs_fork = pytest.mark.skipif(torch.cuda.is_available(), reason="a process that has used a GPU cannot fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


def torchrun(module, **variables):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = f"--nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port} -m tests.integration.{module}"
    code = f"from torch.distributed.run import main; main({options.split()})"
    return run_python(code, GLOO_SOCKET_IFNAME="lo", **variables)


@pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs DeepSpeed")
def test_deepspeed_zero_3_keeps_the_loss_and_the_activation():
    assert torchrun("zero_3", DS_ACCELERATOR="cpu").stdout.count("trained") == 2


def test_ddp_and_fsdp2_under_torchrun(tmp_path):
    job = torchrun("two_ranks", ROCM_ACCEL_REPORT=str(tmp_path / "report.json"))
    for rank, direct in enumerate(("torch", "host")):
        routes = json.loads((tmp_path / f"report.rank{rank}.json").read_text())["routes"]
        assert [(r["host"], r["op"], r["backend"], r["calls"]) for r in routes] == [
            ("direct", "rope", direct, 2),
            ("transformers", "attention", "torch", 10),
            ("transformers", "experts", "torch", 4),
            ("transformers", "glu", "torch", 6),
            # Each model is trained on a loss from its logits.
            *[("transformers", "loss", "host", 1)] * 3,
            ("transformers", "norm", "torch", 23),
            ("transformers", "rope", "torch", 10),
        ]
    assert job.stderr.count("ranks differ") == 1
    assert "rope call (direct): rank 1 runs it on 'host', and rank 0 on 'torch'" in job.stderr


class WatchedStore(distributed.HashStore):
    def __init__(self):
        super().__init__()
        self.keys, self.before_answering = [], lambda: None

    def compare_set(self, key, expected, value):
        self.keys.append(key)
        self.before_answering()
        return super().compare_set(key, expected, value)


@pytest.fixture
def store(process_group, monkeypatch):
    process_group(store := WatchedStore())
    monkeypatch.setattr(torch_internals, "default_store", lambda: store)
    monkeypatch.setattr(ranks, "_comparisons", {})
    monkeypatch.setattr(ranks, "_warned", {})
    return store


def rotate(backend, length=1, channels=4):
    rocm_accel.enable(hosts=[], rope=backend)
    rocm_accel.rope(torch.ones(1, length, 1, channels), angles=torch.ones(length, channels))


def as_another_rank(*arguments):
    ranks._finish()
    ranks._comparisons.clear()
    rotate(*arguments)
    ranks._finish()


def test_one_request_for_a_kind_whatever_its_lengths_and_later_settings(store, routes, recwarn):
    for length, backend in enumerate(("torch", "torch", "host"), 1):
        rotate(backend, length)
    ranks._finish()
    assert (len(store.keys), recwarn.list) == (1, [])
    assert routes.calls("rope") == {"torch": 2, "host": 1}


def test_a_back_end_that_one_rank_had_to_bar(store, routes, unvetted, monkeypatch, recwarn):
    rotate("torch")
    as_another_rank("torch")
    assert not recwarn.list
    failure = Reason(Code.FAILED, "its build failed here")
    monkeypatch.setattr("rocm_accel.routing.vetting.verdict", lambda *arguments: failure)
    as_another_rank("torch")
    (warning,) = recwarn.list
    assert "runs it on 'host', and rank 0 on 'torch'" in str(warning.message)
    assert routes.calls("rope") == {"torch": 2, "host": 1}


def test_the_gpu_s_number_is_no_difference_but_a_restart_starts_afresh(store, monkeypatch):
    kind = AttentionCall(*torch.ones(3, 1, 1, 1, 8), 1.0).kind()
    for index, attempt in ((0, "0"), (1, "0"), (1, "1")):
        monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", attempt)
        ranks.compare("direct", "attention", [kind._replace(device=torch.device("cuda", index))], "torch")
    ranks._finish()
    assert len(store.keys) == 2


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_store_that_hangs_and_then_fails_holds_up_nothing(store, routes, monkeypatch):
    released, waits = threading.Event(), []

    def hang_and_fail():
        waits.append(released.wait(60))
        raise distributed.DistNetworkError("connection reset")

    store.before_answering = hang_and_fail
    monkeypatch.setattr(ranks, "_EXIT_SECONDS", 0.05)
    rotate("torch")
    ranks._finish()
    released.set()
    for thread in ranks._comparisons.values():
        thread.join()
    assert (waits, routes.calls("rope")) == ([True], {"torch": 1})


@needs_fork
def test_a_forked_worker_is_routed_and_keeps_off_its_parent_s_store(store, routes):
    model, inputs = build("llama"), batch("left")
    stock = model(**inputs).logits.detach()

    def work():
        assert not rocm_accel.report().to_dict()["routes"]
        routes.reset()
        assert_near([model(**inputs).logits.detach()], [stock], 1e-5)
        assert routes.calls("rope") == routes.calls("attention") == {"torch": 2}
        ranks._finish()
        assert not store.keys

    rocm_accel.enable(anywhere=True, rope="torch")
    worker = multiprocessing.get_context("fork").Process(target=work)
    worker.start()
    worker.join(60)
    worker.kill()
    assert (worker.exitcode, routes.calls("rope")) == (0, {})

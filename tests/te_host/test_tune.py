import torch

from rocm_accel.cli import _workloads
from rocm_accel.cli._tune import _timing
from rocm_accel.cli._workloads import _megatron
from rocm_accel.cli._workloads._workload import Geometry


def test_its_fused_rope_is_a_candidate(monkeypatch, kernel_calls):
    workloads = _megatron.workloads(Geometry(2, 2, 16), [8])
    monkeypatch.setattr(_workloads, "_workloads", lambda model, small: workloads)
    backend = "triton" if torch.version.cuda or torch.version.hip else "torch"
    jobs = [job for job in _workloads._jobs(None, True) if job.host == "transformer_engine"]
    timings = [_timing.time_candidates(job, [backend]) for job in jobs]
    assert [sorted(seconds) for seconds, _ in timings] == [["host", backend]] * 2
    assert kernel_calls["fused_rope_forward"]

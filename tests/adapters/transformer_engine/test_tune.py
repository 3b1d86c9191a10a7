import torch

from rocm_accel.cli.tune import candidates
from rocm_accel.measuring import workloads
from rocm_accel.measuring.workloads import megatron
from rocm_accel.routing.samples import ModelShape


def test_its_fused_rope_is_a_candidate(monkeypatch, kernel_calls):
    ropes = megatron.workloads(ModelShape(2, 2, 16), [8])
    monkeypatch.setattr(workloads, "_workloads", lambda model, small: ropes)
    backend = "triton" if torch.version.cuda or torch.version.hip else "torch"
    jobs = [job for job in workloads._jobs(None, True) if job.host == "transformer_engine"]
    timings = [candidates.time_candidates(job, {backend: candidates.Candidate(backend)}) for job in jobs]
    assert [sorted(timing.seconds) for timing in timings] == [["host", backend]] * 2
    assert kernel_calls["fused_rope_forward"]

"""Megatron's own groups over two CPU processes. Together the ranks must rotate the whole sequences."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as distributed
from megatron.core import parallel_state

import rocm_accel
from tests.adapters.megatron.support import YARN, bounds_of, rotate
from tests.support import Routes, assert_near, run_on_two_ranks

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a process that has used a GPU cannot fork")


def run_rank(rank, store):
    distributed.init_process_group("gloo", f"file://{store}", timedelta(seconds=30), 2, rank)
    parallel_state.initialize_model_parallel(context_parallel_size=2, create_gloo_process_groups=False)
    group = parallel_state.get_context_parallel_group()
    for lengths, rows in (([16], None), ([4, 12, 8], 12), ([4, 12, 8], 24)):
        bounds = rows and bounds_of(lengths, "cpu")
        t, grad = torch.randn(2, sum(lengths), *([] if rows else [2]), 3, 8)
        freqs = torch.randn(rows or 16, 1, 1, 8)
        rocm_accel.disable()
        exact = rotate(whole := t.double().requires_grad_(), freqs.double(), bounds, mscale=YARN)
        expected = [exact.detach(), *torch.autograd.grad(exact, whole, grad.double())]

        chunks = [sequence.chunk(4) for sequence in torch.arange(len(t)).split(lengths)]
        own = torch.cat([part for parts in chunks for part in (parts[rank], parts[3 - rank])])
        rocm_accel.enable(anywhere=True, rope="triton", strict=True)
        routes, leaf = Routes(), t[own].requires_grad_()
        # Megatron cuts the table of a dense batch before it rotates.
        out = rotate(leaf, freqs if rows else freqs[own], bounds, mscale=YARN, group=group)
        shares = out.detach(), *torch.autograd.grad(out, leaf, grad[own])
        results = [torch.zeros_like(t).index_copy(0, own, share) for share in shares]
        for result in results:
            distributed.all_reduce(result, group=group)
        assert_near(results, expected, 1e-6)
        assert routes.backends("rope") == {"triton"}


@pytest.mark.filterwarnings("ignore:.*fork")
def test_dense_and_packed_rows(tmp_path):
    run_on_two_ranks(run_rank, tmp_path / "store")

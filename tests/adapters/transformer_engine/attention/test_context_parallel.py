"""TE's own context parallelism over two CPU processes, with kernels that refuse grouped heads."""

from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as distributed
import transformer_engine
from packaging.version import Version
from transformer_engine.pytorch.attention.dot_product_attention import context_parallel, utils

import rocm_accel
from tests.adapters.transformer_engine.layers import Case, assert_rounding_only
from tests.support import Routes, run_on_two_ranks

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a process that has used a GPU cannot fork")
#: Each scheme with a case, and its kernel calls on a rank.
SCHEMES = {
    "p2p": (Case("sbhd", queries=16, keys=16), 2),
    "a2a": (Case(queries=16, keys=16, window=(5, 0), softmax="off-by-one"), 1),
    "all_gather": (Case(queries=16, keys=16, window=(5, 0)), 2),
}


def run_rank(rank, scheme, store):
    distributed.init_process_group("gloo", f"file://{store}", timedelta(seconds=30), 2, rank)
    exchange = context_parallel.flash_attn_p2p_communicate
    # TE waits for some requests twice, and gloo would hang in the second wait.
    context_parallel.flash_attn_p2p_communicate = lambda *args: [
        mock.Mock() for request in exchange(*args) if request.wait()
    ]
    case, calls = SCHEMES[scheme]
    axis = case.format.index("s")

    def share(x):
        chunks = x.chunk(4, axis)
        return torch.cat((chunks[rank], chunks[3 - rank]), axis)

    whole = [x.double().requires_grad_() for x in case.inputs("cpu")]
    exact = case.exact(*whole)
    grad_out = torch.randn(exact.shape).half()
    expected = [exact.detach(), *torch.autograd.grad(exact, whole, grad_out.double())]

    routes, layer = Routes(), case.layer()
    layer.set_context_parallel_group(distributed.group.WORLD, [0, 1], mock.Mock(), scheme)
    leaves = [share(x.detach().half()).requires_grad_() for x in whole]
    out = layer(*leaves)
    results = [out.detach(), *torch.autograd.grad(out, leaves, share(grad_out))]
    assert_rounding_only(results, [share(x) for x in expected])
    assert routes.calls("attention") == {"torch": calls}
    with pytest.raises(RuntimeError, match="context parallelism has no second derivative"):
        torch.autograd.grad(layer(*leaves), leaves, share(grad_out), create_graph=True)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_rescued_layer_matches_the_whole_sequence(scheme, fork, tmp_path):
    SCHEMES[scheme][0].layer()
    rocm_accel.enable(anywhere=True)
    run_on_two_ranks(run_rank, scheme, tmp_path / "store")


@pytest.mark.parametrize(("scheme", "since"), [("p2p", "2.2"), ("all_gather", "2.18"), ("a2a+p2p", "2.19")])
def test_thd_is_rescued_only_under_the_schemes_that_take_it(scheme, since, fork):
    rocm_accel.enable(anywhere=True)
    params = utils.AttentionParams(
        qkv_dtype=torch.float16,
        qkv_layout="thd_thd_thd",
        num_heads=4,
        num_gqa_groups=2,
        attn_mask_type="padding_causal",
        window_size=(-1, 0),
        context_parallel=True,
        cp_comm_type=scheme,
    )
    takes_thd = Version(transformer_engine.__version__).release >= Version(since).release
    assert bool(utils.get_attention_backend(params)[2]) == takes_thd

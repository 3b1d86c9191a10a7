"""DTensor takes SDPA apart by its own rules, so its results must be stock's whatever is enabled."""

import inspect
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.nn import functional

import rocm_accel
from tests.support import (
    ATTENTION,
    Routes,
    assert_as_accurate,
    needs_gpu,
    results_and_gradients,
    run_on_two_ranks,
)


def join(rank, folder, device):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    torch.manual_seed(0)
    return DeviceMesh.from_group(dist.group.WORLD, device)


def when_enabled(run, is_fused=False):
    """Gives the results with the default settings, and with a named back end."""
    for named in (None, ATTENTION):
        rocm_accel.enable("torch", anywhere=True, strict=True, attention=named)
        routes = Routes()
        yield run()
        if is_fused and not named:
            assert not routes.calls("attention")
        else:
            assert routes.backends("attention") == {"host"}
            assert "is a DTensor" in routes.reasons("attention")


def split_heads(rank, folder):
    mesh = join(rank, folder, "cpu")

    def attend(*local):
        # With three axes, torch has only its math kernel.
        shards = [DTensor.from_local(x, mesh, [Shard(0)]) for x in local]
        return functional.scaled_dot_product_attention(*shards).to_local()

    run = partial(results_and_gradients, attend, list(torch.randn(2, 3, 4, 16, 8)[rank]))
    stock = run()
    for results in when_enabled(run):
        torch.testing.assert_close(results, stock, rtol=0, atol=0)


def test_tensor_parallelism(tmp_path):
    # Beside a GPU, autograd has threads of its own, and refuses to run in a fork.
    run_on_two_ranks(split_heads, tmp_path, start="spawn" if torch.cuda.is_available() else "fork")


class ExchangeThroughCpu:
    """Stands in for the ring's exchange, since NCCL refuses two ranks on one GPU."""

    def exchange_buffers(self, buffer):
        both = [torch.empty_like(buffer, device="cpu", dtype=torch.float32) for _ in range(2)]
        dist.all_gather(both, buffer.float().cpu())
        self._received = both[1 - dist.get_rank()].to(buffer)

    def next_buffer(self):
        return self._received


def split_tokens(rank, folder):
    from torch.distributed.tensor.experimental import context_parallel

    mesh = join(rank, folder, "cuda")
    # ROCm has no cuDNN, so its ring runs flash attention.
    torch.backends.cuda.enable_cudnn_sdp(False)
    inspect.unwrap(context_parallel).__globals__["_create_rotater"] = lambda *_, **__: ExchangeThroughCpu()
    whole = torch.randn(4, 2, 4, 512, 64, device="cuda", dtype=torch.bfloat16)

    def both_passes(query, key, value, grad):
        leaves = [x.clone().requires_grad_() for x in (query, key, value)]
        out = functional.scaled_dot_product_attention(*leaves, is_causal=True)
        return [out.detach(), *torch.autograd.grad(out, leaves, grad)]

    def on_shards(function, tensors):
        buffers = [x.clone() for x in tensors]
        with context_parallel(mesh, buffers=buffers, buffer_seq_dims=[2] * len(buffers)):
            return [x.clone() for x in function(*buffers)]

    exact = on_shards(lambda *shards: shards, both_passes(*whole.double()))
    stock = on_shards(both_passes, whole)
    assert stock[0].shape[2] == 256
    torch.testing.assert_close(stock[0].double(), exact[0], rtol=0.02, atol=0.02)
    for results in when_enabled(partial(on_shards, both_passes, whole), is_fused=True):
        assert torch.equal(results[0], stock[0])
        # The backward kernels add in no fixed order.
        assert_as_accurate(results, stock, exact)


@needs_gpu
def test_ring_attention(tmp_path):
    run_on_two_ranks(split_tokens, tmp_path, start="spawn")

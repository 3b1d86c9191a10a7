"""One rank of the job that ``test_ranks.py`` starts with torchrun."""

from datetime import timedelta

import torch
import torch.distributed as distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import rocm_accel
from rocm_accel.routing import ranks
from tests.adapters.transformers.models import batch, build
from tests.support import assert_near


def replicated(model):
    return DistributedDataParallel(model)


def sharded(model):
    mesh = init_device_mesh("cpu", (2,))
    model.gradient_checkpointing_enable({"use_reentrant": False})
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


def step(model, form):
    logits = model(**batch(form), use_cache=False).logits
    logits.backward(torch.randn(logits.shape, generator=torch.Generator().manual_seed(2)))


def train():
    """Each rank has a batch of its own form, so each meets kinds of call that the other never does."""
    forms = ("right", "packed")
    for model_type, wrap in (("llama", replicated), ("llama", sharded), ("gpt_oss", sharded)):
        rocm_accel.disable()
        stock = build(model_type)
        for form in forms:
            step(stock, form)
        rocm_accel.enable(anywhere=True, strict=True, rope="torch")
        model = wrap(build(model_type).train())
        step(model, forms[distributed.get_rank()])
        gradients = [p.grad.full_tensor() if wrap is sharded else p.grad for p in model.parameters()]
        assert_near(gradients, [p.grad / 2 for p in stock.parameters()], 1e-4)


def disagree():
    for rank, backend in enumerate(("torch", "host")):
        if rank == distributed.get_rank():
            rocm_accel.enable(hosts=[], rope=backend)
            for channels in (4, 8):
                rocm_accel.rope(torch.ones(1, 1, 1, channels), angles=torch.ones(1, channels))
        if rank == 0:
            ranks._finish()
            distributed.barrier()


if __name__ == "__main__":
    distributed.init_process_group("gloo", timeout=timedelta(seconds=120))
    train()
    disagree()
    ranks._finish()
    distributed.barrier()
    distributed.destroy_process_group()

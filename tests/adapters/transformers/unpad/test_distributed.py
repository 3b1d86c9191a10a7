"""Two gloo ranks, of which one keeps its padding, get stock's gradients."""

from datetime import timedelta

import pytest
import torch
from torch import distributed
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import rocm_accel
from tests.adapters.transformers.models import build
from tests.adapters.transformers.unpad.support import enable, padded
from tests.support import Routes, assert_near, needs_fsdp_on_cpu


def _fsdp(model, units=()):
    mesh = distributed.init_device_mesh("cpu", (2,))
    for unit in (*model.model.layers, *units, model):
        fully_shard(unit, mesh=mesh, reshard_after_forward=True)
    return model


WRAPPERS = (
    DistributedDataParallel,
    lambda model: DistributedDataParallel(model, find_unused_parameters=True),
    _fsdp,
    lambda model: _fsdp(model, [model.model.embed_tokens, [model.model.norm, model.lm_head]]),
    lambda model: _fsdp(model, [model.model, model.lm_head]),
)


def _steps(wrap, rank):
    """In the first step rank 1 has a hook and no mask, so it runs no trial. The last has no labels."""
    model = build("llama")
    model.gradient_checkpointing_enable({"use_reentrant": False})
    layer, model, seen = model.model.layers[0], wrap(model), []
    inputs = padded(("left", "right")[rank])
    if rank:
        with layer.register_forward_pre_hook(lambda _, args: seen.append(args[0].shape)):
            model(**{**inputs, "attention_mask": None}).loss.backward()
        assert set(seen) == {(3, 14, 64)}
    else:
        model(**inputs).loss.backward()
    model(**inputs).loss.backward()
    del inputs["labels"]
    model(**inputs).logits[inputs["attention_mask"].bool()].square().mean().backward()
    return [p.grad.full_tensor() if hasattr(p.grad, "full_tensor") else p.grad for p in model.parameters()]


def _rank(rank, store):
    distributed.init_process_group("gloo", f"file://{store}", timedelta(seconds=60), 2, rank)
    rocm_accel.disable()
    stock = _steps(DistributedDataParallel, rank)
    enable()
    for wrap in WRAPPERS:
        routes = Routes()
        ours = _steps(wrap, rank)
        assert routes.calls("unpad") == ({"packed": 3}, {"packed": 2, "host": 1})[rank], routes.reasons(
            "unpad"
        )
        assert_near(ours, stock, 5e-5)
    distributed.destroy_process_group()


@pytest.mark.skipif(torch.cuda.is_available(), reason="it forks")
@needs_fsdp_on_cpu
def test_two_ranks(tmp_path):
    build("llama")
    torch.multiprocessing.start_processes(_rank, (tmp_path / "store",), nprocs=2, start_method="fork")

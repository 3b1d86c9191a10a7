"""Two gloo ranks get the gradients of one stock process, with the loss fused."""

import functools
from datetime import timedelta

import pytest
import torch
from torch import distributed
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import rocm_accel
from tests.adapters.transformers.loss.support import enable, labelled, tiny, watch_products
from tests.adapters.transformers.loss.test_peft_heads import adapted
from tests.support import Routes, assert_near, needs_fsdp_on_cpu


def _fsdp(units, model, **options):
    options["mesh"] = distributed.init_device_mesh("cpu", (2,))
    for unit in (model.model.layers[0], *units(model), model):
        fully_shard(unit, reshard_after_forward=True, **options)
    return model


WRAPPERS = {
    "DDP": DistributedDataParallel,
    "DDP as Trainer makes it": functools.partial(DistributedDataParallel, find_unused_parameters=True),
    "DDP with a static graph": functools.partial(DistributedDataParallel, static_graph=True),
    "FSDP2, the head in the root": functools.partial(_fsdp, lambda model: []),
    "FSDP2, the head by itself": functools.partial(_fsdp, lambda model: [model.lm_head]),
    "FSDP2 as accelerate makes it": functools.partial(
        _fsdp, lambda model: [[model.model.norm, model.lm_head]]
    ),
    "FSDP2, casting its outputs": functools.partial(
        _fsdp, lambda model: [], mp_policy=MixedPrecisionPolicy(output_dtype=torch.float32)
    ),
}


def _steps(model, rows, uses_logits):
    """The output of the last step, and the gradients of all."""
    inputs = {name: x[rows] for name, x in labelled().items()}
    for _ in range(2):
        outputs = model(**inputs, num_items_in_batch=10 * len(rows))
        extra = outputs.logits.square().mean() if uses_logits else 0
        (outputs.loss + extra).backward()
    gradients = [
        p.grad.full_tensor() if hasattr(p.grad, "full_tensor") else p.grad
        for p in model.parameters()
        if p.requires_grad
    ]
    return outputs, gradients


def _rank(rank, store):
    distributed.init_process_group("gloo", f"file://{store}", timedelta(seconds=60), 2, rank)
    products, routes = watch_products(pytest.MonkeyPatch()), Routes()
    for uses_logits in (False, True):
        rocm_accel.disable()
        stock_output, stock = _steps(tiny(), [0, 1], uses_logits)
        enable()
        for name, wrap in WRAPPERS.items():
            print(name, uses_logits)
            products.clear(), routes.reset()
            output, ours = _steps(wrap(tiny()), [rank], uses_logits)
            assert routes.calls("loss")["torch"] == 2
            assert len(products) == 2 * uses_logits
            assert type(output.logits) is torch.Tensor
            assert_near(
                [output.logits[0].detach(), *ours], [stock_output.logits[rank].detach(), *stock], 1e-5
            )
    for head in ("LoRA", "a copy"):
        rocm_accel.disable()
        _, stock = _steps(adapted(head).get_base_model(), [0, 1], False)
        enable(lora="torch")
        for name in ("DDP", "FSDP2, the head in the root", "FSDP2 as accelerate makes it"):
            routes.reset()
            assert_near(_steps(WRAPPERS[name](adapted(head).get_base_model()), [rank], False)[1], stock, 1e-5)
            assert routes.calls("loss") == {"torch": 2}, routes.reasons("loss")
    distributed.destroy_process_group()


@pytest.mark.skipif(torch.cuda.is_available(), reason="it forks")
@needs_fsdp_on_cpu
def test_two_ranks(tmp_path):
    tiny()
    torch.multiprocessing.start_processes(_rank, (tmp_path / "store",), nprocs=2, start_method="fork")

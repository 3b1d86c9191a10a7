import copy
import gc
import pickle
import weakref
from datetime import timedelta

import pytest
import torch
from torch import distributed
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import rocm_accel
from rocm_accel.libraries import host_memory
from tests.adapters.transformers.low_memory.support import checkpointed, compare, enable, step
from tests.adapters.transformers.models import batch, build
from tests.support import Routes, assert_near, needs_gpu

#: The input of one layer fills this many pages.
PAGES = 3


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("model_type", ["llama", "gemma3_text", "phi3"])
def test_the_results_are_stock_s(device, pages, model_type, is_reentrant):
    model = checkpointed(model_type, device, is_reentrant)
    calls = compare(lambda: step(model)).calls("low_memory")
    assert calls["offloaded"] == 2
    assert calls.keys() == {"offloaded", "tiled"}


def test_the_inputs_leave_the_device_and_come_back_for_each_backward_pass(device, pages):
    model, inputs = checkpointed(device=device, num_hidden_layers=4), []
    for layer in model.model.layers:
        layer.register_forward_pre_hook(
            lambda _, args: inputs.append(StorageWeakRef(args[0].untyped_storage()))
        )

    def work():
        inputs.clear()
        loss = model(**batch("plain", device), use_cache=False).logits.square().mean()
        alive.append([not x.expired() for x in inputs[1:]])
        weights = list(model.parameters())
        return [*torch.autograd.grad(loss, weights, retain_graph=True), *torch.autograd.grad(loss, weights)]

    alive = []
    compare(work)
    assert alive == [[True, True, True], [False, False, True]]


def test_pages_are_reused_and_released(device, pages):
    enable()
    model = checkpointed(device=device)
    for _ in range(3):
        step(model)
        model(**batch("plain", device), use_cache=False)
    assert len(pages) == 2 * PAGES
    enable(low_memory=False)
    assert not any(page() for page in pages)
    enable()
    step(model)
    gone = weakref.ref(model)
    del model
    gc.collect()
    assert not gone()
    assert not any(page() for page in pages)


def test_what_does_not_fit_in_the_budget_stays(device, pages, monkeypatch):
    monkeypatch.setattr(host_memory, "budget", lambda: (PAGES + 1) * host_memory.PAGE_BYTES)
    routes = compare(lambda: step(checkpointed(device=device)))
    assert (routes.calls("low_memory")["offloaded"], len(pages)) == (1, PAGES)
    assert "this process may pin only" in routes.reasons("low_memory")


def test_the_ranks_of_a_machine_share_the_budget(monkeypatch, tmp_path):
    (limit := tmp_path / "memory.max").write_text(f"{2**20}\n")
    (unlimited := tmp_path / "other").write_text("max\n")
    monkeypatch.setattr(host_memory, "_CONTAINER_LIMITS", (limit, unlimited, tmp_path / "absent"))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    assert host_memory.budget() == 2**16


def test_where_nothing_can_be_pinned_the_rest_is_done(device, pages, monkeypatch):
    def fail():
        raise RuntimeError("HIP error: out of memory")

    monkeypatch.setattr(host_memory, "pin_page", fail)
    routes = compare(lambda: step(checkpointed(device=device)))
    assert routes.backends("low_memory") == {"host", "tiled"}
    assert "would not pin" in routes.reasons("low_memory")


def test_where_the_memory_is_the_host_s_own_the_rest_is_done(monkeypatch):
    routes = compare(lambda: step(checkpointed()))
    assert routes.backends("low_memory") == {"host", "tiled"}
    assert "the host's own" in routes.reasons("low_memory")
    monkeypatch.setattr(torch.version, "hip", "7.0")
    for name, is_shared in (("gfx1151:xnack-", True), ("gfx1100", False)):
        gpu = type("Properties", (), {"gcnArchName": name, "is_integrated": 0})
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device, gpu=gpu: gpu)
        assert host_memory.shares_host_memory(torch.device("cuda")) is is_shared


def test_somebody_else_s_hooks_keep_their_tensors(device, pages):
    model = checkpointed(device=device)

    def work():
        with torch.autograd.graph.save_on_cpu():
            return step(model)

    assert "others are in force" in compare(work).reasons("low_memory")
    assert not pages


def test_a_checkpoint_that_offloads_by_itself_is_reported(device, pages):
    def offloading(*args):
        with torch.autograd.graph.save_on_cpu():
            return torch.utils.checkpoint.checkpoint(*args, use_reentrant=False)

    model = checkpointed(device=device)
    for layer in model.model.layers:
        layer._gradient_checkpointing_func = offloading
    assert "in its own way" in compare(lambda: step(model)).reasons("low_memory")
    assert not pages


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_where_hooks_are_disabled_none_is_added(pages, is_checkpointed):
    model = checkpointed(is_reentrant=True) if is_checkpointed else build("llama")

    def work():
        with torch.autograd.graph.disable_saved_tensors_hooks("none is allowed"):
            return step(model)

    assert compare(work).backends("low_memory") <= {"host", "tiled"}
    assert not pages


def test_an_edited_input_raises_as_in_stock(device, pages):
    model, inputs = checkpointed(device=device), []
    model.model.layers[1].register_forward_pre_hook(lambda _, args: inputs.append(args[0]))
    for switch in (rocm_accel.disable, enable):
        switch()
        logits = model(**batch("plain", device), use_cache=False).logits
        inputs[-1].detach().add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            logits.sum().backward()


def test_it_may_be_switched_off_before_the_backward_pass(device, pages):
    model = checkpointed(device=device)

    def work():
        logits = model(**batch("plain", device), use_cache=False).logits
        rocm_accel.disable()
        return torch.autograd.grad(logits.square().mean(), list(model.parameters()))

    assert compare(work).calls("low_memory")["offloaded"] == 2


def test_a_model_holds_nothing_of_ours(pages):
    enable()
    layer = checkpointed().model.layers[0]
    layer._gradient_checkpointing_func = layer._gradient_checkpointing_func
    assert b"rocm_accel" not in pickle.dumps(copy.deepcopy(layer))
    assert not hasattr(build("llama").model.layers[0], "_gradient_checkpointing_func")
    rocm_accel.disable()
    assert layer._gradient_checkpointing_func.func is checkpoint


def test_a_compiled_model_has_no_graph_break(pages):
    model = checkpointed()
    for layer in model.model.layers:
        # The kernels package keeps the compiler from tracing attention inside a checkpoint.
        layer.self_attn.forward = lambda hidden_states, **_: (hidden_states, None)
        layer.compile(fullgraph=True, backend="aot_eager")
    assert compare(lambda: step(model)).backends("low_memory") <= {"host", "offloaded"}


@needs_gpu
def test_copies_that_lag_or_run_ahead_change_nothing(device, pages, monkeypatch):
    monkeypatch.setattr(host_memory, "PAGE_BYTES", 2**20)
    enable()
    pool = host_memory.Pool(device)
    for slow in (pool.stream, torch.cuda.current_stream()) * 2:
        parked = []
        for number in range(6):
            with torch.cuda.stream(slow):
                torch.cuda._sleep(20_000_000)
            parked.append(host_memory.Parked(pool, torch.full((2**20 + 3,), number, device=device)))
            parked[-1].evict()
            torch.full((2**20 + 3,), -1, device=device)
        found = []
        while parked:
            with torch.cuda.stream(slow):
                torch.cuda._sleep(20_000_000)
            fetched = parked.pop().fetch()
            if parked:
                parked[-1].prefetch()
            found.append(torch.stack(fetched.aminmax()))
            del fetched
        assert torch.stack(found).tolist() == [[number] * 2 for number in range(6)][::-1]


def _sharded(model):
    for unit in (*model.model.layers, model):
        fully_shard(unit, mesh=distributed.init_device_mesh("cpu", (2,)))
    return model


def _sharded_as_accelerate_does(model):
    model.gradient_checkpointing_disable()
    model.model.layers = torch.nn.ModuleList(map(checkpoint_wrapper, model.model.layers))
    return _sharded(model)


def _gradients(model, form):
    for _ in range(2):
        model(**batch(form), use_cache=False).logits.square().mean().backward()
    return [x.grad.full_tensor() if hasattr(x.grad, "full_tensor") else x.grad for x in model.parameters()]


def _compare_gradients(wrap, make, form):
    """Stock is wrapped too, because FSDP2 on gloo sums the ranks' gradients in torch 2.6."""
    rocm_accel.disable()
    stock = _gradients(wrap(make()), form)
    enable()
    routes = Routes()
    assert_near(_gradients(wrap(make()), form), stock, 2e-5)
    return routes


def _rank(rank, store):
    distributed.init_process_group("gloo", f"file://{store}", timedelta(seconds=60), 2, rank)
    form = ["plain", "right"][rank]
    for wrap in (DistributedDataParallel, _sharded, _sharded_as_accelerate_does):
        routes = _compare_gradients(wrap, checkpointed, form)
        assert routes.backends("low_memory") == {"offloaded", "tiled"}, routes.reasons("low_memory")
    # With no checkpoint, torch 2.6's own FSDP2 raises on a CPU.
    for wrap in (DistributedDataParallel, *[_sharded] * (torch.__version__ >= "2.7")):
        routes = _compare_gradients(wrap, lambda: build("llama"), form)
        assert routes.calls("low_memory")["recomputed"] == 4
    distributed.destroy_process_group()


@pytest.mark.skipif(torch.cuda.is_available(), reason="it forks")
def test_two_ranks(tmp_path, pages):
    checkpointed()
    torch.multiprocessing.start_processes(_rank, (tmp_path / "store",), nprocs=2, start_method="fork")

"""Lengths that never repeat leave nothing behind, and more sequences cost no more launches."""

import functools
import gc
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import rocm_accel
from rocm_accel import registry
from rocm_accel.libraries import triton_runtime
from rocm_accel.ops.attention import lse_only
from rocm_accel.ops.attention.call import CAUSAL, AttentionCall
from rocm_accel.ops.attention.pieces import aligned_span
from rocm_accel.ops.attention.schedules import dense_schedule
from rocm_accel.system.bounded_cache import BoundedCache
from tests.adapters.transformers.models import build
from tests.doubles.aiter_machine import modules as aiter_modules
from tests.support import ATTENTION, needs_gpu

#: Enough calls to meet every kind, and to fill the caches once their limits are lowered.
WARM_UP = 16
CALLS = 48
_CONTAINERS = (dict, list, set, tuple, type(functools.cache(len)))
SMALL_CACHE = 8


@pytest.fixture(autouse=True)
def _small_caches(monkeypatch):
    keep = BoundedCache.keep

    def keep_few(cache, key, value):
        if len(cache) >= SMALL_CACHE:
            cache.clear()
        return keep(cache, key, value)

    monkeypatch.setattr(BoundedCache, "keep", keep_few)


def entries_kept():
    """In all the containers and caches that the library's modules reach through its own objects."""
    modules = [module for name, module in sys.modules.items() if name.startswith("rocm_accel")]
    pending = [value for module in modules for name, value in vars(module).items() if name[:2] != "__"]
    seen = {}
    while pending:
        item = pending.pop()
        is_ours = str(type(item).__module__).startswith("rocm_accel")
        if id(item) not in seen and (is_ours or isinstance(item, _CONTAINERS)):
            seen[id(item)] = item
            pending += gc.get_referents(item)
    return sum(len(item) for item in seen.values() if isinstance(item, dict | list | set))


def tensors_alive():
    return sum(issubclass(type(item), torch.Tensor) for item in gc.get_objects())


def blocks_allocated():
    gc.collect()
    # It holds on to the names that torch's C++ looks up, until it is full.
    (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
    return sys.getallocatedblocks()


def assert_no_growth(call):
    """With the collector off, since a GPU's memory must not wait for it."""
    # Frozen objects are left out of ``get_objects``, which keeps it quick.
    gc.freeze()
    gc.disable()
    try:
        for number in range(3, 3 + WARM_UP):
            call(number)
        entries, tensors, blocks = entries_kept(), tensors_alive(), blocks_allocated()
        for number in range(3 + WARM_UP, 3 + WARM_UP + CALLS):
            call(number)
        assert entries_kept() <= entries
        assert tensors_alive() <= tensors
        assert blocks_allocated() - blocks < CALLS
    finally:
        gc.enable()


def test_a_model_on_padded_and_packed_batches(device, routes, enable, monkeypatch):
    model = build("mistral", device, num_hidden_layers=1, sliding_window=2)

    def step(length):
        tokens = torch.ones(2, length + 3, dtype=torch.long, device=device)
        positions = torch.arange(length + 3, device=device).expand(2, -1)
        mask = positions < tokens.new_tensor([[length], [length + 3]])
        for inputs in ({"attention_mask": mask}, {"position_ids": positions % length}):
            model(tokens, **inputs, use_cache=False).logits.sum().backward()

    enable(rope="torch")
    assert_no_growth(step)
    assert routes.calls("attention") == {ATTENTION: 2 * (WARM_UP + CALLS)}


@pytest.mark.parametrize(("name", "version"), [("torch", None), ("aotriton", "2.13"), ("aiter", "0.1.20")])
def test_packed_attention(device_of, routes, name, version):
    device = device_of("attention", name, version)

    def step(length):
        x = torch.ones(length + 5, 1, 8, device=device, dtype=torch.float16, requires_grad=True)
        bounds = torch.tensor([0, 5, length + 5])
        rocm_accel.attention(x, x, x, window=(length - 2, 0), cu_seqlens_q=bounds).sum().backward()
        # Whatever the doubles log.
        aiter_modules.calls.clear()

    assert_no_growth(step)
    assert routes.calls("attention") == {name: WARM_UP + CALLS}


def test_our_kernel_s_launchers(device, routes, fresh_backends, monkeypatch):
    def step(length):
        rocm_accel.rope(
            torch.ones(1, length, 1, 2, device=device), angles=torch.ones(length, 2, device=device)
        )

    assert_no_growth(step)
    assert routes.calls("rope") == {"triton": WARM_UP + CALLS}


def test_the_random_states_kept_for_a_host_s_own_backward(monkeypatch):
    monkeypatch.setattr(lse_only, "_idle_states", BoundedCache())

    def step(length):
        x = torch.ones(1, length, 1, 8)
        plan = dense_schedule(aligned_span(range(length), range(length), False), CAUSAL)
        lse_only.forward(registry.backend("attention", "torch"), plan, AttentionCall(x, x, x, 1.0), None)

    assert_no_growth(step)
    assert 0 < len(lse_only._idle_states) <= SMALL_CACHE


class Ops(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen.append(op)
        return op(*args, **(kwargs or {}))


def test_packed_rope_does_the_same_work_for_any_number_of_sequences(device, routes):
    x, angles = torch.randn(128, 1, 2, device=device), torch.randn(128, 2, device=device)

    def ops(sequences):
        bounds = torch.arange(0, 129, 128 // sequences, device=device)
        with Ops() as mode:
            rocm_accel.rope(x, angles=angles, layout="thd", cu_seqlens=bounds)
        return mode.seen

    assert ops(2) == ops(64)
    assert torch.ops.aten._local_scalar_dense.default not in ops(64)
    assert routes.calls("rope") == {"triton": 3}


@needs_gpu
def test_a_hundred_thousand_calls(routes):
    from rocm_accel.ops.rope.backends.triton_kernel import rope_kernel

    tokens = torch.randn(6000, 4, 64, dtype=torch.bfloat16, device="cuda")
    angles = torch.randn(6000, 64, device="cuda")

    def state_after(numbers):
        for number in numbers:
            first, length = 2 + number % 499, 600 + number % 5003
            x = rocm_accel.rope(tokens[:length], angles=angles, layout="thd")
            rocm_accel.attention(x, x, x, causal=True, cu_seqlens_q=torch.tensor([0, first, length]))
        kernels = sum(len(cache[0]) for cache in rope_kernel.device_caches.values())
        return kernels, torch.cuda.memory_reserved(), blocks_allocated()

    kernels, reserved, blocks = state_after(range(10_006))
    later = state_after(range(10_006, 60_006))
    assert later[:2] == (kernels, reserved)
    # The launchers' cache fills and empties, and may be caught at any point of that.
    assert later[2] - blocks < 100 * triton_runtime._launchers._most
    assert "host" not in routes.backends("rope") | routes.backends("attention")

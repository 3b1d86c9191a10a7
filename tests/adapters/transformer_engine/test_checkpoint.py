"""Transformer Engine's own checkpoints recompute with the settings of their forward."""

import pytest
import torch
from transformer_engine.pytorch import distributed

import rocm_accel
from rocm_accel.routing import router


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("enabled_first", [False, True])
def test_a_switch_before_the_backward(device, monkeypatch, reentrant, enabled_first):
    if device.type == "cpu":
        monkeypatch.setattr(distributed, "_get_cuda_rng_state", lambda **_: None)
        monkeypatch.setattr(distributed, "_set_cuda_rng_state", lambda *_, **__: None)
    seen, switches = [], [rocm_accel.disable, lambda: rocm_accel.enable(anywhere=True)]

    def layer(x):
        seen.append(router.settings().anywhere)
        return x.sin()

    switches[enabled_first]()
    out = distributed.checkpoint(
        layer, torch.ones(1, device=device, requires_grad=True), use_reentrant=reentrant
    )
    switches[not enabled_first]()
    out.backward()
    assert seen == [enabled_first] * 2
    assert router.settings().anywhere is not enabled_first

"""The example script, on kernels that refuse what ROCm's fork refuses."""

import runpy

import pytest
import torch

from tests.support import ATTENTION, ROOT

STEPS = 6


def test_it_learns_as_with_stock_te(device, routes, fork, monkeypatch):
    main = runpy.run_path(ROOT / "examples/train_with_transformer_engine.py")["main"]
    arguments = ["--steps", str(STEPS), "--length", "16"]
    ours = main(arguments)
    monkeypatch.setenv("ROCM_ACCEL", "0")
    stock = main(arguments)
    assert stock[-1] < 0.8 * stock[0]
    assert ours == pytest.approx(stock, rel=torch.finfo(torch.bfloat16).eps)
    # Triton's interpreter has no working bf16.
    assert routes.calls("rope") == {"triton" if device.type == "cuda" else "torch": 2 * STEPS}
    assert routes.calls("attention") == {ATTENTION: STEPS}

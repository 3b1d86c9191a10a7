"""Each of torch's private names that we use exists, and losing one harms no model."""

import pytest
import torch

from rocm_accel.system import torch_internals
from tests.support import run_python

ONLY_IN_GPU_BUILDS = ("current_raw_stream", "current_device")


@pytest.mark.parametrize("name", torch_internals.NAMES)
def test_it_exists(name):
    if name in ONLY_IN_GPU_BUILDS and not (torch.version.cuda or torch.version.hip):
        pytest.skip("a CPU build of torch has no such name")
    assert torch_internals.find(name) is not None


def test_losing_any_one_leaves_a_model_right_and_says_so():
    """Each name is lost in a fork of one process, which has imported the model but nothing of ours."""
    result = run_python("""
        import os, torch, traceback
        from transformers import LlamaConfig, LlamaForCausalLM
        import rocm_accel
        from rocm_accel.system import torch_internals

        sizes = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
        model = LlamaForCausalLM(LlamaConfig(vocab_size=32, **sizes))
        tokens, mask = torch.randint(32, (2, 6)), torch.tensor([[1] * 6, [0, 0, 1, 1, 1, 1]])

        def step():
            model.zero_grad()
            out = model(tokens, attention_mask=mask, labels=tokens)
            out.loss.backward()
            return out.logits, model.model.embed_tokens.weight.grad

        def lose(name):
            feature = torch_internals.NAMES[name][1]
            torch_internals.NAMES[name] = ("torch:moved", feature)
            rocm_accel.enable(anywhere=True)
            torch.testing.assert_close(step(), stock, atol=1e-5, rtol=1e-4)
            report = rocm_accel.report().to_dict()
            routed = {route["op"] for route in report["routes"] if route["backend"] != "host"}
            if routed < {"rope", "attention"} or "attention" not in routed:
                assert any(feature in note for note in report["notes"]), report
            print(name, *sorted(routed), flush=True)

        stock = step()
        for name in torch_internals.NAMES:
            if not os.fork():
                try:
                    lose(name)
                except BaseException:
                    traceback.print_exc()
                os._exit(0)
            os.wait()
    """)
    routed = {name: set(ops) for name, *ops in map(str.split, result.stdout.splitlines())}
    assert routed.keys() == torch_internals.NAMES.keys(), result.stderr
    assert routed["is_jit_tracing"] == set()
    assert routed["native_sdpa"] == routed["gpu_sleep"] - {"attention"}
    assert routed["comptime"] == routed["gpu_sleep"] >= {"rope", "attention"}

"""A user who is not root builds AITER's modules and then trains, with every process a real one."""

import pytest

from rocm_accel import registry
from tests.doubles.aiter_machine import REAL, Machine
from tests.support import run_python

JOB = """
    import warnings, torch, rocm_accel
    from rocm_accel.adapters.transformers.attention import break_even
    from tests.adapters.transformers.models import build
    from tests.support import Routes, assert_as_accurate

    warnings.filterwarnings("error", "rocm_accel")
    # An NVIDIA build of torch would look for its hidden GPU. ROCm has no cuDNN.
    torch.backends.cuda.can_use_cudnn_attention = lambda params: False
    # A mask is otherwise left to the host below millions of entries, which take a CPU too long.
    break_even._LEAST_KEYS = break_even._LEAST_KEYS_TO_WAIT = break_even._LEAST_ENTRIES_TO_WAIT = 0
    tokens = torch.randint(1, 64, (2, 160))
    positions = torch.cat((torch.arange(140), torch.arange(20))).expand(2, -1)
    batches = {
        "plain": {},
        "padded": {"attention_mask": (torch.arange(160) < torch.tensor([[160], [150]])).long()},
        "packed": {"position_ids": positions},
    }

    def train(dtype, batch):
        sizes = {"head_dim": 128, "num_attention_heads": 8, "initializer_range": 0.05}
        model = build("llama", dtype=torch.bfloat16, **sizes).to(dtype)
        out = model(input_ids=tokens, labels=tokens, use_cache=False, **batch)
        out.loss.backward()
        return [out.logits.detach() + 0, *(parameter.grad for parameter in model.parameters())]

    stock = {name: [train(d, batches[name]) for d in (torch.bfloat16, torch.float64)] for name in batches}
    rocm_accel.enable()
    for name, batch in batches.items():
        routes = Routes()
        assert_as_accurate(train(torch.bfloat16, batch), *stock[name])
        assert routes.calls("rope") == routes.calls("attention") == {"aiter": 2}, rocm_accel.report()
"""


@pytest.mark.skipif(not (REAL / "aiter").is_dir(), reason="AITER_FOLDER does not name a real AITER")
def test_a_llama_trains_on_what_warmup_built_beside_a_read_only_aiter(tmp_path):
    machine = Machine.create(tmp_path, read_only=True)
    variables = {
        **machine.variables,
        **{"XDG_CACHE_HOME": str(tmp_path / "cache"), "CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "0"},
    }
    skipped = {*registry.OPS, "float16", "dropout", "deterministic"} - {"rope", "attention"}
    arguments = ["warmup", "--arch", "MI300X", *(f"--skip={what}" for what in skipped)]
    warmup = run_python(f"from rocm_accel.cli.main import main; assert not main({arguments})", **variables)
    assert f"Built in {machine.home}/.aiter/jit" in warmup.stdout
    built = machine.builds()

    run_python(JOB, **variables)
    assert (machine.builds(), list(machine.jit.glob("*.so"))) == (built, [])
    assert {"fmha_v3_fwd mode=5", "fmha_v3_varlen_bwd atomics=32"} <= set(machine.launches())

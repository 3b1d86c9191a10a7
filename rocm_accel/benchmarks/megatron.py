"""Megatron Core: its own RoPE with YaRN's scale, and training steps on Transformer Engine (TE)."""

from __future__ import annotations

import contextlib
import importlib
import os
import re
from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor, distributed

from rocm_accel.adapters.megatron import ROPE_MODULE
from rocm_accel.benchmarks.comparison import OURS, Cases, Comparison, Setup
from rocm_accel.benchmarks.rope import angles_of
from rocm_accel.measuring import session
from rocm_accel.measuring.timing import Contender, Work, relative_error
from rocm_accel.measuring.workloads.megatron import YARN_SCALE

_LENGTH, _ROWS = 4096, 2
_COMMON = {
    "num_layers": 4,
    "num_query_groups": 8,
    "gated_linear_unit": True,
    "activation_func": torch.nn.functional.silu,
    "normalization": "RMSNorm",
    "add_bias_linear": False,
    "apply_rope_fusion": True,
    "bias_activation_fusion": True,
    "attention_dropout": 0.0,
    "hidden_dropout": 0.0,
}
_LLAMA = {"hidden_size": 4096, "num_attention_heads": 32, "ffn_hidden_size": 14336}
_GPT_OSS = {
    **{"hidden_size": 2880, "num_attention_heads": 64, "kv_channels": 64, "ffn_hidden_size": 2880},
    **{"num_moe_experts": 32, "moe_router_topk": 4, "moe_token_dispatcher_type": "alltoall"},
    **{"moe_grouped_gemm": True, "moe_permute_fusion": True},
    **{"window_size": (128, 0), "window_attn_skip_freq": 2, "softmax_type": "learnable"},
}
#: Each model has its configuration, vocabulary and kind of positions.
_MODELS: dict[str, tuple[dict[str, Any], int, str]] = {
    "llama": (_LLAMA, 128256, "rope"),
    "gpt-oss": (_GPT_OSS, 201088, "yarn"),
}
_SMALL = {"num_layers": 2, "hidden_size": 512, "num_attention_heads": 8, "num_query_groups": 2}
_SMALL |= {"kv_channels": 64, "ffn_hidden_size": 256}
#: Megatron reads these from its configuration, which has no such fields.
YARN = {
    "yarn_rotary_scaling_factor": 32.0,
    "yarn_original_max_position_embeddings": 4096,
    "yarn_beta_fast": 32.0,
    "yarn_beta_slow": 1.0,
    "yarn_mscale": 1.0,
    "yarn_mscale_all_dim": 0.0,
    "yarn_correction_range_round_to_int": False,
}
#: The gradient of this weight has come through every rotation.
_CHECKED = r"layers\.0\.self_attention\.linear_qkv\.weight"


def cases(setup: Setup) -> Cases:
    if setup.has("megatron"):
        yield "megatron-rope-yarn", partial(_yarn, setup)
        for name in _MODELS if setup.has("transformer_engine") else ():
            yield f"megatron-{name}", partial(_training_step, setup, name)


def _yarn(setup: Setup) -> Comparison:
    """Both passes rotate the queries and keys of one layer of gpt-oss."""
    module, length = importlib.import_module(ROPE_MODULE), setup.length(_LENGTH)
    inputs, grads = ([setup.random(length, _ROWS, heads, 64) for heads in (64, 8)] for _ in range(2))
    freqs = angles_of(length, 64, setup.device)[:, None, None]
    config = SimpleNamespace(apply_rope_fusion=False, rotary_interleaved=False, multi_latent_attention=False)

    def work(dtype: torch.dtype) -> Work:
        leaves = [x.detach().to(dtype).requires_grad_() for x in inputs]
        given = [x.to(dtype) for x in grads]

        def both_passes() -> list[Tensor]:
            outs = [module.apply_rotary_pos_emb(x, freqs, config, mscale=YARN_SCALE) for x in leaves]
            return [*outs, *torch.autograd.grad(outs, leaves, given)]

        return both_passes

    contenders = [
        Contender("copy", lambda: lambda: [x.clone() for x in (*inputs, *grads)], checked=False),
        Contender("stock", partial(work, setup.dtype)),
        Contender(OURS, partial(work, setup.dtype), session.enabled),
    ]
    with contextlib.ExitStack() as stack:
        stack.enter_context(one_rank(setup.device))
        expected = [y.detach().float() for y in work(torch.float64)()]
        return Comparison(contenders, "kernel", expected, close=stack.pop_all().close)


@contextlib.contextmanager
def one_rank(device: torch.device) -> Iterator[None]:
    """Megatron needs its process groups even on one GPU. Its models also set TE's variables."""
    from megatron.core import parallel_state

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ))
        backend = "nccl" if device.type == "cuda" else "gloo"
        store = distributed.HashStore()  # type: ignore[attr-defined]
        distributed.init_process_group(backend, store=store, rank=0, world_size=1)
        stack.callback(distributed.destroy_process_group)
        stack.callback(parallel_state.destroy_model_parallel)
        parallel_state.initialize_model_parallel(1, 1, create_gloo_process_groups=False)
        yield


def gpt_on_te(setup: Setup, name: str) -> Any:
    """It has random weights, and needs ``one_rank`` around it."""
    from megatron.core import tensor_parallel
    from megatron.core.models.gpt import GPTModel, gpt_layer_specs
    from megatron.core.transformer import TransformerConfig

    sizes, vocabulary, positions = _MODELS[name]
    fields = _COMMON | sizes | (_SMALL if setup.small else {})
    config = TransformerConfig(**fields, bf16=setup.dtype == torch.bfloat16, params_dtype=setup.dtype)
    vars(config).update(YARN if positions == "yarn" else {})
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    spec = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(
        config.num_moe_experts, config.moe_grouped_gemm
    )
    model = GPTModel(
        config, spec, 1024 if setup.small else vocabulary, _LENGTH, position_embedding_type=positions
    )
    for path, weight in model.named_parameters():
        if path.endswith("softmax_offset"):
            # TE 2.12 leaves its sinks uninitialised.
            torch.nn.init.zeros_(weight)
    return model.to(setup.device, setup.dtype)


def _training_step(setup: Setup, name: str) -> Comparison:
    """Only RoPE is routed here, so the standard is the same step with its rotations in float64."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(one_rank(setup.device))
        model, length = gpt_on_te(setup, name), setup.length(_LENGTH)
        tokens = torch.randint(model.vocab_size, (_ROWS, length), device=setup.device)
        positions = torch.arange(length, device=setup.device).expand(_ROWS, -1)
        (checked,) = (weight for path, weight in model.named_parameters() if re.search(_CHECKED, path))

        def step() -> list[Tensor]:
            model.zero_grad()
            loss = model(tokens, positions, None, labels=tokens.roll(-1, 1)).mean()
            loss.backward()
            return [loss.detach(), checked.grad]

        def rotating_in(dtype: torch.dtype) -> list[Tensor]:
            unfused = importlib.import_module(ROPE_MODULE)._apply_rotary_pos_emb_bshd

            def rotate(t: Tensor, freqs: Tensor, mscale: float = 1.0, **_: Any) -> Tensor:
                return unfused(t.to(dtype), freqs, mscale=mscale).to(t.dtype)

            with mock.patch("megatron.core.transformer.attention.apply_rotary_pos_emb", rotate):
                return [result.cpu() for result in step()]

        exact = rotating_in(torch.float64)
        # TE's fused kernel may agree with the standard in every bit, and then shows nothing of rounding.
        rounding = relative_error(rotating_in(setup.dtype), exact)
        # Small calls would stay with TE.
        enabled = partial(session.enabled, rope="triton" if setup.small else None)
        contenders = [
            Contender("stock", lambda: step),
            Contender(OURS, lambda: step, enabled, allowed_error=rounding),
        ]
        return Comparison(contenders, "step", exact, rounds=6, close=stack.pop_all().close)

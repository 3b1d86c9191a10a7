"""Tiny models whose caches hold recurrent or convolution states."""

import importlib.util

import torch
import transformers

from rocm_accel.adapters.transformers.conv.wrappers import defines_convolution
from tests.adapters.transformers.models import HYBRIDS, VOCABULARY, build

OURS = "triton" if torch.cuda.is_available() else "torch"
_RUNS_FLA = torch.cuda.is_available() and importlib.util.find_spec("fla")
#: fla takes fp32 products in TF32, in chunks that begin with each document.
TOLERANCE = 1e-2 if _RUNS_FLA else 5e-5
if _RUNS_FLA:
    from fla.ops.gated_delta_rule import chunk_fwd
    from triton.language import constexpr

    # Its triangular solve asks for TF32 by name, whatever a test sets, and Triton forbids a later change.
    chunk_fwd.SOLVE_TRIL_DOT_PRECISION = constexpr("ieee")
_LAYERS = {"layer_types": ["linear_attention", "full_attention"]}
#: These heads are large enough for fla's kernels too.
_DELTA = {
    **{**_LAYERS, "head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 2},
    **{"linear_key_head_dim": 32, "linear_value_head_dim": 32},
}
_ROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8}
_QWEN3_5 = {**_DELTA, "linear_num_value_heads": 4, "rope_parameters": _ROPE}
SIZES = {
    "qwen3_5_text": _QWEN3_5,
    "qwen3_next": HYBRIDS["qwen3_next"] | _DELTA,
    "olmo_hybrid": _DELTA,
    "kimi_linear": {
        **{**_LAYERS, "mlp_layer_types": ["dense"] * 2, "num_key_value_heads": 4, "kv_lora_rank": 16},
        **{"qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16},
        **{"linear_head_dim": 32, "linear_num_heads": 2},
    },
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_multiple_of": 16},
    "bamba": {**_MAMBA, "attn_layer_indices": [1]},
    "falcon_h1": {**_MAMBA, "mamba_d_ssm": 128, "head_dim": 16},
    "granitemoehybrid": {**_MAMBA, **_LAYERS, "num_local_experts": 0, "shared_intermediate_size": 32},
    "nemotron_h": {
        **{"layers_block_type": ["linear_attention", "mlp", "full_attention"], "num_hidden_layers": 3},
        **{"mamba_num_heads": 8, "mamba_head_dim": 16, "ssm_state_size": 8, "n_groups": 1},
        **{"head_dim": 16, "chunk_size": 8},
    },
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "num_experts_per_tok": 1},
    "zamba": {"layers_block_type": ["linear_attention", "hybrid", "hybrid"], "num_hidden_layers": 3},
    "zamba2": {"layers_block_type": ["linear_attention", "hybrid"], "mamba_d_state": 8, "chunk_size": 8},
    "mamba": {},
    "falcon_mamba": {},
    "mamba2": HYBRIDS["mamba2"],
}
_EXPERTS = {"num_experts": 4, "moe_intermediate_size": 32}
MIXTURES = {
    "qwen3_5_moe_text": {
        **_QWEN3_5,
        **_EXPERTS,
        "num_experts_per_tok": 2,
        "shared_expert_intermediate_size": 32,
    },
    # Each layer has keys and states, and one has a window too.
    "zaya": {
        **{"layer_types": ["hybrid_sliding", "hybrid"], "sliding_window": 4, "head_dim": 16},
        **{**_EXPERTS, "router_hidden_size": 16},
    },
}


def has_functions():
    return defines_convolution(importlib.import_module("transformers.models.lfm2.modeling_lfm2"))


def hybrid(model_type, device, **changes):
    model = build(model_type, device, **(SIZES | MIXTURES)[model_type] | changes).eval()
    # With the default decay, a state is forgotten at once, and stock's own gradients are noisy in fp32.
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.data -= 3
    return model


def with_vision(device):
    """Qwen3.5's checkpoints load as this class. Token 1 stands for a patch, and 2 begins an image."""
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "patch_size": 2}
    config = transformers.Qwen3_5Config(
        text_config=hybrid("qwen3_5_text", "cpu").config.to_dict(),
        vision_config=vision | {"out_hidden_size": 64, "num_position_embeddings": 16},
        image_token_id=1,
        vision_start_token_id=2,
        video_token_id=VOCABULARY,
    )
    torch.manual_seed(0)
    return transformers.Qwen3_5ForConditionalGeneration(config).to(device).eval()

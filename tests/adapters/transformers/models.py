"""Tiny random models and the batches that they are tried on."""

import torch
import transformers
from packaging.version import Version

IS_V5 = Version(transformers.__version__).major >= 5
VOCABULARY, LENGTH, WINDOW = 64, 14, 4
_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
    # Large enough for attention to be far from uniform, so that a wrong position or mask shows.
    "initializer_range": 0.2,
}
_MIXED = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"], "head_dim": 16}
DECODERS = {
    "llama": {},
    "qwen3": {"head_dim": 32},
    "mistral": {"sliding_window": WINDOW},
    "gemma3_text": _MIXED,
    "phi3": {"partial_rotary_factor": 0.5},
    "deepseek_v3": {
        **{"num_key_value_heads": 4, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16},
        **{"kv_lora_rank": 16, "q_lora_rank": 16, "first_k_dense_replace": 2},
    },
    "gpt_oss": {**_MIXED, "num_local_experts": 2, "num_experts_per_tok": 2},
}
MIMO = {**_MIXED, "head_dim": 24, "v_head_dim": 16, "mlp_layer_types": ["dense"] * 2}
HYBRIDS = {
    "qwen3_next": {
        **{"layer_types": ["linear_attention", "full_attention"], "mlp_only_layers": [0, 1], "head_dim": 16},
        **{"linear_num_key_heads": 2, "linear_num_value_heads": 2},
        **{"linear_key_head_dim": 8, "linear_value_head_dim": 8},
    },
    "mamba2": {"num_hidden_layers": 1, "num_heads": 8, "head_dim": 16, "n_groups": 1, "chunk_size": 8},
}
# In 4.57 no encoder builds its mask through the registry, except Gemma 3's with an overlay of its own.
ENCODERS = {
    "modernbert": {
        "local_attention": WINDOW,
        "global_attn_every_n_layers": 2,
        "cls_token_id": 1,
        "sep_token_id": 2,
    },
    "bert": {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
}


def build(model_type, device="cpu", dtype=torch.float32, attn_implementation=None, **changes):
    """The same weights every time."""
    options = {**_COMMON, **{**DECODERS, **ENCODERS}.get(model_type, {}), **changes}
    config = transformers.AutoConfig.for_model(model_type, **options)
    auto = transformers.AutoModelForMaskedLM if model_type in ENCODERS else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    choice = {"attn_implementation": attn_implementation} if attn_implementation else {}
    return auto.from_config(config, **choice).to(device, dtype)


def batch(form, device="cpu"):
    tokens = torch.randint(1, VOCABULARY, (3, LENGTH), generator=torch.Generator().manual_seed(1))
    inputs, mask = {"input_ids": tokens}, torch.ones_like(tokens)
    if form == "packed":
        rows = ((5, 1, 8), (LENGTH,), (7, 7))
        inputs["position_ids"] = torch.stack([torch.cat([torch.arange(n) for n in row]) for row in rows])
    elif form != "plain":
        gaps = {
            "left": ((0, 3), (0, 11)),
            "right": ((12, 14), (2, 14)),
            "holes": ((3, 5), (6, 7)),
            "ones": (),
        }[form]
        for row, (start, stop) in enumerate(gaps):
            mask[row, start:stop] = 0
        inputs |= {"attention_mask": mask, "position_ids": (mask.cumsum(-1) - 1).clamp(min=0)}
    return {name: tensor.to(device) for name, tensor in inputs.items()}


def logits_and_gradients(model, inputs, **options):
    """At every position, padded ones too, for a random gradient."""
    model.zero_grad()
    cache = {} if model.config.model_type in ENCODERS else {"use_cache": False}
    logits = model(**inputs, **{**cache, **options}).logits
    logits.backward(torch.randn(logits.shape, generator=torch.Generator().manual_seed(2)).to(logits))
    return [logits.detach(), *(p.grad.clone() for p in model.parameters() if p.grad is not None)]


def generate(model, inputs, **options):
    inputs = {name: tensor for name, tensor in inputs.items() if name != "position_ids"}
    fixed = {"max_new_tokens": 6, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    result = model.eval().generate(**inputs, **{**fixed, "disable_compile": True, **options})
    return result.sequences, torch.stack(result.logits)


def without_mlps(model_type):
    model = build(model_type)
    for layer in model.model.layers:
        layer.mlp.forward = (lambda x: (x, None)) if model_type == "gpt_oss" else (lambda x: x)
    return model

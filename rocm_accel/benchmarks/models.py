"""The transformers models that the benchmarks run, with random weights."""

from __future__ import annotations

from typing import Any

import tokenizers
import transformers

from rocm_accel.benchmarks.comparison import Setup
from rocm_accel.measuring import session

#: The small models have this vocabulary.
VOCABULARY = 8192
#: A padded batch has rows of these lengths. Half of it is padding.
MIXED_LENGTHS = (2048, 1536, 1280, 1024, 768, 640, 512, 384)
_SIZES = (
    *("hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "vocab_size"),
)
#: Each has its type, the values of ``_SIZES``, and the rest of its config. The two mixtures keep 4 layers,
#: and Gemma 4 keeps 12.
_PUBLISHED: dict[str, tuple[str, tuple[int, ...], dict[str, Any]]] = {
    "llama-3.2-1b": ("llama", (2048, 8192, 16, 32, 8, 64, 128256), {"tie_word_embeddings": True}),
    "llama-3.1-8b": ("llama", (4096, 14336, 32, 32, 8, 128, 128256), {}),
    "gemma-3-1b": ("gemma3_text", (1152, 6912, 26, 4, 1, 256, 262144), {"sliding_window": 512}),
    "gemma-4": ("gemma4_text", (2560, 10240, 12, 8, 2, 256, 262144), {"final_logit_softcapping": 30.0}),
    "qwen3.5-2b": (
        "qwen3_5_text",
        (2048, 6144, 24, 8, 2, 256, 248320),
        {"linear_num_key_heads": 16, "linear_num_value_heads": 16, "tie_word_embeddings": True},
    ),
    "qwen3-30b-a3b": (
        "qwen3_moe",
        (2048, 6144, 4, 32, 4, 128, 151936),
        {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True},
    ),
    "gpt-oss-20b": (
        "gpt_oss",
        (2880, 2880, 4, 64, 8, 64, 201088),
        {"num_local_experts": 32, "num_experts_per_tok": 4},
    ),
}
#: At the small size, these need more than smaller numbers.
_WHEN_SMALL: dict[str, dict[str, Any]] = {
    "gemma-4": {"vocab_size_per_layer_input": 256},
    "qwen3.5-2b": {
        "layer_types": ["linear_attention", "full_attention"],
        **{"linear_key_head_dim": 32, "linear_value_head_dim": 32},
    },
}


def is_available(name: str) -> bool:
    return _PUBLISHED[name][0] in transformers.CONFIG_MAPPING


def published(setup: Setup, name: str) -> Any:
    model_type, sizes, options = _PUBLISHED[name]
    if setup.small:
        sizes = (64, 64, 2, 4, 2, 16, 256)
        options = {key: min(n, 8) if type(n) is int else n for key, n in options.items()}
        options |= _WHEN_SMALL.get(name, {})
    return _build(setup, model_type, sizes, **options)


def small(setup: Setup, model_type: str, sizes: tuple[int, ...], **options: int) -> Any:
    sizes = (128, 128, 2, 4, 2, 32) if setup.small else sizes
    return _build(setup, model_type, (*sizes, VOCABULARY), eos_token_id=None, **options)


def small_llama(setup: Setup) -> Any:
    return small(setup, "llama", (2048, 8192, 4, 32, 8, 64), max_position_embeddings=4096)


def tokenizer() -> Any:
    """Trainers and loaders ask for one, though the batches are random tokens."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"pad": 0, "a": 1, "end": 2, "b": 3}, "a"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="pad", eos_token="end")


def _build(setup: Setup, model_type: str, sizes: tuple[int, ...], **options: Any) -> Any:
    config = transformers.AutoConfig.for_model(model_type, **dict(zip(_SIZES, sizes, strict=True)), **options)
    # The model is built while enabled, as in a user's script. Once disabled it is stock in every way.
    with setup.device, session.enabled():
        return transformers.AutoModelForCausalLM.from_config(config, dtype=setup.dtype).train()

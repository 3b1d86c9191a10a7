"""What the demo runs: a model, its documents and prompts, and the two ways to train it."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers

from rocm_accel.cli.errors import UsageError
from rocm_accel.measuring import session
from rocm_accel.system.errors import summary

_RANK = 16
_COUNTS_UP_TO = 128
_SENTENCES = (
    "The harbour was quiet before dawn, and the fishing boats waited for the tide to turn.",
    "To bake bread you need flour, water, salt and yeast, and more patience than anything else.",
    "A prime number has exactly two divisors: one, and the number itself.",
)


class Recipe(NamedTuple):
    optimizer: Callable[[Any], torch.optim.Optimizer]
    steps: int


class Job(NamedTuple):
    title: str
    load: Callable[[], Any]
    full: Recipe
    lora: Recipe
    documents: list[list[int]]
    prompts: list[list[int]]
    new_tokens: int = 24


class NoAdapters(Exception):
    """The message says why LoRA cannot be shown. The rest of the demo needs no PEFT."""


def with_adapters(load: Callable[[], Any]) -> Any:
    if importlib.util.find_spec("peft") is None:
        raise NoAdapters("it needs PEFT: pip install peft")
    try:
        from peft import LoraConfig, get_peft_model
    except Exception as error:
        raise NoAdapters(f"PEFT cannot be imported ({summary(error)}): pip install --upgrade peft") from None
    model = load()
    try:
        return get_peft_model(model, LoraConfig(r=_RANK, lora_alpha=_RANK, target_modules="all-linear"))
    except ValueError as error:
        raise NoAdapters(f"PEFT refuses this model ({summary(error)})") from None


def toy(device: torch.device) -> Job:
    """The Llama learns to count, so that its generated tokens are not ties."""
    if device.type == "cuda":
        width, layers, vocabulary, lengths = 1024, 8, 32000, [768, 256, 1280, 512] * 3
    else:
        width, layers, vocabulary, lengths = 128, 2, 1024, [96, 40, 184] * 3
    config = transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=(4 if device.type == "cuda" else 2) * width,
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
        num_key_value_heads=max(width // 256, 1),
        eos_token_id=None,
    )

    def counting(start: int, length: int) -> list[int]:
        return [(start + step) % _COUNTS_UP_TO for step in range(length)]

    return Job(
        f"A random Llama of {layers} layers and width {width}",
        lambda: transformers.LlamaForCausalLM(config).to(session.best_dtype(device)),
        Recipe(partial(torch.optim.AdamW, lr=0.2 / width), 40 if device.type == "cuda" else 20),
        Recipe(partial(torch.optim.AdamW, lr=0.4 / width), 8),
        [counting(17 * number, length) for number, length in enumerate(lengths)],
        [counting(5, 12), counting(60, 7)],
    )


def checkpoint(name: str, device: torch.device) -> Job:
    def load(loader: Any, **options: Any) -> Any:
        try:
            return loader.from_pretrained(name, trust_remote_code=False, **options)
        except Exception as error:
            raise UsageError(f"cannot load {name!r}: {str(error).strip().splitlines()[0]}") from None

    load(transformers.AutoConfig)
    tokenizer = load(transformers.AutoTokenizer)
    sentences = [tokenizer(sentence)["input_ids"] for sentence in _SENTENCES]
    # A GPU needs this many tokens to gain from dropping the mask.
    repeats = 32 if device.type == "cuda" else 1
    return Job(
        name,
        lambda: load(transformers.AutoModelForCausalLM, dtype=session.best_dtype(device)),
        Recipe(partial(torch.optim.SGD, lr=1e-4), 4),
        # New adapters start at zero. SGD would hardly move them, and wrong gradients would pass the check.
        Recipe(partial(torch.optim.AdamW, lr=5e-4), 3),
        [sentence * repeats for sentence in sentences] * 4,
        [sentence[: 9 - 2 * number] for number, sentence in enumerate(sentences)],
    )

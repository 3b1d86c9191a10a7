"""Training steps of published models with random weights: stock, Liger and ours."""

from __future__ import annotations

import contextlib
import copy
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from rocm_accel import registry
from rocm_accel.benchmarks.peers import OURS, is_installed
from rocm_accel.measuring import session
from rocm_accel.measuring.comparison import Comparison, Contender, Setup, Work
from rocm_accel.registry import HOST_BACKEND

_IGNORED = -100
_PLAIN_LENGTHS = (2048,) * 4
_MIXED_LENGTHS = (2048, 1536, 1280, 1024, 768, 640, 512, 384)
_SIZES = (
    *("hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "vocab_size"),
)
_TINY = (64, 64, 2, 4, 2, 16, 256)
#: The model type, the values of ``_SIZES``, and the rest of the config. The two mixtures keep 4 layers.
_MODELS: dict[str, tuple[str, tuple[int, ...], dict[str, Any]]] = {
    "llama-3.2-1b": ("llama", (2048, 8192, 16, 32, 8, 64, 128256), {"tie_word_embeddings": True}),
    "gemma-3-1b": ("gemma3_text", (1152, 6912, 26, 4, 1, 256, 262144), {"sliding_window": 512}),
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
_BATCHES = {
    "llama-3.2-1b": ("plain", "padded", "packed"),
    "gemma-3-1b": ("plain", "padded"),
    "qwen3-30b-a3b": ("plain", "padded"),
    "gpt-oss-20b": ("plain",),
}
#: A document's tokens and labels.
Document = tuple[Tensor, Tensor]


def build(setup: Setup, name: str) -> Any:
    import transformers

    model_type, sizes, options = _MODELS[name]
    if setup.small:
        sizes, options = _TINY, {key: min(n, 8) if type(n) is int else n for key, n in options.items()}
    config = transformers.AutoConfig.for_model(model_type, **dict(zip(_SIZES, sizes, strict=True)), **options)
    # Built while enabled, as in a user's script. Once disabled it is a stock model in every way.
    with setup.device, session.enabled():
        return transformers.AutoModelForCausalLM.from_config(config, dtype=setup.dtype).train()


def documents(setup: Setup, form: str, vocabulary: int) -> list[Document]:
    """Outside the plain batch, the first half of each is a prompt, which has no labels."""
    found = []
    for length in map(setup.length, _PLAIN_LENGTHS if form == "plain" else _MIXED_LENGTHS):
        tokens = torch.randint(vocabulary, (length,), device=setup.device)
        prompt = torch.arange(length, device=setup.device) < (0 if form == "plain" else length // 2)
        found.append((tokens, tokens.masked_fill(prompt, _IGNORED)))
    return found


def batch_of(given: list[Document], form: str) -> dict[str, Tensor]:
    tokens, labels = map(list, zip(*given, strict=True))
    if form == "packed":
        positions = [torch.arange(len(x), device=x.device) for x in tokens]
        parts = {"input_ids": tokens, "labels": labels, "position_ids": positions}
        return {name: torch.cat(pieces)[None] for name, pieces in parts.items()}
    pad = functools.partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)
    batch = {"input_ids": pad(tokens), "labels": pad(labels, padding_value=_IGNORED)}
    return batch | ({"attention_mask": pad([*map(torch.ones_like, tokens)])} if form == "padded" else {})


def step(model: Any, batch: dict[str, Tensor]) -> Work:
    checked = _checked_weights(model)

    def work() -> list[Tensor]:
        model.zero_grad()
        loss = model(**batch, use_cache=False).loss
        loss.backward()
        return [loss.detach(), *(weight.grad for weight in checked)]

    return work


def _checked_weights(model: Any) -> list[Any]:
    """The first layer's gradient has come through every op of every layer."""
    return [model.model.layers[0].self_attn.v_proj.weight, model.model.norm.weight]


def _by_document(model: Any, given: list[Document], in_fp32: bool) -> list[Tensor]:
    """Stock's results from one document at a time, since the whole batch may not fit."""
    model = copy.deepcopy(model).requires_grad_(False)
    model = model.float() if in_fp32 else model
    checked = [weight.requires_grad_() for weight in _checked_weights(model)]
    count, total = sum(int((labels[1:] != _IGNORED).sum()) for _, labels in given), torch.zeros(())
    for tokens, labels in given:
        loss = model(tokens[None], labels=labels[None], num_items_in_batch=count, use_cache=False).loss
        loss.backward()
        total += loss.detach().cpu()
    return [total, *(weight.grad.cpu() for weight in checked)]


@contextlib.contextmanager
def _liger(model: Any, batch: dict[str, Tensor], on_our_attention: bool) -> Iterator[Work]:
    """Liger has no undo, so it gets a twin with the same weights, and its model's module is restored."""
    from liger_kernel.transformers import _apply_liger_kernel_to_instance

    twin = copy.deepcopy(model, {id(x): x for x in (*model.parameters(), *model.buffers())})
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(vars(sys.modules[type(model).__module__])))
        _apply_liger_kernel_to_instance(twin)
        if on_our_attention:
            stack.enter_context(
                session.enabled(**{op: HOST_BACKEND for op in registry.OPS if op != "attention"})
            )
        yield step(twin, batch)


def _comparison(setup: Setup, name: str, form: str) -> Comparison:
    model = build(setup, name)
    given = documents(setup, form, model.config.vocab_size)
    batch = batch_of(given, form)
    work = functools.partial(step, model, batch)
    contenders = [Contender.of("stock", work)]
    if is_installed("liger_kernel", setup):
        contenders.append(Contender("Liger", functools.partial(_liger, model, batch, False)))
        if form == "packed" or name == "gpt-oss-20b":
            contenders.append(
                Contender("Liger on our attention", functools.partial(_liger, model, batch, True))
            )
    contenders.append(Contender.of(OURS, work, session.enabled))
    if form == "padded":
        contenders.append(
            Contender.of(f"{OURS}, unpad", work, functools.partial(session.enabled, unpad=True))
        )
    exact = _by_document(model, given, in_fp32=True)
    rounding_error = session.relative_error(_by_document(model, given, in_fp32=False), exact)
    return Comparison(contenders, "step", exact, rounds=2, samples=3, rounding_error=rounding_error)


CASES: dict[str, Callable[[Setup], Comparison]] = {
    f"model-{name}-{form}": functools.partial(_comparison, name=name, form=form)
    for name, forms in _BATCHES.items()
    for form in forms
}

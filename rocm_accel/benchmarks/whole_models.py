"""Training steps of transformers' models, with random weights: stock, Liger and ours."""

from __future__ import annotations

import contextlib
import copy
import re
import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from rocm_accel import disable, enable, registry
from rocm_accel.benchmarks import models
from rocm_accel.benchmarks.comparison import OURS, Cases, Comparison, Setup
from rocm_accel.measuring import session
from rocm_accel.measuring.timing import Contender, Work, relative_error

_IGNORED = -100
#: The small Llama and gpt-oss have these batches.
_LENGTH, _ROWS, _DOCUMENTS = 4096, 4, 16
_PLAIN_LENGTHS = (2048,) * 4
_FORMS = {
    "llama-3.2-1b": ("plain", "padded", "packed"),
    "gemma-3-1b": ("plain", "padded"),
    "gemma-4": ("plain",),
    "qwen3.5-2b": ("plain", "padded"),
    "qwen3-30b-a3b": ("plain", "padded"),
    "gpt-oss-20b": ("plain",),
}
#: These name the weights whose gradients are checked. The first layer's has come through every op.
_PROJECTIONS = r"self_attn.*proj\.weight"
_FIRST_AND_LAST = r"(layers\.0\.(self_attn\.v_proj|linear_attn\.conv1d)|^model\.norm)\.weight"
_ALL_BUT_ATTENTION: dict[str, Any] = {op: registry.HOST_BACKEND for op in registry.OPS if op != "attention"}
#: A document is its tokens and its labels.
Document = tuple[Tensor, Tensor]


def cases(setup: Setup) -> Cases:
    for form in ("plain", "padded", "packed"):
        yield f"step-{form}", partial(_llama_step, setup, form)
    yield "step-gpt-oss", partial(_gpt_oss_step, setup)
    compiler = "aot_eager" if setup.small else "inductor"
    for form in ("plain", "packed"):
        yield f"compiled-step-{form}", partial(_llama_step, setup, form, compiler)
    for form, length in product(("padded", "packed"), (256, 1024)):
        yield f"masked-{form}-{length}", partial(_masked_attention_step, setup, form, length)
    for name, forms in _FORMS.items():
        for form in forms if models.is_available(name) else ():
            yield f"model-{name}-{form}", partial(_published_step, setup, name, form)


def _weights(model: Any, pattern: str) -> list[Any]:
    return [weight for name, weight in model.named_parameters() if re.search(pattern, name)]


def _step(checked: str, model: Any, **batch: Tensor) -> Work:
    weights = _weights(model, checked)

    def work() -> list[Tensor]:
        model.zero_grad()
        loss = model(**batch, use_cache=False).loss
        loss.backward()
        return [loss.detach(), *(weight.grad for weight in weights)]

    return work


def _tokens(setup: Setup, rows: int, length: int) -> Tensor:
    return torch.randint(models.VOCABULARY, (rows, length), device=setup.device)


def _stock_and_ours(
    model: Any, work_on: Callable[..., Work], compiler: str | None = None, **in_fp32: Tensor
) -> Comparison:
    def make_work() -> Work:
        if compiler is None:
            return work_on(model)
        torch.compiler.reset()
        return work_on(torch.compile(model, backend=compiler))

    # The results go to the CPU, where they do not count towards anyone's peak memory.
    exact = [result.cpu() for result in work_on(copy.deepcopy(model).float(), **in_fp32)()]
    contenders = [Contender("stock", make_work), Contender(OURS, make_work, session.enabled)]
    return Comparison(contenders, "step", exact, rounds=1 if compiler else 3)


def _llama_step(setup: Setup, form: str, compiler: str | None = None) -> Comparison:
    model, length = models.small_llama(setup), setup.length(_LENGTH)
    tokens, batch, in_fp32 = _tokens(setup, _ROWS, length), {}, {}
    if form == "padded":
        lengths = torch.arange(_ROWS, 0, -1, device=setup.device) * (length // _ROWS)
        real = torch.arange(length, device=setup.device) < lengths[:, None]
        batch = {"attention_mask": real.long(), "labels": tokens.masked_fill(~real, _IGNORED)}
    elif form == "packed":
        positions = torch.arange(_ROWS * length, device=setup.device) % (_ROWS * length // _DOCUMENTS)
        tokens, batch = tokens.view(1, -1), {"position_ids": positions[None]}
    else:
        # Without a mask, SDPA runs grouped heads in fp32 unfused, which would take some 50 GiB here.
        causal = torch.ones(length, length, dtype=torch.bool, device=setup.device).tril()
        in_fp32 = {"attention_mask": causal.expand(_ROWS, 1, -1, -1)}
    step = partial(_step, _PROJECTIONS, **{"input_ids": tokens, "labels": tokens, **batch})
    return _stock_and_ours(model, step, compiler, **in_fp32)


def _masked_attention_step(setup: Setup, form: str, length: int) -> Comparison:
    """The layers are Llama 3.2 1B's. Only attention is routed, so no other op hides what it costs."""
    model, length = models.small(setup, "llama", (2048, 8192, 16, 32, 8, 64)), max(setup.length(length), 8)
    tokens, place = _tokens(setup, _ROWS, length), torch.arange(length, device=setup.device).repeat(_ROWS, 1)
    ends = torch.arange(_ROWS, 0, -1, device=setup.device)[:, None] * (length // _ROWS)
    batch = {"attention_mask": (place < ends).long()} if form == "padded" else {"position_ids": place % ends}
    case = _stock_and_ours(model, partial(_step, _PROJECTIONS, input_ids=tokens, labels=tokens, **batch))
    stock, ours = case.contenders
    alone = partial(session.enabled, **_ALL_BUT_ATTENTION)
    return case._replace(contenders=[stock, ours._replace(within=alone)], rounds=6, samples=3)


def _gpt_oss_step(setup: Setup) -> Comparison:
    sizes = (2880, 2880, 2, 64, 8, 64)
    model = models.small(setup, "gpt_oss", sizes, num_local_experts=4, num_experts_per_tok=2)
    tokens = _tokens(setup, 1, setup.length(_LENGTH))
    return _stock_and_ours(model, partial(_step, _PROJECTIONS, input_ids=tokens, labels=tokens))


def _documents(setup: Setup, form: str, vocabulary: int) -> list[Document]:
    """Outside the plain batch, the first half of each is a prompt, which has no labels."""
    found = []
    for length in map(setup.length, _PLAIN_LENGTHS if form == "plain" else models.MIXED_LENGTHS):
        tokens = torch.randint(vocabulary, (length,), device=setup.device)
        prompt = torch.arange(length, device=setup.device) < (0 if form == "plain" else length // 2)
        found.append((tokens, tokens.masked_fill(prompt, _IGNORED)))
    return found


def _batch(documents: list[Document], form: str) -> dict[str, Tensor]:
    tokens, labels = map(list, zip(*documents, strict=True))
    if form == "packed":
        positions = [torch.arange(len(x), device=x.device) for x in tokens]
        parts = {"input_ids": tokens, "labels": labels, "position_ids": positions}
        return {name: torch.cat(pieces)[None] for name, pieces in parts.items()}
    pad = partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)
    batch = {"input_ids": pad(tokens), "labels": pad(labels, padding_value=_IGNORED)}
    return batch | ({"attention_mask": pad([*map(torch.ones_like, tokens)])} if form == "padded" else {})


def _by_document(model: Any, documents: list[Document], in_fp32: bool) -> list[Tensor]:
    """Gives stock's results from one document at a time, since the whole batch may not fit."""
    model = copy.deepcopy(model).requires_grad_(False)
    model = model.float() if in_fp32 else model
    checked = [weight.requires_grad_() for weight in _weights(model, _FIRST_AND_LAST)]
    count, total = sum(int((labels[1:] != _IGNORED).sum()) for _, labels in documents), torch.zeros(())
    for tokens, labels in documents:
        loss = model(tokens[None], labels=labels[None], num_items_in_batch=count, use_cache=False).loss
        loss.backward()
        total += loss.detach().cpu()
    return [total, *(weight.grad.cpu() for weight in checked)]


def _published_step(setup: Setup, name: str, form: str) -> Comparison:
    model = models.published(setup, name)
    if name in ("gemma-4", "qwen3.5-2b"):
        model.gradient_checkpointing_enable({"use_reentrant": False})
    documents = _documents(setup, form, model.config.vocab_size)
    batch = _batch(documents, form)

    def liger(on_our_attention: bool = False) -> Work:
        """Liger has no undo, so it gets a twin with the same weights."""
        from liger_kernel.transformers import _apply_liger_kernel_to_instance

        twin = copy.deepcopy(model, {id(x): x for x in (*model.parameters(), *model.buffers())})
        _apply_liger_kernel_to_instance(twin)
        if on_our_attention:
            enable(anywhere=True, **_ALL_BUT_ATTENTION)
        return _step(_FIRST_AND_LAST, twin, **batch)

    @contextlib.contextmanager
    def restoring() -> Iterator[None]:
        with mock.patch.dict(vars(sys.modules[type(model).__module__])), contextlib.ExitStack() as stack:
            stack.callback(disable)
            yield

    work = partial(_step, _FIRST_AND_LAST, model, **batch)
    contenders = [Contender("stock", work)]
    if setup.has("liger_kernel"):
        contenders.append(Contender("Liger", liger, restoring))
        if form == "packed" or name == "gpt-oss-20b":
            contenders.append(Contender("Liger on our attention", partial(liger, True), restoring))
    contenders.append(Contender(OURS, work, session.enabled))
    if form == "padded":
        contenders.append(Contender(f"{OURS}, unpad", work, partial(session.enabled, unpad=True)))
    if (name, form) == ("llama-3.2-1b", "plain"):
        contenders.append(Contender(f"{OURS}, low_memory", work, partial(session.enabled, low_memory=True)))
    exact = _by_document(model, documents, in_fp32=True)
    rounding_error = relative_error(_by_document(model, documents, in_fp32=False), exact)
    # Qwen3.5's step is bound by the CPU, whose pace drifts.
    rounds = 4 if name == "qwen3.5-2b" else 2
    return Comparison(contenders, "step", exact, rounds=rounds, samples=3, rounding_error=rounding_error)

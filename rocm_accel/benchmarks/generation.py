"""Whole calls of ``generate``: stock, stock with a static cache and the compiler, and ours."""

from __future__ import annotations

import contextlib
import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rocm_accel.benchmarks import models
from rocm_accel.benchmarks.comparison import OURS, Cases, Comparison, Setup
from rocm_accel.measuring import session
from rocm_accel.measuring.timing import Contender, Work
from rocm_accel.routing import counts
from rocm_accel.system.child_process import START_SECONDS, Child

_PROMPT, _NEW_TOKENS = 512, 128
_FORCED_TOKEN = 7
#: Only this many of each step's logits are compared.
_COMPARED = 1024
_LLAMA = "llama-3.2-1b"


def cases(setup: Setup) -> Cases:
    yield "generate", lambda: _comparison(setup, models.small_llama(setup), rows=4, new_tokens=64)
    yield f"generate-{_LLAMA}-one-row", partial(_with_compiler, setup)
    yield f"generate-{_LLAMA}-padded", partial(_published, setup, _LLAMA, rows=16)
    yield "generate-llama-3.1-8b", partial(_with_copy, setup)
    for name in filter(models.is_available, ("qwen3.5-2b", "qwen3-30b-a3b", "gpt-oss-20b")):
        yield f"generate-{name}", partial(_published, setup, name)
    for count in (1, 2, 8):
        yield f"generate-short-{count}", partial(_short, setup, count)
    if setup.device.type == "cuda":
        yield "generate-first-call", partial(_first_call, setup)


class _Job:
    """Random weights give near ties. A bias fixes the new token, so every step's logits can be compared."""

    def __init__(self, setup: Setup, model: Any, rows: int, new_tokens: int) -> None:
        length, self.new_tokens = setup.length(_PROMPT), min(new_tokens, 4) if setup.small else new_tokens
        self._prompts = torch.randint(model.config.vocab_size, (rows, length), device=setup.device)
        # The rows are padded on the left, up to half of their length.
        padding = torch.arange(rows, device=setup.device)[:, None] * length // (2 * rows)
        self._mask = (torch.arange(length, device=setup.device) >= padding).long()

    def run(self, model: Any, **options: Any) -> list[Tensor]:
        result = model.eval().generate(
            self._prompts,
            attention_mask=self._mask,
            max_new_tokens=self.new_tokens,
            sequence_bias=[[[_FORCED_TOKEN], 1e4]],
            do_sample=False,
            pad_token_id=0,
            eos_token_id=_FORCED_TOKEN + 1,
            output_logits=True,
            return_dict_in_generate=True,
            **options,
        )
        return [torch.stack([logits[:, :_COMPARED] for logits in result.logits])]


def _comparison(setup: Setup, model: Any, rows: int = 1, new_tokens: int = _NEW_TOKENS) -> Comparison:
    job = _Job(setup, model, rows, new_tokens)
    exact = [result.cpu() for result in job.run(copy.deepcopy(model).float())]

    def make_work(**options: Any) -> Work:
        return partial(job.run, model, **options)

    contenders = [Contender("stock", make_work), Contender(OURS, make_work, session.enabled)]
    # The turns are short, since stock is bound by the CPU, whose pace drifts within seconds.
    return Comparison(contenders, "step", exact, rounds=2, samples=2)


def _published(setup: Setup, name: str, rows: int = 1, new_tokens: int = _NEW_TOKENS) -> Comparison:
    return _comparison(setup, models.published(setup, name), rows, new_tokens)


def _short(setup: Setup, new_tokens: int) -> Comparison:
    return _published(setup, _LLAMA, new_tokens=new_tokens)._replace(rounds=6, samples=3)


def _with_compiler(setup: Setup) -> Comparison:
    stock, ours = (case := _published(setup, _LLAMA)).contenders
    static: Any = {"cache_implementation": "static"}
    compiled = Contender("static cache, compiled", partial(stock.make_work, **static))
    return case._replace(contenders=[stock, compiled, ours])


def _with_copy(setup: Setup) -> Comparison:
    """For each token, the copy reads and writes as many bytes as the weights that a step reads."""
    model = models.published(setup, "llama-3.1-8b")
    case, embedding = _comparison(setup, model), model.get_input_embeddings().weight
    count = sum(weight.numel() for weight in model.parameters() if weight is not embedding)

    def make_copy() -> Work:
        source, target = embedding.new_empty(2, count // 2)
        return lambda: [target.copy_(source) for _ in case.expected[0]]

    return case._replace(contenders=[*case.contenders, Contender("copy", make_copy, checked=False)])


def _first_call(setup: Setup) -> Comparison:
    """Each sample is a new process. The one before it has filled the caches on disk."""

    def work(is_enabled: bool) -> list[Tensor]:
        with Child() as child:
            return [torch.tensor(child.call(START_SECONDS, _time_first_call, setup, is_enabled))]

    names = {"stock": False, OURS: True}
    contenders = [Contender(name, partial(partial, work, on), checked=False) for name, on in names.items()]
    return Comparison(contenders, "own", [], rounds=1, samples=2)


def _time_first_call(setup: Setup, is_enabled: bool) -> float:
    job = _Job(setup, model := models.published(setup, _LLAMA), 1, _NEW_TOKENS)
    with session.enabled() if is_enabled else contextlib.nullcontext():
        seconds = session.wall_seconds(partial(job.run, model), setup.device)
    if is_enabled and not setup.small and "graph" not in {route.backend for route in counts.snapshot()}:
        raise RuntimeError("no step was replayed")
    return seconds

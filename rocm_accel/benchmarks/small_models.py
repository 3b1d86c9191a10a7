"""Small transformers models with random weights: training steps and generation."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rocm_accel.benchmarks.peers import OURS
from rocm_accel.measuring import session
from rocm_accel.measuring.comparison import Comparison, Contender, Setup, Work

_VOCABULARY, _LENGTH, _ROWS, _DOCUMENTS = 8192, 4096, 4, 16


def _build(setup: Setup, model_type: str, **sizes: int) -> Any:
    import transformers

    if setup.small:
        sizes |= {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2}
        sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
    config = transformers.AutoConfig.for_model(model_type, vocab_size=_VOCABULARY, eos_token_id=None, **sizes)
    # Built while enabled, as in a user's script. Once disabled it is a stock model in every way.
    with setup.device, session.enabled():
        return transformers.AutoModelForCausalLM.from_config(config, dtype=setup.dtype)


def _llama(setup: Setup) -> Any:
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 4}
    return _build(
        setup,
        "llama",
        **sizes,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=_LENGTH,
    )


def _tokens(setup: Setup, rows: int, length: int) -> Tensor:
    return torch.randint(_VOCABULARY, (rows, length), device=setup.device)


def _stock_and_ours(
    model: Any, work_on: Callable[..., Work], compile_with: str | None = None, **in_fp32: Tensor
) -> Comparison:
    def make_work() -> Work:
        if compile_with is None:
            return work_on(model)
        torch.compiler.reset()
        return work_on(torch.compile(model, backend=compile_with))

    # Kept on the CPU, so that it does not count as anyone's peak memory.
    exact = [result.cpu() for result in work_on(copy.deepcopy(model).float(), **in_fp32)()]
    contenders = [Contender.of("stock", make_work), Contender.of(OURS, make_work, session.enabled)]
    return Comparison(contenders, "step", exact, rounds=1 if compile_with else 3)


def _step(model: Any, **inputs: Tensor) -> Work:
    projections = [
        p for name, p in model.named_parameters() if "self_attn" in name and name.endswith("proj.weight")
    ]

    def work() -> list[Tensor]:
        model.zero_grad()
        loss = model(**{"labels": inputs["input_ids"], **inputs}, use_cache=False).loss
        loss.backward()
        return [loss.detach(), *(weight.grad for weight in projections)]

    return work


def _llama_step(setup: Setup, form: str, compiled: bool = False) -> Comparison:
    model, length = _llama(setup), setup.length(_LENGTH)
    inputs = {"input_ids": _tokens(setup, _ROWS, length)}
    if form == "padded":
        lengths = torch.arange(_ROWS, 0, -1, device=setup.device) * (length // _ROWS)
        real = torch.arange(length, device=setup.device) < lengths[:, None]
        inputs |= {"attention_mask": real.long(), "labels": inputs["input_ids"].masked_fill(~real, -100)}
    elif form == "packed":
        positions = torch.arange(_ROWS * length, device=setup.device) % (_ROWS * length // _DOCUMENTS)
        inputs = {"input_ids": inputs["input_ids"].view(1, -1), "position_ids": positions[None]}
    in_fp32 = {}
    if form == "plain":
        # Without a mask, SDPA runs grouped heads in fp32 unfused, which would take some 50 GiB here.
        causal = torch.ones(length, length, dtype=torch.bool, device=setup.device).tril()
        in_fp32["attention_mask"] = causal.expand(_ROWS, 1, -1, -1)
    compiler = "aot_eager" if setup.small else "inductor"
    return _stock_and_ours(
        model, functools.partial(_step, **inputs), compiler if compiled else None, **in_fp32
    )


def _gpt_oss_step(setup: Setup) -> Comparison:
    model = _build(setup, "gpt_oss", num_hidden_layers=2, num_local_experts=4, num_experts_per_tok=2)
    inputs = {"input_ids": _tokens(setup, 1, setup.length(_LENGTH))}
    return _stock_and_ours(model, functools.partial(_step, **inputs))


def _generate(setup: Setup) -> Comparison:
    model, new_tokens = _llama(setup).eval(), 4 if setup.small else 64
    prompts, script = _tokens(setup, _ROWS, setup.length(512)), _tokens(setup, _ROWS, new_tokens)
    mask = torch.ones_like(prompts)
    mask[0, : prompts.shape[1] // 4] = 0

    def follow_script(so_far: Tensor, scores: Tensor) -> Tensor:
        # Random weights give near ties. With fixed tokens, the logits of every step can be compared.
        return scores.scatter(1, script[:, so_far.shape[1] - prompts.shape[1], None], torch.inf)

    def work(model: Any) -> list[Tensor]:
        options = {
            "do_sample": False,
            "pad_token_id": 0,
            "output_logits": True,
            "return_dict_in_generate": True,
        }
        result = model.generate(
            prompts,
            attention_mask=mask,
            max_new_tokens=new_tokens,
            logits_processor=[follow_script],
            **options,
        )
        return [torch.stack(result.logits)]

    # Bound by the CPU, whose pace drifts within seconds, so the turns are short.
    return _stock_and_ours(model, lambda model: functools.partial(work, model))._replace(rounds=12, samples=2)


CASES: dict[str, Callable[[Setup], Comparison]] = {
    **{f"step-{form}": functools.partial(_llama_step, form=form) for form in ("plain", "padded", "packed")},
    "step-gpt-oss": _gpt_oss_step,
    **{
        f"compiled-step-{form}": functools.partial(_llama_step, form=form, compiled=True)
        for form in ("plain", "packed")
    },
    "generate": _generate,
}

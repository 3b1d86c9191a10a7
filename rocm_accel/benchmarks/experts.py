"""One layer's experts, as transformers calls them: stock, Liger's and ours."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor

from rocm_accel.benchmarks.comparison import OURS, Cases, Comparison, Setup
from rocm_accel.measuring import session
from rocm_accel.measuring.timing import Contender, Work

_TOKENS = 8192
_SIZES = ("hidden_size", "intermediate_size", "moe_intermediate_size", "num_local_experts")
#: Qwen3-30B-A3B and gpt-oss-20b have these values of ``_SIZES``, and so many experts for each token.
_MODELS = {"qwen3_moe": ((2048, 6144, 768, 128), 8), "gpt_oss": ((2880, 2880, 2880, 32), 4)}
_TINY = (64, 32, 32, 8)


def cases(setup: Setup) -> Cases:
    """There are none before transformers 5, where each model has experts of its own form."""
    if importlib.util.find_spec("transformers.integrations.moe"):
        yield "experts-qwen3", partial(_block, setup, "qwen3_moe", _TOKENS)
        yield "experts-qwen3-fp16", partial(_block, setup._replace(dtype=torch.float16), "qwen3_moe", _TOKENS)
        yield "experts-qwen3-ten-times", partial(_block, setup, "qwen3_moe", 10 * _TOKENS)
        yield "experts-qwen3-one-token", partial(_block, setup, "qwen3_moe", 1)
        yield "experts-gpt-oss", partial(_block, setup, "gpt_oss", _TOKENS)


def _experts(setup: Setup, model_type: str) -> Any:
    """The module has the implementation that transformers picks by default."""
    sizes, active = _MODELS[model_type]
    options = dict(zip(_SIZES, _TINY if setup.small else sizes, strict=True), num_experts_per_tok=active)
    config = transformers.AutoConfig.for_model(model_type, num_hidden_layers=1, **options)
    with torch.device("meta"):
        module = transformers.AutoModel.from_config(config).layers[0].mlp.experts
    module = module.to(setup.dtype).to_empty(device=setup.device)
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.02)
    return module


def _block(setup: Setup, model_type: str, tokens: int) -> Comparison:
    """One token is a step of generation. Anything longer is both passes."""
    module, is_training = _experts(setup, model_type), tokens > 1
    x, grad = setup.random(2, setup.length(tokens), module.config.hidden_size)
    scores, index = setup.random(len(x), module.num_experts).topk(module.config.num_experts_per_tok)
    routing_weights = scores.softmax(-1)

    def work(
        function: Callable[..., Tensor], dtype: torch.dtype = setup.dtype, part: slice = slice(None)
    ) -> Work:
        choices, grad_out = index[part], grad[part].to(dtype)
        tokens, weights = (tensor[part].to(dtype).requires_grad_() for tensor in (x, routing_weights))

        def both_passes() -> list[Tensor]:
            out = function(tokens, choices, weights)
            gradients = torch.autograd.grad(out, [tokens, weights, *module.parameters()], grad_out)
            # One expert's gradients are enough to check, and all would add to every contender's peak memory.
            return [out.detach(), *gradients[:2], *(gradient[0].clone() for gradient in gradients[2:])]

        return both_passes if is_training else torch.no_grad()(lambda: [function(tokens, choices, weights)])

    def liger(*inputs: Tensor) -> Tensor:
        from liger_kernel.transformers.swiglu import LigerExperts

        return LigerExperts.forward(module, *inputs)

    # The tokens go in parts, since all of them may not fit in fp32. The parameters' gradients add up.
    parts = [work(module.float(), torch.float32, slice(i, i + _TOKENS))() for i in range(0, len(x), _TOKENS)]
    results = list(zip(*parts, strict=True))
    expected = [*map(torch.cat, results[:3]), *(torch.stack(each).sum(0) for each in results[3:])]
    module.to(setup.dtype)
    host = partial(work, module)
    contenders = [Contender("stock", host), Contender(OURS, host, session.enabled)]
    # Liger has no kernel for gpt-oss's experts.
    if model_type == "qwen3_moe" and setup.has("liger_kernel"):
        contenders.append(Contender("Liger", partial(work, liger)))
    return Comparison(contenders, "step" if is_training else "call", expected, samples=3, queued=3)

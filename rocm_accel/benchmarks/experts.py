"""One layer's experts, as transformers calls them: stock, Liger's and ours."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rocm_accel.benchmarks.peers import OURS, is_installed
from rocm_accel.measuring import session
from rocm_accel.measuring.comparison import Comparison, Contender, Setup, Work

_TOKENS = 8192
_SMALL = {"hidden_size": 64, "intermediate_size": 32, "moe_intermediate_size": 32, "num_local_experts": 8}
#: The published sizes of Qwen3-30B-A3B and gpt-oss-20b.
_MODELS = {
    "qwen3_moe": {
        "hidden_size": 2048,
        "moe_intermediate_size": 768,
        "num_local_experts": 128,
        "num_experts_per_tok": 8,
    },
    "gpt_oss": {
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_local_experts": 32,
        "num_experts_per_tok": 4,
    },
}


def _experts(model_type: str, setup: Setup) -> Any:
    """With the implementation that transformers picks by default."""
    import transformers

    sizes = {**_MODELS[model_type], **(_SMALL if setup.small else {})}
    config = transformers.AutoConfig.for_model(model_type, num_hidden_layers=1, **sizes)
    with torch.device("meta"):
        module = transformers.AutoModel.from_config(config).layers[0].mlp.experts
    module = module.to(setup.dtype).to_empty(device=setup.device)
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.02)
    return module


def _block(setup: Setup, model_type: str, tokens: int, dtype: torch.dtype | None = None) -> Comparison:
    """One token is a step of generation. Anything longer is both passes."""
    setup, is_training = setup._replace(dtype=dtype or setup.dtype), tokens > 1
    module = _experts(model_type, setup)
    x, grad = setup.random(2, setup.length(tokens), module.config.hidden_size)
    scores, index = setup.random(len(x), module.num_experts).topk(module.config.num_experts_per_tok)
    routing_weights = scores.softmax(-1)

    def work(
        function: Callable[..., Tensor], precision: torch.dtype = setup.dtype, part: slice = slice(None)
    ) -> Work:
        choices, grad_out = index[part], grad[part].to(precision)
        inputs = [tensor[part].to(precision).requires_grad_() for tensor in (x, routing_weights)]

        def both_passes() -> list[Tensor]:
            out = function(inputs[0], choices, inputs[1])
            gradients = torch.autograd.grad(out, [*inputs, *module.parameters()], grad_out)
            # One expert's are enough to check, and all would add to every contender's peak memory.
            return [out.detach(), *gradients[:2], *(gradient[0].clone() for gradient in gradients[2:])]

        return (
            both_passes if is_training else torch.no_grad()(lambda: [function(inputs[0], choices, inputs[1])])
        )

    def liger(x: Tensor, index: Tensor, routing_weights: Tensor) -> Tensor:
        from liger_kernel.transformers.swiglu import LigerExperts

        return LigerExperts.forward(module, x, index, routing_weights)

    # In parts, since fp32 at ten times the tokens would not fit. The parameters' gradients add up.
    parts = [work(module.float(), torch.float32, slice(i, i + _TOKENS))() for i in range(0, len(x), _TOKENS)]
    results = list(zip(*parts, strict=True))
    expected = [*map(torch.cat, results[:3]), *(torch.stack(each).sum(0) for each in results[3:])]
    module.to(setup.dtype)
    contenders = [
        Contender.of("stock", lambda: work(module)),
        Contender.of(OURS, lambda: work(module), within=session.enabled),
    ]
    # Liger has no kernel for gpt-oss's experts.
    if model_type == "qwen3_moe" and is_installed("liger_kernel", setup):
        contenders.append(Contender.of("Liger", lambda: work(liger)))
    return Comparison(contenders, "step" if is_training else "call", expected, samples=3, queued=3)


def cases() -> dict[str, Callable[[Setup], Comparison]]:
    """None before transformers 5, where each model has experts of its own form."""
    if not (
        importlib.util.find_spec("transformers") and importlib.util.find_spec("transformers.integrations.moe")
    ):
        return {}
    qwen3 = functools.partial(_block, model_type="qwen3_moe")
    return {
        "experts-qwen3": functools.partial(qwen3, tokens=_TOKENS),
        "experts-qwen3-fp16": functools.partial(qwen3, tokens=_TOKENS, dtype=torch.float16),
        "experts-qwen3-ten-times": functools.partial(qwen3, tokens=10 * _TOKENS),
        "experts-qwen3-one-token": functools.partial(qwen3, tokens=1),
        "experts-gpt-oss": functools.partial(_block, model_type="gpt_oss", tokens=_TOKENS),
    }

"""A head and its loss, forward and backward, at the sizes of Llama 3.2 1B and Gemma 3 1B."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from pkgutil import resolve_name

import torch
import torch.nn.functional as F
from torch import Tensor

from rocm_accel import linear_cross_entropy
from rocm_accel.benchmarks.comparison import OURS, Cases, Comparison, Setup
from rocm_accel.measuring.timing import Contender

_TOKENS, _SEQUENCE = 8192, 2048
_LIGER = "liger_kernel.transformers.functional:liger_fused_linear_cross_entropy"
_CUT = "cut_cross_entropy:linear_cross_entropy"


def cases(setup: Setup) -> Cases:
    for suffix, prompt in (("", 0.0), ("-prompts", 0.5)):
        for width, vocabulary in ((2048, 128256), (1152, 262144)):
            yield f"loss-{width}x{vocabulary}{suffix}", partial(_comparison, setup, width, vocabulary, prompt)


def _stock(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    """The logits stay alive until the loss is done, as in transformers' models."""
    logits = F.linear(hidden, weight)
    return F.cross_entropy(logits.float(), labels)


def _comparison(setup: Setup, width: int, vocabulary: int, prompt: float) -> Comparison:
    tokens, width, vocabulary = map(setup.length, (_TOKENS, width, vocabulary))
    # The logits are about 1, as in a freshly initialised model.
    hidden, weight = setup.random(tokens, width), setup.random(vocabulary, width) * width**-0.5
    labels = torch.randint(vocabulary, (tokens,), device=setup.device)
    labels.view(-1, setup.length(_SEQUENCE))[:, : int(prompt * setup.length(_SEQUENCE))] = -100

    def step(
        loss: Callable[..., Tensor], hidden: Tensor = hidden, weight: Tensor = weight
    ) -> Sequence[Tensor]:
        inputs = hidden.detach().requires_grad_(), weight.detach().requires_grad_()
        value = loss(*inputs, labels)
        return value.detach(), *torch.autograd.grad(value, inputs)

    contenders = [
        Contender("stock", lambda: partial(step, _stock)),
        Contender(OURS, lambda: partial(step, linear_cross_entropy)),
    ]
    if setup.has("liger_kernel"):
        contenders.append(Contender("Liger", lambda: partial(step, resolve_name(_LIGER))))
    if setup.has("cut_cross_entropy"):
        # By default it drops small terms of the gradients, which puts them off by 2 to 3%.
        contenders.append(
            Contender("cut-cross-entropy", lambda: partial(step, resolve_name(_CUT)), checked=False)
        )
    # The results go to the CPU, where they do not count towards anyone's peak memory.
    return Comparison(contenders, "step", [x.cpu() for x in step(_stock, hidden.float(), weight.float())])

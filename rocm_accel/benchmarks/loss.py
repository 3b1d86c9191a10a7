"""A head and its loss, forward and backward, at the sizes of Llama 3.2 1B and Gemma 3 1B."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from rocm_accel.benchmarks.peers import OURS, is_installed
from rocm_accel.measuring.comparison import Comparison, Contender, Setup, Work
from rocm_accel.ops.loss.api import linear_cross_entropy

_TOKENS = 8192
#: Width and vocabulary.
_SHAPES = ((2048, 128256), (1152, 262144))
_SEQUENCE = 2048
Loss = Callable[[Tensor, Tensor, Tensor], Tensor]


def _stock(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    """As in transformers, whose models keep their logits until the loss is done."""
    logits = F.linear(hidden, weight)
    return F.cross_entropy(logits.float(), labels)


def _liger() -> Loss:
    module = importlib.import_module("liger_kernel.transformers.functional")
    return module.liger_fused_linear_cross_entropy


def _cut_cross_entropy() -> Loss:
    return importlib.import_module("cut_cross_entropy").linear_cross_entropy


def _comparison(setup: Setup, width: int, vocabulary: int, prompt: float) -> Comparison:
    tokens, width, vocabulary = map(setup.length, (_TOKENS, width, vocabulary))
    # Logits of about 1, as a freshly initialised model has.
    hidden, weight = setup.random(tokens, width), setup.random(vocabulary, width) * width**-0.5
    labels = torch.randint(vocabulary, (tokens,), device=setup.device)
    labels.view(-1, setup.length(_SEQUENCE))[:, : int(prompt * setup.length(_SEQUENCE))] = -100

    def both_passes(loss: Loss, hidden: Tensor, weight: Tensor, labels: Tensor) -> Sequence[Tensor]:
        inputs = hidden.detach().requires_grad_(), weight.detach().requires_grad_()
        value = loss(*inputs, labels)
        return value.detach(), *torch.autograd.grad(value, inputs)

    def contender(name: str, find: Callable[[], Loss]) -> Contender:
        def make_work() -> Work:
            return functools.partial(both_passes, find(), hidden, weight, labels)

        return Contender.of(name, make_work)

    contenders = [contender("stock", lambda: _stock), contender(OURS, lambda: linear_cross_entropy)]
    if is_installed("liger_kernel", setup):
        contenders.append(contender("Liger", _liger))
    if is_installed("cut_cross_entropy", setup):
        # By default it drops small terms of the gradients, which puts them off by 2 to 3%.
        contenders.append(contender("cut-cross-entropy", _cut_cross_entropy)._replace(checked=False))
    # On the CPU, where it does not count towards anyone's peak memory.
    expected = [x.cpu() for x in both_passes(_stock, hidden.float(), weight.float(), labels)]
    return Comparison(contenders, "step", expected)


CASES: dict[str, Callable[[Setup], Comparison]] = {
    f"loss-{width}x{vocabulary}{suffix}": functools.partial(
        _comparison, width=width, vocabulary=vocabulary, prompt=prompt
    )
    for suffix, prompt in (("", 0.0), ("-prompts", 0.5))
    for width, vocabulary in _SHAPES
}

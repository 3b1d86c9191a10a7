"""What all back ends of the loss share: the matrix products, a chunk of tokens at a time."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rocm_accel.ops.loss.call import TENSORS, Gradients, LossCall, LossKind
from rocm_accel.ops.loss.reference import reference_loss
from rocm_accel.ops.shared.precision import HALVES, working_dtype
from rocm_accel.routing.backend import Backend, Backward, Forward, Wanted

#: Each chunk rounds the weight's 16-bit gradient once more. After this many it is added to an fp32 total.
_CHUNKS_PER_SUM = 4
#: Rows of logits start at a multiple of this many elements, so that an odd vocabulary is no slower.
_ROW_ALIGNMENT = 64
#: On gfx950, hipBLASLt can lose what a product stores beyond this (ROCm/hipBLASLt#2299).
_MOST_PRODUCT_BYTES = 2**31
_WHOLE_TILE = 256
NONE_WANTED = (False,) * 4


class LossBackend(Backend[LossKind, LossCall]):
    """A subclass turns a chunk of logits into losses and, in place, into their gradient."""

    reference = staticmethod(reference_loss)
    #: A chunk has a multiple of this many tokens.
    chunk_step: int
    shortest_chunk = 1
    #: On an H100, longer chunks are no faster.
    longest_chunk = 4096

    @abstractmethod
    def cross_entropy(self, call: LossCall, chunk: Tensor, losses: Tensor, factors: Tensor | None) -> None:
        """``call`` has the chunk's labels. Given ``factors``, each row becomes its gradient times its own."""

    @abstractmethod
    def scale(self, gradient: Tensor, factor: Tensor) -> None:
        """Multiplies in place, without rounding the factor to the gradient's dtype."""

    def bind_forward(self, call: LossCall, wanted: Wanted) -> Forward:
        options, is_early = call[TENSORS:], call.differentiates_in_forward()

        def forward(*tensors: Any) -> tuple[Tensor, list[Gradients]]:
            loss, gradients = self.loss(
                LossCall._make((*tensors, *options)), wanted if is_early else NONE_WANTED
            )
            return loss, [gradients] * is_early

        return forward

    def bind_backward(self, call: LossCall, grads: Sequence[Any], wanted: Wanted) -> Backward:
        options = call[TENSORS:]

        def backward(grad: Tensor, *given: Any) -> tuple[Tensor | None, ...]:
            *tensors, early = given
            if not early:
                return *self.gradients(LossCall._make((*tensors, *options)), grad, wanted), None
            # Autograd takes these over without a copy, so a second backward pass computes them again.
            gradients = early.pop()
            for gradient in gradients:
                if gradient is not None:
                    self.scale(gradient, grad)
            return *gradients, None

        return backward

    def formula(self, call: LossCall, kept: Sequence[Any]) -> Any:
        # Autograd over all the logits has no use for the early gradients, which are as large as the weight.
        kept[0].clear()
        return self.reference

    def loss(self, call: LossCall, wanted: Wanted) -> tuple[Tensor, Gradients]:
        """Gives the wanted gradients of its sum too, which spares the backward pass a product."""
        count = _count_labels(call) if call.reduction == "mean" else None
        one = call.hidden.new_ones((), dtype=working_dtype(call.hidden.dtype)) if any(wanted) else None
        losses, gradients = self._run_chunks(call, _factors(call, one, count), wanted)
        if call.reduction == "none":
            return losses, gradients
        return losses.sum() if count is None else losses.sum() / count, gradients

    def gradients(self, call: LossCall, grad: Tensor, wanted: Wanted) -> Gradients:
        """Computes the logits again."""
        count = _count_labels(call) if call.reduction == "mean" else None
        return self._run_chunks(call, _factors(call, grad, count), wanted)[1]

    def chunk_length(self, tokens: int) -> int:
        steps = -(-tokens // (_CHUNKS_PER_SUM * self.chunk_step))
        return min(max(steps * self.chunk_step, self.shortest_chunk), self.longest_chunk, tokens)

    def _run_chunks(self, call: LossCall, factors: Tensor | None, wanted: Wanted) -> tuple[Tensor, Gradients]:
        hidden, weight, bias, adapter = call[:4]
        width = weight.shape[1]
        tokens, vocabulary, wide = hidden.shape[0], weight.shape[0], working_dtype(hidden.dtype)
        losses = hidden.new_empty(tokens, dtype=wide)
        grad_hidden = hidden.new_empty(hidden.shape) if wanted[0] else None
        grad_weight = _WeightGradient(weight) if wanted[1] else None
        grad_bias = hidden.new_zeros(vocabulary, dtype=wide) if wanted[2] else None
        grad_adapter = _WeightGradient(adapter) if adapter is not None and wanted[3] else None
        row_length = vocabulary + -vocabulary % _ROW_ALIGNMENT
        length = min(self.chunk_length(tokens), _most_rows(row_length * hidden.element_size()))
        buffer = hidden.new_empty(length, row_length)
        for start in range(0, tokens, length):
            rows = slice(start, start + length)
            inputs = hidden[rows]
            if adapter is not None:
                # Rows that an odd rank leaves unaligned would slow the large products down.
                inputs, low = inputs[:, :width].contiguous(), inputs[:, width:]
            chunk = buffer[: inputs.shape[0], :vocabulary]
            if bias is None:
                torch.mm(inputs, weight.T, out=chunk)
            else:
                torch.addmm(bias, inputs, weight.T, out=chunk)
            if adapter is not None:
                chunk.addmm_(low, adapter.T)
            part = call._replace(hidden=inputs, labels=call.labels[rows])
            self.cross_entropy(part, chunk, losses[rows], None if factors is None else factors[rows])
            if grad_hidden is not None and adapter is not None:
                torch.cat((chunk @ weight, chunk @ adapter), 1, out=grad_hidden[rows])
            elif grad_hidden is not None:
                torch.mm(chunk, weight, out=grad_hidden[rows])
            if grad_adapter is not None:
                grad_adapter.add(chunk, low)
            if grad_weight is not None:
                grad_weight.add(chunk, inputs)
            if grad_bias is not None:
                grad_bias += chunk.sum(0, dtype=wide)
        return losses, (
            grad_hidden,
            None if grad_weight is None else grad_weight.result(),
            None if grad_bias is None else grad_bias.to(hidden.dtype),
            None if grad_adapter is None else grad_adapter.result(),
        )


class _WeightGradient:
    """A sum over chunks, whose error does not grow with their number."""

    def __init__(self, weight: Tensor) -> None:
        self._recent = weight.new_empty(weight.shape)
        self._earlier: Tensor | None = None
        self._chunks = 0

    def add(self, grad_logits: Tensor, inputs: Tensor) -> None:
        if self._chunks == _CHUNKS_PER_SUM and self._recent.dtype in HALVES:
            self._earlier = (
                self._recent.float() if self._earlier is None else self._earlier.add_(self._recent)
            )
            self._chunks = 0
        rows = _most_rows(inputs.shape[1] * inputs.element_size())
        for out, part in zip(self._recent.split(rows), grad_logits.T.split(rows), strict=True):
            if self._chunks:
                out.addmm_(part, inputs)
            else:
                torch.mm(part, inputs, out=out)
        self._chunks += 1

    def result(self) -> Tensor:
        return self._recent if self._earlier is None else self._recent.add_(self._earlier)


def _most_rows(row_bytes: int) -> int:
    """Gives the most rows that one product's result may have."""
    rows = max(_MOST_PRODUCT_BYTES // max(row_bytes, 1), 1)
    return rows - rows % _WHOLE_TILE or rows


def _count_labels(call: LossCall) -> Tensor:
    return (call.labels != call.ignore_index).sum()


def _factors(call: LossCall, grad: Tensor | None, count: Tensor | None) -> Tensor | None:
    """Gives the gradient of each token's loss."""
    if grad is None:
        return None
    return (grad if count is None else grad / count).expand(call.labels.shape).contiguous()

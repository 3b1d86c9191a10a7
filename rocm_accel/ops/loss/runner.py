"""The steps around a back end of the loss, which leave out the tokens that have no label."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from rocm_accel.ops.loss.backends.base import LossBackend
from rocm_accel.ops.loss.call import TENSORS, LossCall
from rocm_accel.routing.op import Baseline
from rocm_accel.running import binding
from rocm_accel.system import devices

#: With fewer logits the host's kernels are done before ours are launched.
_FEWEST_LOGITS = 2**26
#: With a greater share of tokens labelled, gathering them costs more than skipping the others saves.
_DENSE_SHARE = 0.98


def baseline_of(call: LossCall) -> Baseline:
    """A call with few tokens gains nothing: its logits are smaller than the weight's gradient."""
    tokens, width = call.hidden.shape
    is_small = call.size() < _FEWEST_LOGITS or 2 * tokens < width
    return Baseline.SMALL if is_small and not call.hidden.is_cpu else Baseline.UNFUSED


def bind(backend: LossBackend, call: LossCall) -> binding.Run:
    """The function waits for the device once, to learn which tokens have labels."""
    options = call[TENSORS:]
    # The loss's back ends bind nothing to the number of tokens.
    on_all_tokens = binding.bind(backend, call)

    def run(*tensors: Any) -> Tensor:
        whole = LossCall._make((*tensors, *options))
        rows = labelled_rows(whole)
        loss = on_all_tokens(*select_rows(whole, rows)[:TENSORS])
        return scatter_rows(loss, rows, whole.labels.shape[0]) if loss.ndim else loss

    return run


def run(backend: LossBackend, call: LossCall) -> Tensor:
    return bind(backend, call)(*call[:TENSORS])


def select_rows(call: LossCall, rows: Tensor | None) -> LossCall:
    if rows is None:
        return call
    return call._replace(hidden=call.hidden.index_select(0, rows), labels=call.labels[rows])


def scatter_rows(values: Tensor, rows: Tensor | None, tokens: int) -> Tensor:
    return (
        values if rows is None else values.new_zeros(tokens, *values.shape[1:]).index_copy_(0, rows, values)
    )


def labelled_rows(call: LossCall) -> Tensor | None:
    """Gives None where all tokens are to be computed."""
    if call.labels.is_meta or devices.is_capturing(call.labels.device):
        return None
    labels = call.labels.cpu()
    rows = (labels != call.ignore_index).nonzero()[:, 0]
    if not len(rows):
        # One token keeps the loss connected to its inputs, whose gradients are then zero.
        return call.labels.new_zeros(1)
    vocabulary = call.weight.shape[0]
    for label in map(int, labels[rows].aminmax()):
        if not 0 <= label < vocabulary:
            raise IndexError(
                f"labels holds {label}, which is neither in the vocabulary of {vocabulary} "
                f"nor the ignore_index, {call.ignore_index}"
            )
    return None if is_dense(len(rows), len(labels)) else rows.to(call.labels.device)


def is_dense(labelled: int, tokens: int) -> bool:
    return labelled > _DENSE_SHARE * tokens

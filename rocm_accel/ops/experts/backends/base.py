"""What a back end of the experts implements: the steps that both projections are made of."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from rocm_accel import registry
from rocm_accel.ops.experts.activation import Activation
from rocm_accel.ops.experts.call import ExpertsCall, ExpertsKind
from rocm_accel.ops.experts.groups import Groups
from rocm_accel.ops.experts.projections import Down, Up
from rocm_accel.routing.backend import Backend, Backward, Forward, Recording, Wanted
from rocm_accel.running.plain_gradients import on_tensors


class ExpertsBackend(Backend[ExpertsKind, ExpertsCall]):
    """Every tensor but a weight is contiguous. ``groups.py`` says what slots and sorted rows are."""

    reference = staticmethod(lambda call: call.forward(registry.backend("experts", "torch")))

    def bind_forward(self, call: Up | Down, wanted: Wanted) -> Forward:
        return on_tensors(lambda call: (call.forward(self),), call, len(wanted))

    def bind_backward(self, call: Up | Down, grads: Sequence[Any], wanted: Wanted) -> Backward:
        call_of = on_tensors(lambda call: call, call, len(wanted))
        return lambda grad, *tensors: (
            *call_of(*tensors).backward(self, grad.contiguous(), wanted),
            *[None] * 3,
        )

    def recording(self, call: Up | Down, wanted: Wanted) -> Recording:
        if isinstance(call, Down):
            return Recording()
        return Recording(watched_op="experts") if wanted[1] else Recording(unread=(0,))

    @abstractmethod
    def sort(self, expert_index: Tensor, experts: int) -> Groups: ...

    @abstractmethod
    def gather(self, tokens: Tensor, groups: Groups) -> Tensor:
        """Goes from tokens to sorted rows."""

    @abstractmethod
    def matmul(self, x: Tensor, weight: Tensor, bias: Tensor | None, groups: Groups, gather: bool) -> Tensor:
        """``x @ weight[expert].T + bias[expert]``, and zeros for skipped slots.

        With ``gather`` it goes from tokens to sorted rows, and otherwise from sorted rows to slots.
        """

    @abstractmethod
    def weight_gradient(self, left: Tensor, right: Tensor, groups: Groups) -> Tensor:
        """``left.T @ right`` over each expert's sorted rows."""

    @abstractmethod
    def bias_gradient(self, grad: Tensor, routing_weights: Tensor | None, groups: Groups) -> Tensor:
        """Each expert's sum over its sorted rows, weighted if there are weights."""

    @abstractmethod
    def activate(self, projected: Tensor, activation: Activation) -> Tensor: ...

    @abstractmethod
    def activate_backward(
        self,
        projected: Tensor,
        grad_hidden: Tensor,
        routing_weights: Tensor,
        groups: Groups,
        activation: Activation,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Takes the gradient of ``routing weight * activation(projected)``.

        It gives the gradient of ``projected``, that product itself, and the gradient of the routing weights
        in at least fp32.
        """

    @abstractmethod
    def combine(self, rows: Tensor, routing_weights: Tensor | None, groups: Groups) -> Tensor:
        """Each token's sum over its slots, weighted if there are weights."""

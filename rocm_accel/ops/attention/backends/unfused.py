"""Attention in plain PyTorch behind a back end's interface, for a call that its host cannot take back."""

from __future__ import annotations

import torch
from torch import Tensor

from rocm_accel.ops.attention.backends.base import AttentionBackend
from rocm_accel.ops.attention.call import AttentionCall, AttentionGradients, AttentionKind, AttentionResult
from rocm_accel.ops.attention.reference import attention_scores, reference_attention
from rocm_accel.ops.shared.precision import working_dtype
from rocm_accel.reporting.reasons import Reason
from rocm_accel.routing.op import Baseline


class _UnfusedAttention(AttentionBackend):
    def refusals(self, kind: AttentionKind, baseline: Baseline) -> list[Reason]:
        return []

    def forward(self, call: AttentionCall) -> AttentionResult:
        out, lse = reference_attention(call, dtype=working_dtype(call.query.dtype))
        return AttentionResult(out.to(call.query.dtype), lse)

    def backward(
        self, call: AttentionCall, result: AttentionResult, grad_out: Tensor, bias_grad: bool
    ) -> AttentionGradients:
        """Autograd would normalise by this call's keys and not by the given statistics, so it is not used."""
        if call.segments is None:
            return _dense_gradients(call, result.out, result.lse, grad_out)
        parts = []
        for queries, keys in call.segments.ranges():
            rows, columns = slice(queries.start, queries.stop), slice(keys.start, keys.stop)
            one = call._replace(
                query=call.query[None, rows], key=call.key[None, columns], value=call.value[None, columns]
            )
            parts.append(
                _dense_gradients(one, result.out[None, rows], result.lse[None, :, rows], grad_out[None, rows])
            )
        return AttentionGradients(
            torch.cat([part.query[0] for part in parts]),
            torch.cat([part.key[0] for part in parts]),
            torch.cat([part.value[0] for part in parts]),
        )


def _dense_gradients(call: AttentionCall, out: Tensor, lse: Tensor, grad_out: Tensor) -> AttentionGradients:
    dtype, group = lse.dtype, call.query.shape[2] // call.key.shape[2]
    key, value = (x.to(dtype).repeat_interleave(group, dim=2) for x in (call.key, call.value))
    grad_out = grad_out.to(dtype)
    with torch.autocast(out.device.type, enabled=False):
        weights = (attention_scores(call, dtype) - lse[..., None]).exp()
        alignment = (grad_out * out).sum(-1).transpose(1, 2)[..., None]
        grad_scores = weights * (torch.einsum("bqhd,bkhd->bhqk", grad_out, value) - alignment)
        grad_query = torch.einsum("bhqk,bkhd->bqhd", grad_scores, key) * call.scale
        grad_key = torch.einsum("bhqk,bqhd->bkhd", grad_scores, call.query.to(dtype)) * call.scale
        grad_value = torch.einsum("bhqk,bqhd->bkhd", weights, grad_out)
    grad_key, grad_value = (x.unflatten(2, (-1, group)).sum(3) for x in (grad_key, grad_value))
    return AttentionGradients(*(x.to(out.dtype) for x in (grad_query, grad_key, grad_value, grad_scores)))


UNFUSED = _UnfusedAttention()

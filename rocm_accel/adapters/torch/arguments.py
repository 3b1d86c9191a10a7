"""SDPA's arguments, and what dense and nested calls do with them alike."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from rocm_accel.adapters.torch import HOST
from rocm_accel.ops.attention.call import CAUSAL, FULL, AttentionCall
from rocm_accel.routing import router


class Sdpa(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False

    def on(self, query: Tensor, key: Tensor, value: Tensor) -> AttentionCall:
        """Gives the op's call for the tensors in its own layout."""
        scale = query.shape[-1] ** -0.5 if self.scale is None else float(self.scale)
        window = CAUSAL if self.is_causal else FULL
        return AttentionCall(query, key, value, scale, window, dropout=float(self.dropout_p))

    def heads_fit(self, query_heads: int, key_heads: int) -> bool:
        return query_heads % key_heads == 0 if self.enable_gqa else key_heads in (1, query_heads)

    def dtypes_fit(self) -> bool:
        return self.query.dtype == self.key.dtype == self.value.dtype and self.query.is_floating_point()


MISFIT = "the tensors are empty, or their shapes or dtypes are not those of plain attention"


def leave(reason: str) -> Any:
    """Counts a call as torch's, which may go on to raise its own error for it."""
    router.leave(HOST, "attention", reason)

"""The two functions of the ``flash_attn`` package that transformers calls, on our back ends.

transformers reads their signatures to decide which options to pass, and keeps them after ``disable()``.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from rocm_accel.adapters.guards import route_to_host
from rocm_accel.adapters.patching import Patches
from rocm_accel.adapters.transformers import HOST
from rocm_accel.adapters.transformers.attention import compiled
from rocm_accel.ops.attention import cu_seqlens, runner
from rocm_accel.ops.attention.call import AttentionCall, Window
from rocm_accel.ops.attention.masking import Masking
from rocm_accel.ops.attention.selective import unseen
from rocm_accel.ops.shared.precision import autocast

_T = TypeVar("_T")
_DISABLED = (
    "rocm_accel: this model was loaded with flash attention while rocm_accel stood in for the missing "
    "package. Attention is no longer routed, so it runs in plain PyTorch, in memory that grows with the "
    'square of a document\'s length. Call rocm_accel.enable(), or model.set_attn_implementation("sdpa").'
)
#: ``flash.patch`` puts the patches of the latest ``enable()`` here.
patches = Patches()


class OncePerPass(Generic[_T]):
    """Every layer is given the same tensors, and reading them waits for the device."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._last: tuple[tuple[object, ...], object, _T] | None = None

    @unseen
    def get(self, tensors: tuple[object, ...], sizes: object, read: Callable[[], _T]) -> _T:
        last = self._last
        if last is None or last[1] != sizes or any(a is not b for a, b in zip(last[0], tensors, strict=True)):
            last = self._last = tensors, sizes, read()
        return last[2]


sequences: OncePerPass[dict[Window, Masking]] = OncePerPass()


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    s_aux: Tensor | None = None,
) -> Tensor:
    return flash_attn_varlen_func(
        q, k, v, None, None, None, None, dropout_p, softmax_scale, causal, window_size, softcap, s_aux
    )


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: Any = None,
    max_seqlen_k: Any = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    s_aux: Tensor | None = None,
) -> Tensor:
    left, right = (None if size < 0 else size for size in window_size)
    window = Window(left, 0 if causal else right)
    scale = q.shape[-1] ** -0.5 if softmax_scale is None else float(softmax_scale)
    softcap = float(softcap or 0)
    q, k, v = autocast(q, k, v)
    is_compiling = torch.compiler.is_compiling()
    if is_compiling and patches.active and not dropout_p and compiled.is_tracing():
        from rocm_accel.ops.attention.compiled import BOUNDED, BoundedCall

        tensors = q, k, v, None, s_aux, cu_seqlens_q, cu_seqlens_k
        return BOUNDED.run(BoundedCall(*tensors, scale, softcap, *window, False, HOST))
    whole = AttentionCall(q, k, v, scale, window, dropout=dropout_p, softcap=softcap)
    run = torch.compiler.disable(_run) if is_compiling else _run
    return run(whole, s_aux, cu_seqlens_q, cu_seqlens_k)


def _run(whole: AttentionCall, sinks: Tensor | None, queries: Tensor | None, keys: Tensor | None) -> Tensor:
    known: dict[Window, Masking] = {}
    if patches.active and queries is not None:
        known = sequences.get((queries, keys), (len(whole.query), len(whole.key)), dict)
    if (masking := known.get(whole.window)) is None:
        masking = known[whole.window] = cu_seqlens.masking_of(whole, queries, keys, False)
    if not patches.active:
        warnings.warn(_DISABLED, RuntimeWarning, stacklevel=1)
    elif not route_to_host(HOST, "attention", (whole.query, whole.key, whole.value, sinks)):
        out = runner.run(HOST, whole, masking, sinks)
        if isinstance(out, Tensor):
            return out.contiguous()
    return cu_seqlens.unfused(whole, sinks, masking, False).contiguous()

import os
from itertools import pairwise

import torch

from tests import formulas
from tests.doubles import kernel_math
from tests.doubles.kernel_math import require

from ..jit.core import RELEASE, entry_point, load


def _since(release, *names):
    return list(names) if release <= RELEASE else []


def _sequences(a):
    """Pairs of indices that cut each sequence's queries and keys out as a batch."""
    if "max_seqlen_q" not in a:
        return [((slice(None),), (slice(None),))]
    require(a["cu_seqlens_q"].dtype == a["cu_seqlens_k"].dtype == torch.int32, "bounds are read as int32")
    bounds = zip(pairwise(a["cu_seqlens_q"].tolist()), pairwise(a["cu_seqlens_k"].tolist()), strict=True)
    return [((None, slice(*queries)), (None, slice(*keys))) for queries, keys in bounds]


def _choose_kernel(a, direction):
    """Loads the module that AITER would pick, and gives the window that its kernel honours."""
    q, v, packed = a["q"], a["v"], "max_seqlen_q" in a
    require(q.dtype in (torch.float16, torch.bfloat16) and q.numel(), "a failed check aborts the process")
    require(all(x.shape[-1] % 8 == 0 and x.shape[-1] <= 256 for x in (q, v)), "no kernel for this head size")
    require(a.get("bias") is None and a.get("sink_ptr") is None, "a bias or a sink is not always honoured")
    for x in (q, a["k"], v):
        require(
            sum((n - 1) * s for n, s in zip(x.shape, x.stride(), strict=True)) < 2**31, "an offset overflowed"
        )
    window = [None if n < 0 else n for n in (a["window_size_left"], a["window_size_right"])]
    plain = not any(window) and not a["dropout_p"]
    if direction == "fwd":
        assembly = plain and q.dtype == torch.bfloat16 and v.shape[-1] == 128 and (packed or q.shape[1] > 128)
    else:
        require(a["dk"].stride(0) / a["k"].stride(0) and a["dv"].stride(0) / v.stride(0), "no strides")
        one_block = not packed and v.shape[1] <= 256 and 64 < q.shape[-1] <= 128
        assembly = plain and (one_block or not a["deterministic"]) and 64 <= q.shape[-1] <= 192
        assembly = assembly and (packed or q.shape[1] > 16)
        require(a["deterministic"] or not torch.are_deterministic_algorithms_enabled(), "atomic adds")
    operation = f"{'varlen_' * packed}{direction}"
    load(f"module_fmha_v3_{operation}" if assembly else f"mha_{operation}_{str(q.dtype)[6:]}")
    return assembly, (None, None) if assembly else window


def _seen(a, q, k, window):
    return formulas.visible(q.shape[1], k.shape[1], a["causal"], window)


def _forward(name, a):
    _, window = _choose_kernel(a, "fwd")
    require(a["return_lse"], "there is no log-sum-exp for the backward")
    state, results = kernel_math.new_random_state(a["dropout_p"]), []
    for queries, keys in _sequences(a):
        q, k, v = a["q"][queries], a["k"][keys], a["v"][keys]
        results.append(
            kernel_math.forward(
                q, k, v, _seen(a, q, k, window), a["softmax_scale"], None, a["dropout_p"], state
            )
        )
    outs, lses = zip(*results, strict=True)
    if "varlen" in name:
        return torch.cat(outs, 1)[0], torch.cat(lses, -1)[0], None, state
    return outs[0], lses[0], None, state


def _backward(name, a):
    assembly, window = _choose_kernel(a, "bwd")
    require(a["softmax_lse"].is_contiguous(), "the log-sum-exp's strides are never read")
    for queries, keys in _sequences(a):
        q, k, v = a["q"][queries], a["k"][keys], a["v"][keys]
        lse = a["softmax_lse"][None, :, queries[1]] if "varlen" in name else a["softmax_lse"]
        options = a["softmax_scale"], None, a["dropout_p"], a["rng_state"]
        dq, dk, dv, _ = kernel_math.backward(
            q, k, v, a["dout"][queries], a["out"][queries], lse, _seen(a, q, k, window), *options
        )
        a["dq"][queries] = dq + a["dq"][queries] if assembly else dq
        a["dk"][keys], a["dv"][keys] = dk, dv


_QKV, _WINDOW = ["q", "k", "v"], ["window_size_left", "window_size_right"]
_OPTIONS = ["dropout_p", "softmax_scale", "causal"]
_GRADIENTS = ["dout", *_QKV, "out", "softmax_lse", "dq", "dk", "dv"]
_BOUNDS, _LONGEST = ["cu_seqlens_q", "cu_seqlens_k"], ["max_seqlen_q", "max_seqlen_k"]
_SCALES = _since((0, 1, 8), "q_descale", "k_descale", "v_descale")
_SINK = dict.fromkeys(_since((0, 1, 10), "sink_ptr"))
_BACKWARD_OPTIONS = {"rng_state": None, "is_v3_atomic_fp32": True, "how_v3_bf16_cvt": 1}
_NEW = os.environ.get("AITER_DOUBLE_NEW_PARAMETER", "").split()

_flash_attn_forward = entry_point(
    "_flash_attn_forward",
    [
        *(*_QKV, *_NEW, *_OPTIONS, *_WINDOW, *_since((0, 1, 8), "sink_size")),
        *("bias", "alibi_slopes", *_SCALES, "return_lse", "return_softmax"),
    ],
    {**dict.fromkeys(_since((0, 1, 7), "how_v3_bf16_cvt"), 1), **_SINK},
    _forward,
)
_flash_attn_backward = entry_point(
    "_flash_attn_backward",
    [*_GRADIENTS, "dbias", *_OPTIONS, *_WINDOW, "bias", "alibi_slopes", "deterministic"],
    _BACKWARD_OPTIONS,
    _backward,
    hidden=RELEASE >= (0, 1, 6),
)
_flash_attn_varlen_forward = entry_point(
    "_flash_attn_varlen_forward",
    [
        *(*_QKV, *_BOUNDS, *_since((0, 1, 6), "cu_seqlens_q_padded", "cu_seqlens_k_padded")),
        *(*_LONGEST, "min_seqlen_q", *_OPTIONS),
    ],
    {**dict.fromkeys(_WINDOW, -1), "bias": None, "return_lse": False, "return_softmax": False, **_SINK},
    _forward,
)
_flash_attn_varlen_backward = entry_point(
    "_flash_attn_varlen_backward",
    [*_GRADIENTS, *_BOUNDS, *_LONGEST, *_OPTIONS, *_WINDOW, "alibi_slopes", "deterministic"],
    _BACKWARD_OPTIONS,
    _backward,
)

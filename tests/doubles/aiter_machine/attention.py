"""Stubs of AITER's CK (``mha_*``) and assembly (``fmha_v3_*``) attention.

Citations are of ``csrc/`` in amd-aiter 0.1.7.post2.dev18. Those marked "main" are of commit e4048607.
Where the eight functions share a rule, one place is cited.
"""

from itertools import pairwise

import torch

from tests import formulas
from tests.doubles import kernel_math
from tests.doubles.aiter_machine import ROUNDS
from tests.doubles.aiter_machine.modules import check
from tests.doubles.kernel_math import require


def _is_assembly(call):
    return call.name.startswith("fmha_v3")


def _is_packed(call):
    return "varlen" in call.name


def _longest(call):
    return (call.max_seqlen_q, call.max_seqlen_k) if _is_packed(call) else (call.q.shape[1], call.k.shape[1])


def _check_inputs(call, *others):
    q, k, v = call.q, call.k, call.v
    # py_itfs_ck/mha_bwd_kernels.cu:239-256
    check(q.dtype in (torch.float16, torch.bfloat16), "FlashAttention only support fp16 and bf16 data type")
    for x in (q, k, v, *others):
        check(x.dtype == q.dtype, "tensors must have the same dtype")
        check(x.stride(-1) == 1, "tensors must have contiguous last dimension")
        # The strides, and offsets within one sequence, are ck_tile::index_t, an int32: lines 42-84.
        require(
            sum((n - 1) * s for n, s in zip(x.shape, x.stride(), strict=True)) < 2**31, "an offset overflowed"
        )
    # Lines 267-272 and 293-295.
    check(q.shape[0] > 0, "batch size must be positive")
    check(all(x.shape[-1] % 8 == 0 and x.shape[-1] <= 256 for x in (q, v)), "no kernel for this head size")
    check(q.shape[-2] % k.shape[-2] == 0, "Number of heads in key/value must divide number of heads in query")
    check(k.shape[:-1] == v.shape[:-1] and k.shape[-1] == q.shape[-1], "k or v has the wrong shape")
    if _is_packed(call):
        # py_itfs_ck/mha_varlen_bwd_kernels.cu:252-253, 273-274 and 316-317
        for bounds in (call.cu_seqlens_q, call.cu_seqlens_k):
            check(bounds.dtype == torch.int32 and bounds.is_contiguous(), "cu_seqlens must be dense int32")
        check(call.cu_seqlens_q.shape == call.cu_seqlens_k.shape, "cu_seqlens_k has the wrong shape")
    unmodelled = ("bias", "alibi_slopes", "sink_ptr", "sink", "block_table")
    require(all(call.arguments.get(name) is None for name in unmodelled), "the stub has no such option")


def _window(call):
    # py_itfs_ck/mha_fwd_kernels.cu:207-227
    left, right = (
        n if 0 <= n < _longest(call)[1] else None for n in (call.window_size_left, call.window_size_right)
    )
    return left, 0 if call.is_causal else right


def _sequences(call):
    """The indices that cut each sequence's queries and keys out as a batch."""
    if not _is_packed(call):
        return [((slice(None),), (slice(None),))]
    bounds = zip(pairwise(call.cu_seqlens_q.tolist()), pairwise(call.cu_seqlens_k.tolist()), strict=True)
    return [((None, slice(*queries)), (None, slice(*keys))) for queries, keys in bounds]


def _truncates(call):
    if call.architecture == "gfx950":
        # One instruction converts: main cpp_itfs/mha_fwd.cu:47, and CK's core/numeric/bfloat16.hpp:286.
        return False
    if _is_assembly(call):
        # main cpp_itfs/mha_fwd.cu:52
        return call.arguments.get("how_v3_bf16_cvt") == 2
    # aiter/jit/optCompilerConfig.json:712, and CK's core/config.hpp:71-72 and 196-203 for this ROCm 6.4
    return ROUNDS not in call.flags


def _forward(call):
    _check_inputs(call)
    q, k, v, window, variant = call.q, call.k, call.v, _window(call), ""
    if _is_assembly(call):
        # main cpp_itfs/mha_fwd.cu:12-23 and 215-223, then py_itfs_cu/asm_mha_fwd.cu:322
        has_kernel = call.architecture in ("gfx942", "gfx950") and window in ((None, None), (None, 0))
        check(has_kernel, "invalid argument for fmha_fwd")
        # main cpp_itfs/mha_fwd.cu:86-91
        variant = f"mode={3 if call.is_causal and (q.shape[-2] % 8 or _longest(call)[0] > 16384) else 5}"
    # py_itfs_ck/mha_fwd_kernels.cu:235-237, then 351, which gives the output the width of the queries.
    plain = call.window_size_right < 0 and window[0] is None and not call.dropout_p
    if not _is_packed(call) and q.shape[1] == 1 and q.shape[2] > k.shape[2] and plain:
        check(q.shape[-1] == v.shape[-1], "shape is invalid for input of this size")
    call.start(variant)
    state, outs, lses = kernel_math.new_random_state(call.dropout_p), [], []
    for queries, keys in _sequences(call):
        parts = q[queries].float(), k[keys], v[keys]
        seen = formulas.visible(parts[0].shape[1], parts[1].shape[1], window=window)
        out, lse = kernel_math.forward(*parts, seen, call.softmax_scale, None, call.dropout_p, state)
        outs.append(out)
        lses.append(lse)
    out, lse = torch.cat(outs, 1), torch.cat(lses, -1)
    if _is_packed(call):
        # py_itfs_ck/mha_varlen_fwd_kernels.cu:477 and 490
        out, lse = out[0], lse[0]
    # py_itfs_ck/mha_fwd_kernels.cu:273-278 and 357
    lse = lse if call.return_softmax_lse else lse.new_empty(0)
    return call.stored(out, q.dtype, _truncates(call)), lse, q.new_empty(0), state


def _check_backward(call):
    q, k, v = call.q, call.k, call.v
    _check_inputs(call, call.out, call.dout, call.dq, call.dk, call.dv)
    # py_itfs_ck/mha_bwd_kernels.cu:296-323
    check(call.out.shape == call.dout.shape == (*q.shape[:-1], v.shape[-1]), "out has the wrong shape")
    check(
        (call.dq.shape, call.dk.shape, call.dv.shape) == (q.shape, k.shape, v.shape), "wrong gradient shape"
    )
    # Lines 62-63 and 138-139: its dtype and last stride are never read, and its others serve softmax_d too.
    lse = call.softmax_lse
    require(lse.dtype == torch.float32 and lse.is_contiguous() and lse.numel(), "misread the log-sum-exp")
    # py_itfs_cu/asm_mha_bwd.cu:335-348, and py_itfs_ck/mha_bwd_kernels.cu:374-387 before 0.1.12. The packed
    # functions make a state of their own: py_itfs_cu/asm_mha_varlen_bwd.cu:413.
    if not _is_packed(call) and (_is_assembly(call) or call.release < (0, 1, 12)) and not call.dropout_p:
        check(call.rng_state is not None, "Cannot access data pointer of Tensor that doesn't have storage")
    require(call.rng_state is None or call.rng_state.nbytes == 16, "read past the random state")
    if not _is_assembly(call):
        return
    # py_itfs_cu/asm_mha_bwd.cu:309 allocates this in fp32. Its byte offsets had 32 bits until PR 2189.
    require(call.release >= (0, 1, 12) or q.numel() * 4 <= 2**32, "an offset overflowed")
    # ROCm/aiter PR 3124
    if call.architecture == "gfx950" and (0, 1, 12) <= call.release < (0, 1, 14):
        require(not (_is_packed(call) and call.is_causal and q.shape[-2] > k.shape[-2]), "a memory fault")


def _backward(call):
    _check_backward(call)
    # py_itfs_cu/asm_mha_bwd.cu:308-315
    call.start(f"atomics={32 if call.is_v3_atomic_fp32 else 16}" if _is_assembly(call) else "")
    # py_itfs_ck/mha_bwd_kernels.cu:376-383: without the forward's state, other weights are dropped.
    state = kernel_math.new_random_state(call.dropout_p) if call.rng_state is None else call.rng_state
    for queries, keys in _sequences(call):
        q, k, v = call.q[queries].float(), call.k[keys], call.v[keys]
        lse = call.softmax_lse[None, :, queries[1]] if _is_packed(call) else call.softmax_lse
        seen = formulas.visible(q.shape[1], k.shape[1], window=_window(call))
        saved = call.dout[queries], call.out[queries], lse, seen
        gradients = kernel_math.backward(q, k, v, *saved, call.softmax_scale, None, call.dropout_p, state)
        dq, dk, dv = (call.stored(x, k.dtype, _truncates(call)) for x in gradients[:3])
        # With 16-bit atomics the kernel adds to dq, which is why aiter/ops/mha.py:1564 clears it.
        adds = _is_assembly(call) and not call.is_v3_atomic_fp32
        call.dq[queries], call.dk[keys], call.dv[keys] = dq + call.dq[queries] if adds else dq, dk, dv
    # py_itfs_ck/mha_bwd_kernels.cu:451
    return call.dq, call.dk, call.dv, torch.empty_like(call.softmax_lse)


KERNELS = {
    f"{family}_{form}{direction}": stub
    for family in ("mha", "fmha_v3")
    for form in ("", "varlen_")
    for direction, stub in (("fwd", _forward), ("bwd", _backward))
}

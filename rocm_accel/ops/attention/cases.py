"""Sample attention calls."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Literal

import torch
from torch import Tensor

from rocm_accel.ops.attention import TILED_HEADS, launches, runner
from rocm_accel.ops.attention.backends.base import AttentionBackend
from rocm_accel.ops.attention.call import CAUSAL, FULL, AttentionCall, AttentionKind, Segments, Uncut, Window
from rocm_accel.ops.attention.cu_seqlens import masking_of
from rocm_accel.ops.attention.mask import Mask, TensorMasking
from rocm_accel.ops.attention.masking import GivenMasking, Masking
from rocm_accel.ops.attention.reference import reference_attention
from rocm_accel.ops.attention.schedules import Launch, Schedule
from rocm_accel.ops.shared.precision import working_dtype
from rocm_accel.routing.samples import Case, Inputs, ModelShape, Sample
from rocm_accel.routing.tolerance import WrongResult, epsilon, expect_close
from rocm_accel.running.binding import Run, layouts

#: With the first, a kernel's dropout code runs and drops nothing. ``_check_dropout`` tries a real rate.
_NO_REAL_DROPOUT, _REAL_DROPOUT = 1e-9, 0.25
#: The samples' scores are about 1, so this bends most of them.
_SOFTCAP = 1.5


@dataclass(frozen=True)
class AttentionCase(Case):
    #: Each bound is the length over this number.
    window: Window
    packed: bool = False
    #: These count the query and key heads, and the next the channels of keys and of values.
    heads: tuple[int, int] = (4, 2)
    dims: tuple[int, int] = (128, 128)
    #: The queries as a share of the keys. Zero is one query.
    queries: float = 1.0
    bias: bool = False
    sinks: bool = False
    dropout: bool = False
    softcap: float = 0.0
    #: The first row then has padding on the left, and the last on the right.
    padded: bool = False
    #: "values apart" lays the values out unlike the keys, as a cache's concatenation does.
    memory: Literal["plain", "sequence first", "values apart"] = "plain"
    batch: int = 2

    def fits_training_size(self) -> bool:
        # Among millions of weights, even the least dropout would now and then drop one.
        return not self.dropout

    def sample(self, inputs: Inputs, tokens: int) -> Sample:
        keys = [1, tokens // 4 - 1, tokens - tokens // 4] if self.packed else [tokens]
        queries = [max(int(count * self.queries), 1) for count in keys]
        window = Window(*(bound and max(tokens // bound, 1) for bound in self.window))
        whole = self.call(inputs, queries, keys, window)
        sinks = inputs.random(self.heads[0]) if self.sinks else None
        if self.padded:
            masking = _padding(whole)
            return _sample(whole._replace(ranges=masking.ranges()), masking, sinks)
        bounds = [
            torch.tensor([0, *accumulate(x)], device="cpu") if self.packed else None for x in (queries, keys)
        ]
        return _sample(whole, masking_of(whole, bounds[0], bounds[1], top_left=False), sinks)

    def call(
        self, inputs: Inputs, queries: Sequence[int], keys: Sequence[int], window: Window
    ) -> AttentionCall:
        def tokens(lengths: Sequence[int], heads: int, channels: int) -> Tensor:
            if self.packed:
                return inputs.random(sum(lengths), heads, channels)
            if self.memory == "sequence first":
                return inputs.random(lengths[-1], self.batch, heads, channels).transpose(0, 1)
            return inputs.random(self.batch, lengths[-1], heads, channels)

        (heads, key_heads), (key_dim, value_dim) = self.heads, self.dims
        value = tokens(keys, key_heads, value_dim)
        if self.memory == "values apart":
            value = value.transpose(-2, -3).contiguous().transpose(-2, -3)
        bias = inputs.random(self.batch, heads, queries[-1], keys[-1]) if self.bias else None
        if bias is not None:
            bias[0, 1, -1] = -torch.inf
        return AttentionCall(
            tokens(queries, heads, key_dim),
            tokens(keys, key_heads, key_dim),
            value,
            # This is not the default, which a kernel that ignored it would use.
            0.8 * key_dim**-0.5,
            window,
            Segments.of(queries, keys, inputs.device) if self.packed else None,
            bias,
            _NO_REAL_DROPOUT * self.dropout,
            self.softcap,
        )


def _padding(whole: AttentionCall, has_hole: bool = False) -> TensorMasking:
    (batch, queries, *_), keys, device = whole.query.shape, whole.key.shape[1], whole.query.device
    keep = torch.ones(batch, keys, dtype=torch.bool, device=device)
    keep[0, : keys // 4] = keep[-1, keys - keys // 8 :] = False
    keep[0, keys // 2] = not has_hole
    return TensorMasking(Mask(whole.window, torch.arange(keys - queries, keys, device=device), keep), keys)


def tolerance(dtype: torch.dtype) -> float:
    # fp32 kernels split their products across narrower matrix units.
    return max(8 * epsilon(dtype), 1e-4)


def _sample(whole: AttentionCall, masking: Masking, sinks: Tensor | None) -> Sample:
    schedule, uncut = masking.cut(), masking.uncut()
    assert isinstance(schedule, Schedule)
    given = {"query": whole.query, "key": whole.key, "value": whole.value, "bias": whole.bias, "sinks": sinks}
    inputs = {name: tensor for name, tensor in given.items() if tensor is not None}
    bound: dict[object, Run] = {}

    def call_of(tensors: Sequence[Tensor]) -> tuple[AttentionCall, Tensor | None]:
        named = dict(zip(inputs, tensors, strict=True))
        call = whole._replace(query=tensors[0], key=tensors[1], value=tensors[2], bias=named.get("bias"))
        return call, named.get("sinks")

    def run(backend: AttentionBackend, *tensors: Tensor) -> list[Tensor]:
        call, its_sinks = call_of(tensors)
        whole_launch = uncut if backend.takes_uncut else None
        # A model binds once for all its layers, so a timing should not include that.
        if (key := (backend, *layouts(tensors))) not in bound:
            bound[key] = runner.bind(backend, call, whole_launch or schedule)
        return [bound[key](*call[:3], call.bias, its_sinks, masking.ranges() if whole_launch else None)]

    def reference(*tensors: Tensor) -> list[Tensor]:
        call, its_sinks = call_of(tensors)
        dtype = working_dtype(call.query.dtype)
        return [reference_attention(call._replace(dropout=0.0), its_sinks, dtype=dtype)[0]]

    calls = [launches.outline(whole, launch) for launch in schedule.launches]
    return Sample(inputs, calls, run, reference, tolerance(whole.query.dtype))


_MASKS = {"full": FULL, "causal": CAUSAL, "window": Window(8, 0), "band": Window(8, 16)}
_CAUSAL = AttentionCase(CAUSAL)
#: A sink's gradient is a sum that can cancel. With few heads, all of them may, which leaves only rounding.
_SINKS = replace(_CAUSAL, heads=(8, 2), sinks=True)
_ONE_QUERY = replace(_CAUSAL, heads=(32, 4), queries=0)
CASES = {
    "causal": _CAUSAL,
    **{name: AttentionCase(window) for name, window in _MASKS.items()},
    **{f"{name}, packed": AttentionCase(window, packed=True) for name, window in _MASKS.items()},
    # AITER's causal assembly kernel has another mode for these.
    "causal, heads in eights": replace(_CAUSAL, heads=(8, 2)),
    "causal, packed, heads in eights": replace(_CAUSAL, heads=(8, 2), packed=True),
    "causal, equal heads": replace(_CAUSAL, heads=(4, 4)),
    "causal, packed, equal heads": replace(_CAUSAL, heads=(4, 4), packed=True),
    "full, equal heads of 64": AttentionCase(FULL, heads=(4, 4), dims=(64, 64)),
    **{f"causal, heads of {n}": replace(_CAUSAL, dims=(n, n)) for n in (64, 80, 256, 512, 520)},
    **{f"causal, packed, heads of {n}": replace(_CAUSAL, dims=(n, n), packed=True) for n in (64, 256)},
    "full, heads of 256": AttentionCase(FULL, dims=(256, 256)),
    "full, packed, heads of 256": AttentionCase(FULL, packed=True, dims=(256, 256)),
    "causal, keys of 192 and values of 128": replace(_CAUSAL, heads=(4, 4), dims=(192, 128)),
    "causal, one key head of 20": replace(_CAUSAL, heads=(3, 1), dims=(20, 12)),
    "causal, fewer queries": replace(_CAUSAL, queries=0.5),
    "window, fewer queries": AttentionCase(_MASKS["window"], queries=0.5),
    "causal, packed, fewer queries": replace(_CAUSAL, queries=0.5, packed=True),
    "full, packed, fewer queries": AttentionCase(FULL, queries=0.5, packed=True),
    "one query": _ONE_QUERY,
    "causal, bias": replace(_CAUSAL, bias=True),
    "causal, sinks": _SINKS,
    "causal, dropout": replace(_CAUSAL, dropout=True),
    "window, sinks, heads of 64": replace(_SINKS, window=_MASKS["window"], dims=(64, 64)),
    "causal, soft cap": replace(_CAUSAL, softcap=_SOFTCAP),
    "window, padded": AttentionCase(_MASKS["window"], padded=True),
    "one query, padded": replace(_ONE_QUERY, padded=True),
    "causal, sequence first": replace(_CAUSAL, heads=(4, 4), memory="sequence first"),
    "causal, values apart": replace(_CAUSAL, heads=(4, 4), memory="values apart"),
}


def timed(model: ModelShape) -> dict[str, AttentionCase]:
    causal = replace(_CAUSAL, heads=(model.heads, model.key_heads), dims=(model.head_dim,) * 2)
    return {
        "causal": causal,
        "window": replace(causal, window=Window(4, 0)),
        "packed": replace(causal, packed=True),
        "one query": replace(causal, queries=0),
    }


#: Ranges and a soft cap together take the most registers.
_DEMANDING = replace(_CAUSAL, packed=True, softcap=_SOFTCAP)
COMPILED = {
    "causal": _CAUSAL,
    **{f"packed, soft cap, heads of {n}": replace(_DEMANDING, dims=(n, n)) for n in TILED_HEADS},
    **{
        f"the same with one query, heads of {n}": replace(_DEMANDING, dims=(n, n), queries=0)
        for n in TILED_HEADS
    },
}


_TRIAL_WINDOWS = {"full": FULL, "causal": CAUSAL, "window": Window(4, 0), "band": Window(4, 2)}
#: Query and key lengths of two sequences. A dense call takes the last for both of its rows.
_TRIAL_LENGTHS = {"square": ((3, 37), (3, 37)), "single": ((1, 1), (3, 9)), "unequal": ((3, 5), (4, 9))}
#: These lie on either side of the lengths at which AITER changes kernels: 16 and 128 queries, and 256 keys.
_OTHER_TRIAL_LENGTHS = {
    "square": (((2, 9), (2, 9)), ((3, 130), (3, 130))),
    "single": (),
    "unequal": (((3, 37), (4, 130)), ((3, 130), (4, 140))),
}
#: In training, whole tiles, matching strides and heads in eights each have code of their own.
_TRAINING_LENGTHS = {
    "square": ((3, 384), (3, 384)),
    "single": ((1, 1), (3, 384)),
    "unequal": ((3, 256), (4, 384)),
}
#: All errors in one query's gradient come from a few rounded numbers. With few heads, they look like a bias.
_MORE_HEADS = 15


def trial(backend: AttentionBackend, kind: AttentionKind, inputs: Inputs) -> Iterator[Sample]:
    packed, mask, lengths = kind.pattern
    heads, dims = (4, 2 if kind.grouped else 4), (kind.head_dim, kind.value_dim)
    case = AttentionCase(FULL, packed, heads, dims, bias=kind.bias, memory="values apart")
    case = replace(case, packed=packed and not kind.uncut, softcap=_SOFTCAP * kind.softcap)
    trials = [(case, _TRIAL_LENGTHS[lengths])]
    if backend.picks_kernels_by_length:
        as_in_training = replace(case, heads=(8, 2 if kind.grouped else 8), memory="plain")
        trials += [(case, other) for other in _OTHER_TRIAL_LENGTHS[lengths]]
        trials.append((as_in_training, _TRAINING_LENGTHS[lengths]))
    # The float64 scores set the memory that a long trial takes.
    narrow = replace(case, heads=(2, 1 if kind.grouped else 2), memory="plain", batch=1)
    for length in backend.long_trial_lengths:
        # As in a schedule's launches, every key lies in some query's window.
        long_queries = {"square": (3, length), "single": (1, 1), "unequal": (2, length - 4)}[lengths]
        trials.append((narrow, (long_queries, (3, length))))
    for form, (queries, keys) in trials:
        if lengths == "single":
            form = replace(form, heads=(form.heads[0] * _MORE_HEADS, form.heads[1] * _MORE_HEADS))
        window, is_long = _TRIAL_WINDOWS[mask], keys[-1] in backend.long_trial_lengths
        if is_long and backend.takes_uncut and window.left:
            # Our kernel has other code for the keys that a whole block of queries sees.
            window = window._replace(left=keys[-1] * 3 // 4)
        call = form.call(inputs, queries, keys, window)
        if kind.uncut:
            table = _padding(call, has_hole=not is_long).ranges() if packed else None
            call = call._replace(uncut=Uncut(has_ranges=packed), ranges=table)
        # This is one launch as it stands, since a schedule might cut or simplify it into another kind.
        launch = Launch(
            range(call.query.shape[-3]), range(call.key.shape[-3]), window, call.segments, call.uncut
        )
        schedule = Schedule((launch,), form.packed)
        masking = GivenMasking(schedule if kind.uncut else None, schedule, call.ranges)
        extra_check = functools.partial(_check_statistics, call=call, dropout=kind.dropout)
        yield _sample(call, masking, None)._replace(extra_check=extra_check)


def _check_statistics(backend: AttentionBackend, call: AttentionCall, dropout: bool) -> None:
    """Sinks and context parallelism rest on the log-sum-exp."""
    actual, (_, expected) = backend.forward(call).lse, reference_attention(call)
    if actual.shape != expected.shape:
        raise WrongResult(f"the log-sum-exp has shape {tuple(actual.shape)}, not {tuple(expected.shape)}")
    # Kernels disagree on the log-sum-exp of a query that sees no key, and it does not matter.
    sees_a_key = expected > -1e30
    expect_close("the log-sum-exp", actual[sees_a_key], expected[sees_a_key], tolerance(call.query.dtype))
    if dropout:
        # The kernels draw from the global generator, whose stream is the user's.
        with torch.random.fork_rng([call.query.device] if call.query.is_cuda else []):
            _check_dropout(backend, call._replace(dropout=_REAL_DROPOUT))


def _check_dropout(backend: AttentionBackend, call: AttentionCall) -> None:
    """The backward must drop what the forward dropped.

    The output is linear in the values, so ``<out, g>`` equals ``<value, grad_value>`` for each channel,
    but only under the same mask.
    """
    result = backend.forward(call)
    change = result.out - backend.forward(call._replace(dropout=0.0)).out
    if not change.any():
        raise WrongResult("dropout drops nothing")
    grad_value = backend.backward(call, result, change, False).value
    by_output = (result.out.double() * change).flatten(0, -2).sum(0)
    by_value = (call.value.double() * grad_value).flatten(0, -2).sum(0)
    expect_close("the value gradient under dropout", by_value, by_output, tolerance(call.query.dtype))
